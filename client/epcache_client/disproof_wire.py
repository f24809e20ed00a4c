"""A key's disproofs, and those that were undone."""

from epcache_client.manifest import Disproof, Reinstatement
from epcache_client.wire import OpenModel


class DisproofHistory(OpenModel):
    key: str
    disproofs: list[Disproof]
    """Those that still count, oldest first."""
    reinstatements: list[Reinstatement]
    """Oldest first."""
