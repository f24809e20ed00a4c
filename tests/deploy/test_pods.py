"""The chart's pods and the examples, run to a real compile."""

import json
import os
import socket
import stat

import psycopg
import pytest

from support import models, stock
from support.infrastructure import SECRET_KEY
from support.servers import epcache

from .containers import Machine
from .kubernetes import Pod, example, render
from .users import assert_compiles, assert_locked, documented


def test_the_single_form_keeps_all_on_its_volume(machine, tmp_path):
    objects = render()
    assert "PersistentVolumeClaim/epcache" in objects
    claims = {"epcache": machine.new_folder()}
    first = Pod(machine, objects, "Deployment/epcache-api", claims=claims).start().ready()
    assert_locked(first.container.url)
    token = first.container.run(documented("kubectl exec", " -- ")).stdout.strip()
    assert first.container.stop() == 0
    second = Pod(machine, objects, "Deployment/epcache-api", claims=claims).start().ready()
    assert_compiles(second.container.url, token, tmp_path)
    assert list(claims["epcache"].glob("blobs/*/*/*"))


@pytest.fixture(scope="module")
def fleet(postgres, s3, tmp_path_factory):
    """The machine, the chart's pods by name, and the Secrets."""
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    secrets = {
        "epcache-database": {"url": postgres.new_database()},
        "epcache-store": {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET_KEY},
    }
    objects = render(fleet=True)
    with Machine(tmp_path_factory.mktemp("fleet")) as machine:
        machine.addresses["http://s3.storage.svc:8333"] = s3.url
        names = sorted((name for name in objects if name.startswith("Deployment/")), reverse=True)
        pods = {name.rpartition("-")[2]: Pod(machine, objects, name, secrets).start() for name in names}
        for name in ("qnn", "openvino"):
            pods[name].container.has_logged("takes jobs")
        for pod in pods.values():
            pod.ready()
        (port,), api = objects["Service/epcache"]["spec"]["ports"], pods["api"].container
        machine.addresses[f"http://epcache:{port['port']}"] = api.url
        assert_locked(api.url)
        token, device = (
            api.run(documented(f"{each}=$(kubectl exec", " -- ", ")")).stdout.strip() for each in ("token", "device")
        )
        yield machine, pods, secrets | {"epcache-token": {"token": token}, "epcache-device-token": {"token": device}}


def test_the_job_builds_in_both_pools(fleet, tmp_path):
    machine, pods, secrets = fleet
    shape = ("batch_size", "sequence_length", models.WIDTH)
    ends = [models.value("x", shape)], [models.value("y", shape)]
    models.saved(
        models.model([models.node("MatMul", ["x", "w"], ["y"])], [models.weight("w")], *ends), tmp_path / "minilm.onnx"
    )
    job = Pod(machine, example("build-job.yaml"), "Job/build-models", secrets, {"workspace": tmp_path})
    results = json.loads(job.container.run().stdout)["results"]
    assert [(each["cache"], each["report"]["proof"]["verified"]) for each in results] == [("miss", "outputs")] * 4
    assert len(list(tmp_path.glob("out/*/*.onnx"))) == 4
    assert (tmp_path / "out/manifest.json").exists()
    assert all("job_id" in pods[name].container.log.read_text() for name in ("qnn", "openvino"))


def test_the_sidecar_and_the_init_container_put_the_model_in_place(fleet, tmp_path):
    machine, pods, secrets = fleet
    access = {"server": pods["api"].container.url, **secrets["epcache-token"]}
    sidecar = Pod(machine, example("sidecar.yaml"), "Pod/with-sidecar", secrets).start()
    assert sidecar.container.has_logged("sidecar is at").passes()
    assert not sidecar.passes("startupProbe")
    model = models.saved(models.dense(), tmp_path / "m.onnx")
    epcache("model", "push", model, "minilm:1", "--device-source", **access)
    epcache("pull", "minilm:1", "--target", "openvino-cpu", "-o", tmp_path / "built", **access)
    epcache("model", "alias", "minilm:prod", "1", **access)
    once = Pod(machine, example("init-container.yaml"), "Pod/with-init-container", secrets)
    once.container.run()
    for pod in (sidecar.ready(), once):
        (application,) = pod.spec["containers"]
        (mount,), (variable,) = application["volumeMounts"], application["env"]
        volume = pod.volumes[mount["name"]]
        model = (volume / os.path.relpath(variable["value"], mount["mountPath"])).resolve(strict=True)
        placed = json.loads(model.with_name("epcache.json").read_text())
        assert placed["provider"] == (stock.OPENVINO if stock.IS_INTEL else None)
        # The application may be any user.
        assert [path for path in volume.rglob("*") if not path.stat().st_mode & stat.S_IROTH] == []
    assert sidecar.container.stop() == 0


def test_a_worker_is_restarted_for_a_lost_lease_but_not_for_an_outage(machine, postgres):
    url = postgres.new_database()
    secrets = {"epcache-database": {"url": url}, "epcache-store": {}}
    pod = Pod(machine, render(fleet=True), "Deployment/epcache-worker-openvino", secrets)
    # A worker that has hung, beside a live one on another host.
    (hung := machine.new_folder() / "epcache").write_text("import signal; signal.pause()")
    pod.container.command = ["python3", str(hung), *pod.main["args"]]
    pod.container.run(["epcache-lock"])
    with psycopg.connect(url) as connection:
        columns = "id, host, expires_at, pool, jobs, memory, draining"
        for row in [("a", socket.gethostname(), 1), ("b", "another", 1e12)]:
            connection.execute(f"INSERT INTO workers ({columns}) VALUES (%s, %s, %s, 'pool', 1, 1, false)", row)
    pod.start()
    assert (pod.passes("startupProbe"), pod.passes("livenessProbe")) == (False, False)
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {url.rpartition('/')[2]} ALLOW_CONNECTIONS false")
    assert (pod.passes("startupProbe"), pod.passes("livenessProbe")) == (False, True)
