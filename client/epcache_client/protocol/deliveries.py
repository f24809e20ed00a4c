"""Deliveries: what registries have announced, and the calls that the server has made."""

from datetime import datetime
from typing import Literal

from epcache_client.protocol.builds import OpenModel, ProblemDocument
from epcache_client.protocol.spec import Open

DeliveryStatus = Literal["pending", "succeeded", "failed", "ignored"]


class Delivery(OpenModel):
    id: str
    hook: str
    direction: Open[Literal["in", "out"]]
    status: Open[DeliveryStatus]
    subject: str
    """What it is about, in the registry's terms; for a call out, the kind of event."""
    model: str | None
    """`NAME:VERSION` in epcache, once the version is known."""
    job: str | None
    """The job's id. A result that was cached needs none."""
    faults: int
    """How many tries have failed."""
    problem: ProblemDocument | None
    """Why it failed, or why the last try did."""
    reason: str | None
    """Why it was ignored."""
    created_at: datetime
    finished_at: datetime | None


class DeliveryList(OpenModel):
    deliveries: list[Delivery]
    """Newest first."""
