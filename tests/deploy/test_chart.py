"""What the chart renders, and what a real API server says of it."""

import json
import secrets
import ssl
import subprocess
import tomllib

import httpx
import pytest

from epcache.config.settings import Settings
from support.infrastructure import free_ports, program

from .containers import ROOT, Container, Machine
from .kubernetes import CHART, example, helm, pod_of, render

DIGEST = "sha256:" + "0" * 64
ZONED = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
PLACED = {
    "env": [{"name": "HOOK_SECRET", "valueFrom": {"secretKeyRef": {"name": "hooks", "key": "secret"}}}],
    "volumes": [{"name": "plugins", "persistentVolumeClaim": {"claimName": "plugins"}}],
    "volumeMounts": [{"name": "plugins", "mountPath": "/plugins"}],
    "serviceAccountName": "default",
    "podAnnotations": {"note": "yes"},
    "nodeSelector": {"pool": "1"},
    "tolerations": [{"key": "builds", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [ZONED]}}},
}
CONTROLLER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ingress-nginx"}}}
INGRESS = {"enabled": True, "host": "epcache.example.com", "tls": {"secretName": "tls"}, "from": [CONTROLLER]}
EVERYTHING = {
    "ingress": INGRESS | {"className": "nginx"},
    "image": {"repository": "registry.invalid/epcache", "digest": DIGEST, "pullSecrets": ["pull"]},
    "single": {"volume": {"storageClass": "fast", "size": "2Ti"}},
    "api": PLACED,
    "worker": PLACED,
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"note": "1"}},
}


@pytest.mark.parametrize("fleet", [False, True])
def test_lint(fleet):
    done = helm("lint", "--strict", CHART, fleet=fleet)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_chart_keeps_up_with_the_product():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert pod_of(render()["Deployment/epcache-api"])["containers"][0]["image"].endswith(f":{version}")
    allowed = json.loads((CHART / "values.schema.json").read_text())["definitions"]["settings"]["propertyNames"]["enum"]
    its_own = {"host", "port", "data_dir", "database_url", "store_url", "jobs", "shutdown_timeout"}
    assert set(allowed) == Settings.model_fields.keys() - its_own


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {"repository": ""}}, "No image is published"),
        ({"mode": "fleet"}, "secretName"),
        ({"settings": {"max_stor_size": 1}}, "max_stor_size"),
        ({"settings": {"database_url": "postgresql://a:b@c/d"}}, "database_url"),
        ({"settings": {"hooks": {"ci": {"secret": "in the clear"}}}}, "secret"),
        ({"api": {"replicas": 3}}, "replicas"),
        ({"ingress": INGRESS | {"host": ""}}, "ingress.host"),
        ({"ingress": INGRESS | {"tls": {}}}, "ingress.tls.secretName"),
        ({"ingress": INGRESS | {"from": []}}, "ingress.from"),
        ({"fleet": True, "networkPolicy": {"egress": []}}, "networkPolicy.egress"),
        ({"fleet": True, "values": {"fleet": {"pools": [{"name": "a", "targets": ["*"]}] * 2}}}, "Two pools"),
        ({"fleet": True, "values": {"fleet": {"pools": [{"name": "a", "targets": ["*"], "resources": {}}]}}}, "limits"),
    ],
)
def test_a_mistake_in_the_values_is_refused(values, named):
    done = helm("template", CHART, **values)
    assert (done.returncode, named in done.stderr) == (1, True), done.stderr


def test_settings_arrive_as_they_were_written(monkeypatch):
    text = 'a "b": {{ .Values }} $(HOME)\n# c'
    hook = {"kind": "callback", "url": "http://127.0.0.1:1/a?b&c", "secret": {"env": "HOOK_SECRET"}}
    given = {"max_upload_size": 1 << 40, "max_age_days": 1.5, "open": False, "allowed_hosts": [text]}
    before, after = render(), render(settings=given | {"hooks": {"ci": hook}, "namespace": "123"})
    for name, value in after["ConfigMap/epcache-api"]["data"].items():
        monkeypatch.setenv(name, value)
    settings = Settings()
    assert settings.model_dump(include=set(given)) == given
    assert (settings.hooks["ci"].url, settings.namespace) == (hook["url"], "123")
    old, new = (each["Deployment/epcache-api"]["spec"]["template"] for each in (before, after))
    assert old != new, "the pods would keep their old settings"


def test_a_pool_replaces_the_defaults_that_it_names():
    pools = [
        {"name": "plain", "targets": ["*"]},
        {
            "name": "own",
            "targets": ["*"],
            "replicas": 0,
            "shutdownTimeout": 7,
            "nodeSelector": {},
            "image": {"tag": "q"},
        },
    ]
    objects = render(fleet=True, values=EVERYTHING | {"fleet": {"pools": pools}})
    seen = []
    for name in ("epcache-worker-plain", "epcache-worker-own"):
        pod = pod_of(deployment := objects[f"Deployment/{name}"])
        timeout = int(objects[f"ConfigMap/{name}"]["data"]["EPCACHE_SHUTDOWN_TIMEOUT"])
        assert pod["terminationGracePeriodSeconds"] >= timeout + 15
        tag = pod["containers"][0]["image"].removeprefix("registry.invalid/epcache")
        seen.append((deployment["spec"]["replicas"], timeout, pod["nodeSelector"].get("pool"), tag))
    assert seen == [(1, 300, "1", f"@{DIGEST}"), (0, 7, None, ":q")]


