import collections
import contextlib
import gc
import os

gc.set_threshold(50_000)  # or each full collection walks through all that was imported and collected
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, in every process that imports numpy
for name in [name for name in os.environ if name.startswith(("EPCACHE_", "AWS_", "GOOGLE_", "AZURE_"))]:
    del os.environ[name]
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)  # never a developer's own

import pytest  # noqa: E402

pytest.register_assert_rewrite("support")

from support import models  # noqa: E402
from support.calibration import quantised_on  # noqa: E402
from support.infrastructure import S3, Postgres, Site  # noqa: E402
from support.servers import AVX2, Server  # noqa: E402
from support.slow_steps import install  # noqa: E402

_COSTLY = ("s3", "app")
_FOLDERS_RANK = {"runtimes": -1, "library": 1, "domain": 2, "build": 2}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    models.seed_for(f"{item.parent.nodeid}::{item.name}")  # without the group, which xdist adds to the id


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file runs in one process, as do all files that share a costly fixture. Quick files come last, to fill gaps."""
    fixtures = collections.defaultdict(set)
    for item in items:
        fixtures[item.path].update(item.fixturenames)
    shared = {path: next((each for each in _COSTLY if each in used), None) for path, used in fixtures.items()}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(shared[item.path] or item.parent.nodeid))
    items.sort(key=lambda item: (not shared[item.path], _FOLDERS_RANK.get(item.path.parent.name, 0)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def slow_steps_marker(tmp_path_factory):
    return install(tmp_path_factory.mktemp("site"))


@pytest.fixture
def slow_steps(slow_steps_marker):
    slow_steps_marker.touch()
    yield
    slow_steps_marker.unlink()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared, so a test gives its models weights of their own."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def quantised(server, tmp_path_factory):
    """One model, quantised once. Every other way to ask for the same must be a hit."""
    return quantised_on(server, tmp_path_factory.mktemp("quantised"))


@pytest.fixture(scope="module")
def stuck(tmp_path_factory, slow_steps_marker):
    """A server whose only slot is taken by a step that hangs, so every job waits until a test ends it."""
    with Server(tmp_path_factory.mktemp("stuck"), jobs=1, aliases={"openvino-cpu": AVX2}) as running:
        slow_steps_marker.touch()
        running.submit(models.dense())
        step = running.frozen("prepare")
        slow_steps_marker.unlink()
        yield running
        step.kill()


@pytest.fixture
def start_server(tmp_path):
    """Starts a server with settings of its own; a second call uses the same data folder."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Server(tmp_path / "server", **settings))


@pytest.fixture(scope="session")
def postgres():
    with contextlib.closing(Postgres()) as running:
        yield running


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Shared, since a new one holds up its first uploads for 15 seconds."""
    with contextlib.closing(S3(tmp_path_factory.mktemp("s3"))) as running:
        yield running


@pytest.fixture
def fleet(postgres, s3, tmp_path):
    """An empty database and an empty prefix, with no process yet."""
    with Site(tmp_path, postgres, s3) as site:
        yield site
