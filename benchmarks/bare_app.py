"""The peer of a hit: a FastAPI route that does nothing."""

from fastapi import FastAPI

app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})


@app.post("/v1/builds")
async def answer() -> dict[str, str]:
    return {"cache": "hit"}
