"""Have the self-test of a new artifact made."""

from ep_context.compile.messages import SELF_TEST_FILE, CheckRequest, Proved, SelfTestRequest
from ep_context.payload import Payload
from epcache.build.measurements import FAILURES_OF_A_STEP, within_phase
from epcache.build.prepared_model import PreparedModel
from epcache.steps.child import Steps
from epcache_base.files import sha256_of_chunks
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Phase, StoredFile
from epcache_client.protocol.manifest import Manifest


def add_self_test(
    manifest: Manifest, model: PreparedModel, steps: Steps, check: CheckRequest, proved: Proved | None
) -> Phase:
    """Name the self-test in `manifest`, if anything can be compared, and return the step that it took.

    `proved` is the proof that the artifact passed; None if nothing here can load it.
    """
    build, steps = model.plan.build, within_phase(steps)
    has_samples = bool(build.self_test_samples and build.samples)
    request: SelfTestRequest = {
        **check,
        "samples": [build.samples] if has_samples else [],
        "generate": not has_samples,
        "round": proved["round"] if proved else check["round"],
        "finished": proved["finished"] if proved else [],
        "runs_artifact": bool(proved and proved["finished"]),
        "artifact_bytes": sum(file.size for file in manifest.files),
    }
    try:
        is_made = steps.run("self_test", request, journal=model.folder)
    except Problem as problem:
        # Without a self-test or a comparison, no accelerator would ever get this artifact.
        is_worth_a_retry = problem.is_transient and not manifest.report.proof.errors
        if problem.code not in FAILURES_OF_A_STEP or is_worth_a_retry:
            raise
        steps.progress.write(f"The artifact has no self-test. {problem.detail}\n")
        is_made = False
    if is_made:
        path = model.folder / SELF_TEST_FILE
        size = path.stat().st_size
        manifest.self_test = StoredFile(
            name=SELF_TEST_FILE, size=size, sha256=sha256_of_chunks(Payload(path, 0, size).chunks())
        )
    return steps.phases[-1]
