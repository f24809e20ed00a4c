"""Serve Swagger UI. Every address in it is relative, so that a proxy may serve it under any path."""

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse

STATIC_FOLDER = "static-offline-docs"

router = APIRouter(include_in_schema=False)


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
