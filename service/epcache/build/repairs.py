"""Repair an artifact within bounds, and refuse it when they are reached."""

import contextlib
import functools
import time

from ep_context.compile.messages import Blame, Cuts, Failure, Repair, Route
from epcache.build.checks import Checks, as_sentence
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Manifest

MAX_ROUNDS = 12
_GROSS_ERROR = 0.5


class NoNodeAtFault(Problem):
    """The search has run its course, and found no node to blame."""


class Repairs:
    """The searches of one build. Their time runs from the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._rounds = 0

    def repair(self, checks: Checks, route: Route, cuts: Cuts, failure: Failure, compile_seconds: float) -> None:
        """Add a repair for `failure` to `checks`, or raise a refusal that names the node."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        self._rounds += 1
        searched = checks.search(route, cuts, failure, compile_seconds, self._deadline)
        if searched["reason"]:
            outcome = f"The search for the node at fault ended: {searched['reason']}."
            raise _refusal(failure, outcome, searched["blames"], checks.repairs)
        if self._rounds > MAX_ROUNDS:
            first = searched["repairs"][0]
            outcome = f"After {MAX_ROUNDS} rounds of repairs, the next node at fault is {_name(first)}."
            done = [each for each in checks.repairs if each not in searched["repairs"]]
            raise _refusal(failure, outcome, "some_node", done, first)

    def repair_cached(self, checks: Checks, manifest: Manifest, cuts: Cuts, failure: Failure) -> None:
        """Disprove the stored files and find their repair, or raise the refusal.

        If real inputs have passed, generated ones disprove the files only if some node may be at fault.
        """
        digests, seconds = [file.sha256 for file in manifest.files], manifest.report.startup.without_artifact_seconds
        disprove = functools.partial(checks.disprove, failure["description"], failure["samples"], digests)
        is_vouched_for = (
            failure["case"] and failure["samples"] is None and any(p.samples and p.errors for p in manifest.proofs)
        )
        with contextlib.ExitStack() as afterwards:
            if is_vouched_for:
                afterwards.callback(disprove)
            else:
                disprove()
            try:
                self.repair(checks, manifest.route, cuts, failure, seconds)
            except Problem as problem:
                if isinstance(problem, NoNodeAtFault):
                    afterwards.pop_all()
                checks.explain(problem)
                raise


def _refusal(
    failure: Failure, outcome: str, blames: Blame, done: list[Repair], culprit: Repair | None = None
) -> Problem:
    sentences = [as_sentence(failure["description"]), outcome]
    if done:
        sentences.append(f"{len(done)} nodes were repaired before that, the last being {_name(done[-1])}.")
    sentences.append(_advice(failure, blames))
    extra = {"output": failure["output"], "error": failure["error"]} if failure["output"] else {}
    if culprit or done:
        extra["node"] = (culprit or done[-1])["node"]
    return (Problem if blames == "some_node" else NoNodeAtFault)(failure["code"], " ".join(sentences), **extra)


def _advice(failure: Failure, blames: Blame) -> str:
    """Return the ways out that can work. Keeping nodes on the CPU does only if some are at fault."""
    ways = ["keep the operators at fault on the CPU (cpu)"] if blames == "some_node" else []
    if failure["case"] and failure["samples"] is None:
        ways.append("give real inputs (--samples) or their ranges (--range), if yours are unlike the generated ones")
    if failure["output"] and failure["error"] < _GROSS_ERROR:
        ways.append("allow that error if it is acceptable (tolerance)")
    if blames != "the_source":
        ways.append("choose another target")
    return as_sentence("; or ".join(ways or ["run the source as it is"]))


def _name(repair: Repair) -> str:
    return f"the {repair['operator']} node {repair['node']!r}"
