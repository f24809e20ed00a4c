"""The helper process that fetches for `session`: it leaves the application free to fork, to end and to be stopped."""

import json
import os
import signal
import socket
import subprocess
import sys
import types

import pytest

from support import forking_application, models
from support.application import Application
from support.servers import eventually

FEED = models.feed()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return models.saved(models.dense(), tmp_path_factory.mktemp("forking") / "m.onnx")


@pytest.fixture
def arguments(server, tmp_path):
    return {"server": server.url, "target": "qnn-htp-v73", "dims": {"batch": 2}, "cache_dir": str(tmp_path / "cache")}


@pytest.fixture
def silent():
    """A server that never responds. Closing its connections ends the helpers that wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(240)
        yield types.SimpleNamespace(
            url=f"http://127.0.0.1:{listener.getsockname()[1]}", accept=lambda: listener.accept()[0]
        )


@pytest.fixture
def app():
    with Application([]) as running:
        yield running


@pytest.mark.parametrize("scenario", ["in_background", "waiting", "ignoring_children"])
def test_a_child_that_is_forked_during_a_stuck_fetch_gets_the_artifact(path, arguments, silent, scenario):
    script = [forking_application.__file__, scenario, path, silent.url, json.dumps(arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # Freed memory is overwritten, so that a provider which reads it crashes every time.
    environment = os.environ | {"MALLOC_PERTURB_": "165"}
    command = [sys.executable, "-P", "-Walways::ResourceWarning", *script]
    with subprocess.Popen(command, env=environment, text=True, **pipes) as application, silent.accept():
        # This returns only if the helper, which is still stuck, has neither of the application's pipes.
        output, errors = application.communicate("fork\n", timeout=240)
    assert (application.returncode, output.split()[-1]) == (0, "server"), errors
    assert "ResourceWarning" not in errors


def test_a_killed_helper_is_a_fallback_and_an_interrupt_ends_the_helper(app, path, arguments, silent):
    arguments |= {"server": silent.url, "timeout": None, "strict": True}
    app.ask(path, FEED, token="epc_secret", **arguments)
    with silent.accept():
        (helper,) = app.helpers()
        assert "epc_secret" not in str([helper.cmdline(), helper.environ()])
        helper.kill()
        assert app.facts()["raised"] == "interrupted"

    app.ask(path, FEED, first="import signal; signal.signal(signal.SIGINT, signal.default_int_handler)", **arguments)
    with silent.accept():
        app.process.send_signal(signal.SIGINT)
        assert app.facts()["raised"] == "KeyboardInterrupt"
        eventually(lambda: not app.helpers(), "the helper has ended")


def test_many_starts_leave_one_helper_whose_warning_the_next_start_logs(app, path, arguments, silent):
    arguments |= {"server": silent.url}
    app.session(path, FEED, wait=False, **arguments)
    with silent.accept():
        (first,) = app.helpers()
        for _ in range(3):
            app.session(path, FEED, wait=False, **arguments)
        assert app.session(path, FEED, timeout=0, strict=True, **arguments)["raised"] == "slow_server"
        eventually(lambda: app.helpers() == [first], "the others have ended")
    eventually(lambda: not app.helpers(), "it has failed")
    assert "in the background failed" in app.session(path, FEED, wait=False, **arguments)["log"][0]


def test_a_fetch_that_was_not_done_in_time_outlives_the_application(path, arguments):
    with Application([]) as brief:
        assert brief.session(path, FEED, timeout=0, **arguments)["problem"] == "slow_server"
    eventually(lambda: not brief.helpers(), "the helper has ended")
    with Application([]) as later:
        assert later.session(path, FEED, **arguments | {"server": ""})["origin"] == "cache"


def test_the_helper_has_the_applications_import_path_but_not_its_folder(app, path, arguments, tmp_path):
    for name in ("json.py", "httpx.py"):
        models.saved(b"raise RuntimeError('the wrong copy')", tmp_path / "here" / name)
    inside = f"os.chdir({str(tmp_path / 'here')!r}); sys.path.insert(0, ''); os.environ['PYTHONPATH'] = '.'"
    assert app.session(path, FEED, first=inside, **arguments)["origin"] == "server"
    vendored = "os.chdir('..'); sys.path.insert(0, 'here')"
    assert "the wrong copy" in app.session(path, FEED, first=vendored, refresh=True, **arguments)["log"][0]


@pytest.mark.parametrize("change", ["sys.frozen = True", "sys.executable = '/bin/false'; sys.exec_prefix = '/absent'"])
def test_without_an_interpreter_a_thread_fetches(app, path, arguments, change):
    facts = app.session(path, FEED, first=change, **arguments)
    assert (facts["origin"], facts["imported"]) == ("server", ["httpx", "pydantic"])
    arguments |= {"cache_dir": arguments["cache_dir"] + "2"}
    assert app.session(path, FEED, wait=False, **arguments)["problem"] == "not_waited_for"
    join = "import threading; [each.join() for each in threading.enumerate() if each.name == 'epcache']"
    assert app.session(path, FEED, first=join, **arguments)["origin"] == "cache"
