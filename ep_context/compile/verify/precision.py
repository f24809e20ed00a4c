"""Find the nodes that cannot stand the target's precision, by the model of rounding. No vendor runs here."""

from collections.abc import Iterator

from ep_context.compile.editing import node_id
from ep_context.compile.journal import Unfinished
from ep_context.compile.verify.expectation import Expectation
from ep_context.compile.verify.partial_builds import neighbours
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey

_MAX_FRAGILE_LAYERS = 4


def fragile_regions(
    survey: Survey, expectation: Expectation, case: Case, *, whatever_size: bool
) -> list[list[int]] | None:
    """Return the connected groups of nodes of which each, rounded alone, puts an output past the least tolerance.

    None means that many layers of weights are among them, so the inputs are as likely the cause as the model. With
    `whatever_size`, they are returned all the same.
    """
    index_of = {node_id(node): index for index, node in enumerate(survey.cutter.nodes)}
    nodes, fragile = expectation.compiled, set[int]()

    def culprits(start: int, end: int) -> Iterator[int]:
        errors = expectation.errors_of(nodes[start:end], f"{start} to {end}", case)
        if isinstance(errors, Unfinished) or max(errors.values(), default=0) <= expectation.floor:
            return
        if end - start == 1:
            yield index_of[nodes[start]]
        elif end > start:
            yield from culprits(start, (start + end) // 2)
            yield from culprits((start + end) // 2, end)

    for index in culprits(0, len(nodes)):
        fragile.add(index)
        if not whatever_size and sum(map(survey.has_weights, fragile)) > _MAX_FRAGILE_LAYERS:
            return None
    regions = []
    while fragile:
        region = [min(fragile)]
        fragile.remove(region[0])
        for index in region:
            region += sorted(neighbours(survey, index) & fragile)
            fragile.difference_update(region)
        regions.append(region)
    return regions
