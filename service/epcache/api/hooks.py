"""Routes that registries call, and the record of their deliveries."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool

from epcache.api.context import Anyone, MayCompile, MayRead, Search
from epcache.api.request_bodies import JsonRoute
from epcache_client.protocol.listings import Delivery, DeliveryList

router = APIRouter(tags=["hooks"])
json_router = APIRouter(tags=["hooks"], route_class=JsonRoute)

_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}


@json_router.post("/v1/hooks/{hook}", status_code=202, openapi_extra={"requestBody": _BODY})
async def receive_delivery(hook: str, request: Request, state: Anyone) -> DeliveryList:
    """Take a registry's event. It needs the hook's secret, not a token. Events that bring no model are left out."""
    from epcache.hooks.intake import receive  # a server with no hooks never loads their code

    recorded = await run_in_threadpool(receive, state.service, hook, request.headers, await request.body())
    if recorded:
        state.wake_hooks()
    return DeliveryList(deliveries=recorded[::-1])


@router.get("/v1/deliveries")
def list_deliveries(
    server: MayRead,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    before: Annotated[str | None, Query(description="A delivery's id; only older ones are listed.")] = None,
    search: Search = "",
) -> DeliveryList:
    """List the deliveries of the last 30 days, in and out, newest first."""
    found = server.state.service.deliveries.newest(server.caller.namespace, limit, before, search)
    return DeliveryList(deliveries=found)


@router.post("/v1/deliveries/{delivery_id}/retry")
def retry_delivery(delivery_id: str, server: MayCompile) -> Delivery:
    """Start a failed delivery again, under the rules as they are now."""
    delivery = server.state.service.deliveries.retry(server.caller.namespace, delivery_id)
    server.state.wake_hooks()
    return delivery
