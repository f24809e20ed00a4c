"""Find the nodes that cannot stand the target's precision, by the model of rounding. No vendor runs here."""

from collections.abc import Iterator

from ep_context.compile.process.journal import Unfinished
from ep_context.compile.verify.expectation import Expectation
from ep_context.compile.verify.partial_builds import neighbours
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.tolerances import SUSPECT

_MAX_FRAGILE_LAYERS = 4


def fragile_regions(
    survey: Survey, expectation: Expectation, case: Case, *, whatever_size: bool
) -> list[list[int]] | None:
    """Return the connected groups of nodes of which each, rounded alone, puts an output past the least tolerance.

    None means that many layers of weights do, so the inputs are as likely the cause as the model. With
    `whatever_size`, they are returned all the same.
    """
    nodes, fragile = expectation.compiled, list[int]()
    position_of = {survey.cutter.maker[name]: position for position, name in enumerate(nodes)}

    def harm(start: int, end: int) -> float:
        errors = expectation.errors_of(nodes[start:end], f"{start} to {end}", case)
        return 0 if isinstance(errors, Unfinished) else max(errors.values(), default=0)

    def culprits(start: int, end: int) -> Iterator[int]:
        if end > start and harm(start, end) > SUSPECT:
            if end - start == 1:
                yield survey.cutter.maker[nodes[start]]
            else:
                yield from culprits(start, (start + end) // 2)
                yield from culprits((start + end) // 2, end)

    regions = []
    for first in culprits(0, len(nodes)):
        region, tried = [] if first in fragile else [first], {first, *fragile}
        for index in region:
            fragile.append(index)
            if not whatever_size and sum(map(survey.has_weights, fragile)) > _MAX_FRAGILE_LAYERS:
                return None
            others = sorted((neighbours(survey, index) & position_of.keys()) - tried)
            region += [each for each in others if harm(position_of[each], position_of[each] + 1) > expectation.floor]
            tried.update(others)
        regions += [region] if region else []
    return regions
