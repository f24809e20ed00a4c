"""Serve the console and Swagger UI. They hold no data, so they need no token.

Every address in them is relative, so that a proxy may serve them under any path.
"""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

router = APIRouter(include_in_schema=False)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in (Path(__file__).parents[1] / "console").iterdir() if path.suffix in _TYPES}
_HEADERS = {
    # With trusted types, the browser itself refuses to parse a string as markup.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
}
STATIC_FOLDER = "static-offline-docs"


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> FileResponse:
    """Send the console's page."""
    return await file("index.html")


@router.get("/console/{name}")
async def file(name: str) -> FileResponse:
    """Send one of the console's files."""
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])


@router.get("/docs")
async def docs_page() -> HTMLResponse:
    """Send the page."""
    return get_swagger_ui_html(
        openapi_url="docs.json",
        title="epcache - Swagger UI",
        swagger_js_url=f"{STATIC_FOLDER}/swagger-ui-bundle.js",
        swagger_css_url=f"{STATIC_FOLDER}/swagger-ui.css",
        swagger_favicon_url="console/icon.svg",
        # Swagger UI would otherwise send the specification's address to its own validator.
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs.json")
async def docs_specification(request: Request) -> JSONResponse:
    """Send the specification with a relative server, which not every reader of /openapi.json would understand."""
    return JSONResponse(request.app.openapi() | {"servers": [{"url": "."}]})
