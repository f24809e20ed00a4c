"""A real PostgreSQL, PgBouncer and S3 servers on loopback, and the two ways to deploy epcache."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import botocore.session
import psutil
import psycopg
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .proxy import Proxy
from .servers import Server, Worker, epcache, epcache_json, eventually

BUCKET, PASSWORD, SECRET_KEY = "epcache", "database-password", "object-store-secret"


def program(name, source):
    places = [*Path("/usr/lib/postgresql").glob("*/bin"), Path(__file__).parents[2] / ".tools" / "bin"]
    found = shutil.which(name, path=os.pathsep.join([*map(str, places), os.environ["PATH"]]))
    return found or pytest.skip(f"needs {name}, from {source}")


def free_ports(count):
    """Below the range that the kernel hands out, so that a stopped server finds its port free again."""
    ports = set()
    while len(ports) < count:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port := 12000 + secrets.randbelow(20000))),
        ):
            ports.add(port)
    return list(ports)


@contextlib.contextmanager
def _frozen(process):
    """Stops a server and its children. The kernel still accepts connections and bytes for them."""
    stopped = [parent := psutil.Process(process.pid)]
    parent.suspend()  # first, so that it starts no more
    try:
        for child in parent.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.suspend()
                stopped.append(child)
        yield
    finally:
        for each in reversed(stopped):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()


class Postgres:
    def __init__(self):
        initdb = program("initdb", "the postgresql package")
        self._postgres, (self.port,) = Path(initdb).with_name("postgres"), free_ports(1)
        # PostgreSQL refuses to run as root, and no other user can enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._as = {"cwd": self._folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.getuid() == 0:
            shutil.chown(self._folder, "nobody")
            self._as["user"] = "nobody"
        subprocess.run([initdb, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync", "data"], check=True, **self._as)
        self._start()

    def url(self, database):
        return f"postgresql://test:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := 'd' + secrets.token_hex(6))}")
        return self.url(name)

    @contextlib.contextmanager
    def outage(self):
        self._stop()
        try:
            yield
        finally:
            self._start()

    def frozen(self):
        return _frozen(self._process)

    def close(self):
        self._stop()
        shutil.rmtree(self._folder)

    def _start(self):
        command = [self._postgres, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        self._process = subprocess.Popen(command, **self._as)
        eventually(lambda: _answers(self.url("postgres")), "PostgreSQL starts", 60)

    def _stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()


def _answers(url):
    with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
        return True


class PgBouncer:
    """In transaction mode, and dealing its connections out in turn, so that a client seldom gets one twice."""

    def __init__(self, postgres, folder):
        pgbouncer = program("pgbouncer", "the pgbouncer package")
        self._postgres, (self.port,) = postgres, free_ports(1)
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
        )
        user = ["--user", "nobody"] if os.getuid() == 0 else []  # it refuses to run as root
        self._process = subprocess.Popen([pgbouncer, "--quiet", *user, folder / "pgbouncer.ini"])
        eventually(lambda: _answers(self._through(postgres.url("postgres"))), "PgBouncer starts", 60)

    def new_database(self):
        return self._through(self._postgres.new_database())

    def close(self):
        self._process.kill()
        self._process.wait()

    def _through(self, url):
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")


class S3:
    """SeaweedFS."""

    def __init__(self, folder):
        # It takes seconds to bind all its ports, in which another process may take one.
        assert any(self._starts(folder / str(attempt)) for attempt in range(3)), (folder / "2/log").read_text()

    def _starts(self, folder):
        folder.mkdir()
        command, variables, port = self._command(folder)
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | variables)
        self.url = f"http://127.0.0.1:{port}"
        self.variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}
        self.variables["AWS_ENDPOINT_URL"] = self.url
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": SECRET_KEY, "region_name": "us-east-1"}
        config = Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required", proxies={})
        self.client = botocore.session.get_session().create_client("s3", endpoint_url=self.url, config=config, **keys)
        eventually(lambda: self._process.poll() is not None or self._takes_objects(), "the S3 server starts", 120)
        if has_ended := self._process.poll() is not None:
            self.client.close()
        return not has_ended

    def _command(self, folder):
        weed = program("weed", "conda-forge's seaweedfs")
        identity = {"accessKey": "test", "secretKey": SECRET_KEY}
        actions = ["Admin", "Read", "Write", "List"]
        (folder / "s3.json").write_text(
            json.dumps({"identities": [{"name": "t", "credentials": [identity], "actions": actions}]})
        )
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        flags = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", **ports}
        flags["master.peers"] = "none"  # or it waits for an election
        flags |= {"volume.max": 32, "master.volumeSizeLimitMB": 1024, "volume.preStopSeconds": 0}
        flags |= {"s3": "true", "s3.port.iceberg": 0, "s3.config": "s3.json"}
        return [weed, "server", *(f"-{name}={value}" for name, value in flags.items())], {}, ports["s3.port"]

    def _takes_objects(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            self.client.create_bucket(Bucket=BUCKET)
        with contextlib.suppress(BotoCoreError, ClientError):
            return self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))

    def objects(self, prefix):
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/").get("Contents", [])
        return {each["Key"].removeprefix(f"{prefix}/"): each["Size"] for each in found}

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def unfinished(self, prefix):
        return self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{prefix}/").get("Uploads", [])

    def frozen(self):
        return _frozen(self._process)

    def close(self):
        self.client.close()
        self._process.kill()
        self._process.wait()


class MinIO(S3):
    def _command(self, folder):
        minio, (port,) = program("minio", "conda-forge's minio-server"), free_ports(1)
        variables = {"MINIO_ROOT_USER": "test", "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(folder)}
        variables |= {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
        return [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", "data"], variables, port


class Site(contextlib.ExitStack):
    """The processes of one deployment. With no database it is on SQLite, and with no S3 on disk."""

    def __init__(self, folder, postgres=None, s3=None):
        super().__init__()
        self.folder, self.s3, self.prefix = folder, s3, secrets.token_hex(6)
        self.data, self._processes = folder / "server" / "data", []
        self.settings = {"database_url": postgres.new_database()} if postgres else {}
        self.settings |= {"store_url": f"s3://{BUCKET}/{self.prefix}", **s3.variables} if s3 else {}

    def __exit__(self, *error):
        for each in self._processes:  # all at once, and before the proxies that they use
            each.process.terminate()
        for each in self._processes:
            each.process.wait()
        return super().__exit__(*error)

    def _own(self, process):
        self._processes.append(process)
        return self.enter_context(process)

    def server(self, name="server", **settings):
        """In a fleet, it leaves the jobs to workers."""
        role = {"jobs": 0} if "database_url" in self.settings else {}
        return self._own(Server(self.folder / name, **role | self.settings | settings))

    def worker(self, *arguments, **settings):
        return self._own(Worker(self.folder / secrets.token_hex(4), *arguments, **self.settings | settings))

    def proxy(self, url):
        return self.enter_context(contextlib.closing(Proxy(url)))

    def run(self, *arguments, **keywords):
        """A command with the operator's settings."""
        return epcache(*arguments, "--data-dir", self.data, **self.settings | keywords)

    def json(self, *arguments, **keywords):
        return epcache_json(*arguments, "--data-dir", self.data, **self.settings | keywords)

    def blobs(self):
        """Each one's size by its digest."""
        if self.s3:
            return {key.rpartition("/")[2]: size for key, size in self.s3.objects(f"{self.prefix}/blobs").items()}
        return {path.name: path.stat().st_size for path in self.data.glob("blobs/*/*/*")}

    def overwrite(self, digest, content, namespace="default"):
        """With None, deletes the blob."""
        path = f"blobs/{namespace}/{digest[:2]}/{digest}"
        if not self.s3:
            (self.data / path).unlink() if content is None else (self.data / path).write_bytes(content)
        elif content is None:
            self.s3.client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{path}")
        else:
            self.s3.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{path}", Body=content)
