"""Which machines a rollout moves, and when it is undone."""

import hashlib

from epcache_client.protocol.spec import OpenModel


class RolloutTerms(OpenModel):
    """It is stored, so a field may be added but never changed or dropped."""

    percent: int
    max_failures: float
    min_machines: int
    started_at: float

    def must_halt(self, machines: int, failures: int) -> bool:
        """Return whether the version has failed on too many of the machines that tried it."""
        return machines >= self.min_machines and failures > self.max_failures * machines


def is_moved(machine: str | None, name: str, candidate: str, percent: int) -> bool:
    """Return whether a machine is among the first `percent`. Each version has its own order, so others go first."""
    digest = hashlib.sha256(f"{name}:{candidate} {machine}".encode()).digest()
    return bool(machine) and int.from_bytes(digest[:8]) % 100 < percent