def test_the_service_and_the_policies_select_the_right_pods():
    objects = render(fleet=True)
    labels = {name: each["spec"]["template"]["metadata"]["labels"] for name, each in objects.items() if "Dep" in name}

    def selected(selector):
        return [name for name, own in labels.items() if selector.items() <= own.items()]

    closed, opened = (objects[f"NetworkPolicy/{name}"]["spec"] for name in ("epcache", "epcache-api"))
    assert (len(selected(closed["podSelector"]["matchLabels"])), closed.get("ingress")) == (3, None)
    assert selected(opened["podSelector"]["matchLabels"]) == ["Deployment/epcache-api"]
    assert selected(objects["Service/epcache"]["spec"]["selector"]) == ["Deployment/epcache-api"]
    assert "ingress" not in render(networkPolicy={"from": []})["NetworkPolicy/epcache-api"]["spec"]


def test_the_ingress_leads_to_the_service_and_its_controller_is_let_in():
    assert "Ingress/epcache" not in render()
    objects = render(ingress=INGRESS)
    ingress, service = objects["Ingress/epcache"]["spec"], objects["Service/epcache"]
    (rule,), port = ingress["rules"], service["spec"]["ports"][0]["name"]
    assert rule["http"]["paths"][0]["backend"]["service"] == {"name": "epcache", "port": {"name": port}}
    assert ingress["tls"] == [{"hosts": [rule["host"]], "secretName": "tls"}]
    assert objects["NetworkPolicy/epcache-api"]["spec"]["ingress"][0]["from"] == [{"podSelector": {}}, CONTROLLER]
    assert "tls" not in render(ingress=INGRESS | {"tls": {"enabled": False}})["Ingress/epcache"]["spec"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An API server with no nodes, and a namespace under the strictest of the Pod Security Standards."""
    etcd, server = program("etcd", "conda-forge's etcd"), program("kube-apiserver", "conda-forge's kubernetes-server")
    folder, token, (client, peer, port) = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16), free_ports(3)
    key, certificate, store = folder / "key.pem", folder / "certificate.pem", f"http://127.0.0.1:{client}"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    openssl = program("openssl", "the openssl package")
    subprocess.run([openssl, *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    flags = {
        etcd: {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": f"http://127.0.0.1:{peer}",
            "unsafe-no-fsync": "true",
        },
        server: {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        },
    }
    trust, headers = ssl.create_default_context(cafile=certificate), {"Authorization": f"Bearer {token}"}
    http = httpx.Client(
        base_url=f"https://127.0.0.1:{port}", verify=trust, headers=headers, trust_env=False, timeout=60
    )
    with Machine(folder) as machine, http:
        for name, own in flags.items():
            command = [name, *(f"--{flag}={value}" for flag, value in own.items())]
            running = Container(machine, command, {}, {}, port).start()
            machine.callback(running.process.kill)

        def is_ready():
            try:
                return http.get("/readyz").is_success
            except httpx.TransportError:
                return False

        running.wait_until(is_ready)
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        for path, metadata in [
            ("", {"name": "test", "labels": labels}),
            ("/test/serviceaccounts", {"name": "default"}),
        ]:
            http.post(f"/api/v1/namespaces{path}", json={"metadata": metadata}).raise_for_status()
        yield http


def objections(cluster, resource):
    """The errors and warnings of a server-side dry run."""
    version, kinds = resource["apiVersion"], resource["kind"].lower() + "s"
    kinds = kinds.replace("policys", "policies").replace("ingresss", "ingresses")
    answer = cluster.post(
        f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/test/{kinds}",
        params={"dryRun": "All", "fieldValidation": "Strict"},
        json=resource | {"metadata": resource["metadata"] | {"namespace": "test"}},
    )
    return answer.headers.get_list("warning") + ([] if answer.status_code == 201 else [answer.text])


def test_an_api_server_accepts_everything(cluster):
    groups = [example(path.name) for path in (ROOT / "deploy/kubernetes").iterdir()]
    for fleet in (False, True):
        groups += [render(fleet=fleet), render("1." + "x" * 51, fleet=fleet, values=EVERYTHING)]
    found = {name: objections(cluster, each) for objects in groups for name, each in objects.items()}
    assert {name: each for name, each in found.items() if each} == {}
    kinds = {name.partition("/")[0] for name in found}
    assert kinds >= {"Pod", "Job", "Deployment", "PersistentVolumeClaim", "Ingress"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"enableServiceLink": False}, "unknown field"),
        ({"volumes": []}, "Not found"),
        ({"hostPID": True}, "restricted"),
    ],
)
def test_the_api_server_objects_to_a_fault(cluster, change, named):
    pod_of(deployment := render()["Deployment/epcache-api"]).update(change)
    assert named in "".join(objections(cluster, deployment))
