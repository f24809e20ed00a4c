import graphlib
import json
import subprocess
from pathlib import Path

import httpx
import psycopg
import pytest
from psycopg import sql

from epcache.config.settings import Settings
from support.infrastructure import free_ports, program

from .containers import ROOT, Container
from .users import assert_compiles, assert_locked, documented

SECRETS = {"POSTGRES_PASSWORD": "a p@ss/word:%41#", "S3_SECRET_KEY": "a/secret+key"}


def config(variables):
    command = [program("docker-compose", "conda-forge's docker-compose"), "--file", ROOT / "docker/compose.yaml"]
    command += ["--env-file", "/dev/null", "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def services():
    done = config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("name", SECRETS)
def test_no_password_has_a_default(name):
    done = config(SECRETS | {name: ""})
    assert (done.returncode != 0, name in done.stderr) == (True, True)


def test_only_the_api_is_published_and_jobs_have_time_to_end(services):
    ports = [
        (name, port["host_ip"], port["target"]) for name, each in services.items() for port in each.get("ports", [])
    ]
    assert ports == [("api", "127.0.0.1", Settings().port)]
    for each in (services["api"], services["worker"]):
        assert "image" not in each  # a name could be pulled
        assert Path(each["build"]["context"], each["build"]["dockerfile"]).samefile(ROOT / "docker/Dockerfile")
        assert int(each["stop_grace_period"].removesuffix("s")) >= Settings().shutdown_timeout + 15


def make_database(postgres, variables):
    """As the postgres image does: for a user who must give the password."""
    user, database = sql.Identifier(variables["POSTGRES_USER"]), sql.Identifier(variables["POSTGRES_DB"])
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        connection.execute(sql.SQL("CREATE USER {} PASSWORD {}").format(user, variables["POSTGRES_PASSWORD"]))
        connection.execute(sql.SQL("CREATE DATABASE {} OWNER {}").format(database, user))
        rules = Path(connection.execute("SHOW hba_file").fetchone()[0])
        rules.write_text(f"host all {variables['POSTGRES_USER']} all scram-sha-256\n{rules.read_text()}")
        connection.execute("SELECT pg_reload_conf()")


def start_s3(machine, service):
    weed, (port, *others) = program("weed", "conda-forge's seaweedfs"), free_ports(8)
    names = [
        "s3.port.grpc",
        *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
    ]
    command = [weed, *service["command"], *(f"-{name}={each}" for name, each in zip(names, others, strict=True))]
    stand_ins = {"/data": machine.new_folder(), "8333": port, "0.0.0.0": "127.0.0.1"}
    s3 = Container(machine, command, service["environment"], stand_ins, port).start()
    machine.callback(s3.process.kill)
    return s3


def test_its_services_compile(services, machine, postgres, tmp_path):
    started = {}
    for name in graphlib.TopologicalSorter({k: v.get("depends_on", {}) for k, v in services.items()}).static_order():
        service = services[name]
        if name == "postgres":
            make_database(postgres, service["environment"])
            machine.addresses["postgres:5432"] = f"127.0.0.1:{postgres.port}"
            _, check, *flags = [word.replace("5432", str(postgres.port)) for word in service["healthcheck"]["test"]]
            subprocess.run([program(check, "the postgresql package"), *flags], check=True)
        elif name == "s3":
            started[name] = start_s3(machine, service)
            machine.addresses["http://s3:8333"] = started[name].url
        else:
            started[name] = machine.container(service.get("entrypoint"), service.get("command"), service["environment"])
            started[name].start() if "restart" in service else started[name].run()
    api, worker = started["api"], started["worker"]
    for name in ("bucket", "lock"):  # as at the next `up`
        assert started[name].run().stdout == ""
    assert len(json.loads(api.run(["epcache", "token", "list", "--json"]).stdout)["tokens"]) == 1
    assert httpx.get(f"{started['s3'].url}/epcache/ready", trust_env=False).status_code == 403

    assert api.wait_until(lambda: api.answers("/readyz")).passes()
    assert worker.has_logged("takes jobs").passes()
    assert_locked(api.url)
    assert_compiles(api.url, api.run(documented("docker compose", "exec api ")).stdout.strip(), tmp_path)
    assert (api.stop(), worker.stop()) == (0, 0)
