"""A real MLflow server and a real OCI registry on loopback, and a mock for every other party to a hook."""

import base64
import contextlib
import hmac
import http.server
import json
import os
import secrets
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from .infrastructure import free_ports, program
from .servers import eventually, ok, sha256

SECRET = "the-hooks-secret"
OWN_HEADERS = ("Webhook-Id", "Webhook-Timestamp", "Webhook-Signature")


def signed(body, delivery=None, age=0, secret=SECRET, names=OWN_HEADERS):
    delivery, timestamp = delivery or secrets.token_hex(8), str(int(time.time()) - age)
    return dict(zip(names, (delivery, timestamp, signature(delivery, timestamp, body, secret)), strict=True))


def signature(delivery, timestamp, body, secret=SECRET):
    return (
        "v1,"
        + base64.b64encode(hmac.digest(secret.encode(), f"{delivery}.{timestamp}.".encode() + body, "sha256")).decode()
    )


def announce(server, name, version, files, hook="inhouse", delivery=None, **fields):
    """To a generic hook."""
    digests = {path: sha256(content) for path, content in files.items()}
    body = json.dumps({"name": name, "version": version, "files": digests, **fields}).encode()
    return only(server.http.post(f"/v1/hooks/{hook}", content=body, headers=signed(body, delivery)))


def only(response):
    (delivery,) = ok(response, 202)["deliveries"]
    return delivery


def deliveries(server, **fields):
    listed = ok(server.http.get("/v1/deliveries", params={"limit": 500}))["deliveries"]
    return [each for each in listed if fields.items() <= each.items()]


def ended(server, status="succeeded", **fields):
    """Waits for the newest delivery that has these fields."""

    def find():
        found = deliveries(server, **fields)
        return found[0] if found and found[0]["finished_at"] else time.sleep(0.1)

    eventually(lambda: deliveries(server, **fields) or time.sleep(0.1), f"a delivery with {fields} arrives", seconds=45)
    delivery = eventually(find, f"a delivery with {fields} ends")
    assert delivery["status"] == status, delivery
    return delivery


class Seen(NamedTuple):
    method: str
    path: str
    headers: httpx.Headers
    body: bytes


class Mock:
    """A route is bytes, JSON, or a function from the request to a status, headers and a body.

    A route that ends in `*` takes every path that starts so.
    """

    def __init__(self):
        self.routes, self.seen, mock = {}, [], self

        class Handler(http.server.BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                mock.seen.append(seen := Seen(self.command, self.path, httpx.Headers(self.headers.items()), body))
                status, headers, content = mock._answer(seen)
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in (headers | {"content-length": len(content)}).items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(b"" if self.command == "HEAD" else content)

            do_GET = do_HEAD = do_POST = do_PUT = answer

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def offer(self, folder, files):
        self.routes |= {f"{folder}/{path}": content for path, content in files.items()}

    def asked(self, start):
        return [each for each in self.seen if each.path.startswith(start)]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, seen):
        path = seen.path.partition("?")[0]
        wide = (route for key, route in self.routes.copy().items() if key.endswith("*") and path.startswith(key[:-1]))
        route = self.routes[path] if path in self.routes else next(wide, lambda _: (404, {}, b""))
        if callable(route):
            return route(seen)
        return 200, {}, route if isinstance(route, bytes) else json.dumps(route).encode()


class _Program:
    def _start(self, command, folder, **variables):
        folder.mkdir()
        self._log = folder / "log"
        with self._log.open("wb") as log:
            streams = {"stdout": log, "stderr": log, "env": os.environ | variables}
            self._process = subprocess.Popen(command, cwd=folder, start_new_session=True, **streams)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def ready(self):
        def answers():
            assert self._process.poll() is None, self._log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health")
            return time.sleep(0.1)

        eventually(answers, f"{type(self).__name__} starts")
        return self

    def close(self):
        self.http.close()
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Distribution(_Program):
    def __init__(self, folder, port, notifications):
        self.url, file = f"http://127.0.0.1:{port}", folder.with_suffix(".yml")
        storage = f"storage: {{filesystem: {{rootdirectory: {folder}}}}}"
        file.write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '127.0.0.1:{port}'}}\n{notifications}")
        self._start([program("docker-registry", "Debian's package of that name"), "serve", file], folder)


class MLflow(_Program):
    def __init__(self, folder):
        mlflow = Path(__file__).parents[2] / ".tools" / "mlflow" / "bin" / "mlflow"
        if not mlflow.exists():
            pytest.skip("needs MLflow in .tools/mlflow, where .ci/run installs it")
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--port", str(port), "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.sqlite"]
        flags += ["--allowed-hosts", f"127.0.0.1:{port}"]  # so that "localhost" is a name that it refuses
        self._start(
            [mlflow, "server", "--host", "127.0.0.1", *flags],
            folder,
            MLFLOW_DISABLE_TELEMETRY="true",
            DO_NOT_TRACK="true",
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            MLFLOW_WEBHOOK_CACHE_TTL="0",  # or a new webhook misses the events of its first minute
            MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY=base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            MLFLOW_WEBHOOK_ALLOWED_SCHEMES="http,https",
            MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS="true",
        )

    def post(self, route, **body):
        return ok(self.http.post(f"/api/2.0/mlflow/{route}", json=body))

    def try_webhooks(self):
        """By name, what came of a sample event, which MLflow signs and sends while the caller waits."""
        webhooks = ok(self.http.get("/api/2.0/mlflow/webhooks"))["webhooks"]
        return {each["name"]: self.post(f"webhooks/{each['webhook_id']}/test")["result"] for each in webhooks}

    def register(self, name, files, logged=False):
        """A new version, from a run's artifacts or from a logged model. Returns its number."""
        if logged:
            info = self.post("logged-models", experiment_id="0", name="model")["model"]["info"]
            root, source = info["artifact_uri"], {"source": f"models:/{info['model_id']}", "model_id": info["model_id"]}
        else:
            info = self.post("runs/create", experiment_id="0")["run"]["info"]
            root, source = (
                f"{info['artifact_uri']}/m",
                {"source": f"runs:/{info['run_id']}/m", "run_id": info["run_id"]},
            )
        for path, content in files.items():
            place = f"/api/2.0/mlflow-artifacts/artifacts{root.partition(':')[2]}/{path}"
            self.http.put(place, content=content).raise_for_status()
        return self.post("model-versions/create", name=name, **source)["model_version"]["version"]

    def register_in_bucket(self, name, files, s3, location):
        """A new version, from a run of an experiment whose artifacts are at an s3:// `location`."""
        experiment = self.post("experiments/create", name=secrets.token_hex(8), artifact_location=location)
        info = self.post("runs/create", **experiment)["run"]["info"]
        bucket, _, root = info["artifact_uri"].removeprefix("s3://").partition("/")
        for path, content in files.items():
            s3.client.put_object(Bucket=bucket, Key=f"{root}/m/{path}", Body=content)
        self.post("model-versions/create", name=name, source=f"runs:/{info['run_id']}/m", run_id=info["run_id"])

    def tags(self, name, version):
        found = ok(self.http.get("/api/2.0/mlflow/model-versions/get", params={"name": name, "version": version}))
        return {tag["key"]: tag["value"] for tag in found["model_version"].get("tags", [])}
