"""Real servers and commands, as a user starts them."""

import contextlib
import functools
import hashlib
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from . import slow_steps
from .forking import FLEET_WAITS, Forked

EPCACHE = str(Path(sys.executable).with_name("epcache"))
# Every x86 machine can build it, and can run it natively or under emulation.
AVX2 = "openvino-cpu-avx2"
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client would read all certificates


def eventually(condition, what, seconds=240, pause=None):
    """The limit only keeps a broken test from hanging.

    In a long wait it asks less often, to leave the CPU to others. So give a `pause` to catch a state that is brief.
    """
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"never happened: {what}"
        time.sleep(pause or (0.05 if waited < 3 else 0.2))
    return value


def on_small_disk(folder, size):
    """A launcher whose program alone sees a file system of that size at `folder`."""
    mount = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, folder]


def environment(**settings):
    """A name in capitals is a variable as it stands."""
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    return os.environ | {name if name.isupper() else f"EPCACHE_{name.upper()}": value for name, value in values.items()}


def _start(command, settings, **streams):
    """A launcher, or a variable that Python or a library may read as it starts, needs a new interpreter.

    Any other process has the setting `waits` too: constants of the product, as in `FLEET_WAITS`, which a fleet's has.
    """
    settings = dict(settings)
    waits = (FLEET_WAITS if "database_url" in settings else {}) | settings.pop("waits", {})
    is_test = "PYTEST_CURRENT_TEST" in os.environ  # a benchmark measures the command as users start it
    is_plain = all(name.startswith(("AWS_", "HOOK_")) or not name.isupper() for name in settings)
    if is_test and is_plain and command[0] == EPCACHE:
        return Forked(command, environment(**settings), waits, **streams)
    return subprocess.Popen(command, env=environment(**settings), **streams)


def run_program(program, *arguments, status=0, cwd=None, **settings):
    command = [program, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        code = _start(command, settings, stdout=stdout, stderr=stderr, cwd=cwd).wait()
        stdout.seek(0), stderr.seek(0)
        done = subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())
    assert done.returncode == status, done.stdout + done.stderr
    return done


epcache = functools.partial(run_program, EPCACHE)


def epcache_json(*arguments, **keywords):
    return json.loads(epcache(*arguments, "--json", **keywords).stdout)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def refused(response, code, *named, status=None):
    problem = response.json()
    assert response.headers["content-type"] == "application/problem+json", problem
    assert problem["code"] == code, problem
    assert problem["status"] == response.status_code
    assert response.status_code == status if status else 400 <= response.status_code < 500
    assert [word for word in named if word not in problem["detail"]] == [], problem["detail"]
    return problem


class Process:
    """A server or a worker, with its data folder and its log in `folder`."""

    def __init__(self, folder, arguments, settings, launcher=()):
        folder.mkdir(exist_ok=True)
        self.data, self.log = folder / "data", folder / f"{time.monotonic_ns()}.log"
        with self.log.open("wb") as log:
            command = [*launcher, EPCACHE, *arguments, *(["--data-dir", self.data] * ("--server" not in arguments))]
            self.process = _start(command, settings, stdout=log, stderr=log)

    def wait_for_log(self, pattern):
        def find():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return eventually(find, f"the log has {pattern}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        records = [json.loads(line) for line in self.log.read_text().splitlines()]
        assert [each for each in records if "exception" in each and each["logger"] != "dbos"] == []

    def child(self, step):
        """Waits for the server's child that runs `step`."""
        return step_of(self.process.pid, step)

    def frozen(self, step="compile"):
        """Stops a step in its tracks, as a hang does. It needs the fixture `slow_steps`."""
        child = self.child(step)
        eventually(lambda: "scratch" in child.cwd(), "the step has begun", pause=0.02)
        child.suspend()
        return child


def processes_named(start):
    """Tests poll for processes, and psutil's own search reads far more of each."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/comm", "rb", 0) as name:  # noqa: PTH123
            if name.read(16).startswith(start.encode()):
                found.append(psutil.Process(pid))
    return found


def step_of(pid, step):
    def find():
        slow_steps.expect(step)
        for child in processes_named(f"epcache-{step}"):
            with contextlib.suppress(psutil.Error):
                if child.ppid() == pid:
                    return child
        return None

    return eventually(find, f"a child runs {step}", pause=0.02)


def gone(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Worker(Process):
    def __init__(self, folder, *arguments, **settings):
        super().__init__(folder, ["worker", *map(str, arguments)], settings)

    def ready(self):
        self.wait_for_log("takes jobs")
        return self


class Server(Process):
    def __init__(self, folder, port=0, launcher=(), **settings):
        super().__init__(folder, ["serve", "--port", str(port)], settings, launcher)
        self.url = self.wait_for_log(r'epcache is at ([^"]+)"')[1]
        self.http = httpx.Client(base_url=self.url, timeout=900, trust_env=False, verify=NO_AUTHORITIES)
        ok(self.http.get("/readyz"))

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def submit(self, body, **query):
        return ok(self.post(body, wait=False, **query), 202)

    @contextlib.contextmanager
    def started_upload(self, length, start):
        address = httpx.URL(self.url)
        with socket.create_connection((address.host, address.port), timeout=60) as connection:
            head = b"POST /v1/compile HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
            connection.sendall(head + start)
            yield connection

    def post(self, body, headers=None, files=None, **query):
        """`body` is a model, bytes or a path."""
        query = {"target": AVX2} | query
        if isinstance(body, Path):
            with body.open("rb") as file:
                return self.http.post("/v1/compile", content=file, params=query, headers=headers)
        content = body.SerializeToString() if hasattr(body, "SerializeToString") else body
        return self.http.post("/v1/compile", content=content, files=files, params=query, headers=headers)

    def compile(self, body, **query):
        return ok(self.post(body, **query))

    def save(self, answer, folder):
        """Downloads an answer's files into a new folder, and returns the model's path."""
        folder.mkdir(parents=True)
        for file in answer["files"]:
            digest = hashlib.sha256()
            with self.http.stream("GET", file["url"]) as response, (folder / file["name"]).open("wb") as saved:
                for chunk in response.iter_bytes(1 << 20):
                    digest.update(chunk)
                    saved.write(chunk)
                assert (digest.hexdigest(), saved.tell()) == (file["sha256"], file["size"])
        return folder / answer["model"]

    def manifest(self, answer):
        return ok(self.http.get(answer["manifest"]))

    def finished(self, job):
        def ended():
            found = ok(self.http.get(job["url"]))
            return found if found["finished_at"] else time.sleep(0.1)

        return eventually(ended, "the job ends")

    def stored(self):
        """Every blob and scratch entry."""
        scratch = set((self.data / "scratch").iterdir())
        return scratch | set((self.data / "blobs").glob("*/*/*"))

    def blob(self, digest):
        return self.data / "blobs" / "default" / digest[:2] / digest
