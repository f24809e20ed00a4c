"""How the findings under one key are stored."""

import logging
from collections.abc import Collection
from typing import Literal

from pydantic import ValidationError

from epcache.domain.proofs import fault_of
from epcache_client.protocol.builds import OpenModel, Proof, Repair
from epcache_client.protocol.manifest import Disproof, Reinstatement

Samples = dict[str, str]
"""One set of sample inputs: digests by path, as in `Build.samples`."""

logger = logging.getLogger("epcache")


class Withdrawal(OpenModel):
    """A disproof of files that had been published, so that somebody may hold a copy."""

    disproof: Disproof
    embedded: str | None
    """The SHA-256 of their embedded form."""
    proofs: list[Proof] = []
    """Those that the stored artifact had, for its reinstatement."""


class NodeFault(OpenModel):
    """A node that the vendor gets wrong, whatever becomes of the build that found it."""

    detail: str
    token: str | None = None
    """The id of the token of the agent that showed it."""


class DisproofRecord(OpenModel):
    """It is stored, so a field may be added but never changed or dropped."""

    format: Literal[1] = 1
    disproofs: list[Disproof] = []
    repairs: list[Repair] = []
    samples: list[Samples] = []
    withdrawals: list[Withdrawal] = []
    awaits_device: str | None = None
    """As in `Findings`: the id of the token of the agent that showed the fault."""
    node_faults: list[NodeFault] = []
    reinstatements: list[Reinstatement] = []

    def withdrawal_of(self, digests: Collection[str]) -> Withdrawal | None:
        """Return what withdrew the files with these digests, in either form, if anything did."""
        found = (each for each in self.withdrawals if covers(each.disproof, digests) or each.embedded in digests)
        return next(found, None)

    def faults(self) -> list[str]:
        """Return a sentence for each thing that is known against the vendor. Distrust of an agent is not."""
        shown = [each.detail for each in self.disproofs if not each.withdrawn_token]
        return [*shown[:1], *(each.detail for each in self.node_faults), *map(fault_of, self.repairs), *shown[1:]]


def parse_record(stored: str | None) -> DisproofRecord:
    """Return a stored record; an empty one if there is none, or if it is unreadable."""
    try:
        return DisproofRecord.model_validate_json(stored or "{}")
    except ValidationError:
        logger.warning("The disproofs of a key are unreadable. Run epcache fsck.")
        return DisproofRecord()


def covers(disproof: Disproof, digests: Collection[str]) -> bool:
    """Return whether the disproof names all these files. A repair may keep a blob and change only its model."""
    return bool(digests) and set(disproof.files).issuperset(digests)
