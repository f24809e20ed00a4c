"""The chart's objects, and a kubelet's part in running them."""

import json
import subprocess
import tempfile

import yaml

from support.infrastructure import program

from .containers import ROOT

CHART, FLEET = ROOT / "deploy/helm/epcache", ROOT / "deploy/helm/fleet.yaml"


def helm(*arguments, fleet=False, **values):
    with tempfile.TemporaryDirectory() as home:
        command = [program("helm", "conda-forge's kubernetes-helm"), *arguments, *(["--values", FLEET] * fleet)]
        given = json.dumps({"image": {"repository": "registry.invalid/epcache"}} | values.pop("values", {}) | values)
        command += ["--values", "-"]
        return subprocess.run(command, input=given, env={"HOME": home}, capture_output=True, text=True, check=False)


def render(release="epcache", **values):
    done = helm("template", release, CHART, **values)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return by_name(done.stdout)


def example(name):
    return by_name((ROOT / "deploy/kubernetes" / name).read_text())


def by_name(text):
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(text) if each}


def pod_of(workload):
    return workload["spec"].get("template", workload)["spec"]


class Pod:
    """Runs the containers of epcache's image. `secrets` and `claims` are what the operator has made."""

    def __init__(self, machine, objects, name, secrets=None, claims=None):
        self.spec, self.volumes, self._machine = pod_of(objects[name]), {}, machine
        self._sources = {
            "secret": secrets or {},
            "configMap": {each["metadata"]["name"]: each["data"] for each in objects.values() if "data" in each},
        }
        for volume in self.spec["volumes"]:
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            self.volumes[volume["name"]] = claims[claim] if claim else machine.new_folder()
        self._own = [each for each in self.spec.get("initContainers", []) + self.spec["containers"] if is_ours(each)]
        self.main, self.container = self._own[-1], self._container(self._own[-1])
        for volume in (each for each in self.spec["volumes"] if "configMap" in each):
            for file, text in self._sources["configMap"][volume["configMap"]["name"]].items():
                (self.volumes[volume["name"]] / file).write_text(self.container.local(text))

    def start(self):
        for each in self._own[:-1]:
            self._container(each).run()
        self.container.start()
        return self

    def ready(self):
        self.container.wait_until(lambda: self.passes("startupProbe"))
        assert all(self.passes(probe) for probe in ("readinessProbe", "livenessProbe") if probe in self.main)
        return self

    def passes(self, probe):
        if "exec" in (probe := self.main[probe]):
            return self.container.passes(probe["exec"]["command"])
        assert probe["httpGet"]["port"] == self.main["ports"][0]["name"]
        assert "0.0.0.0" in self.container.command, "a kubelet cannot reach loopback"
        return self.container.answers(probe["httpGet"]["path"])

    def _container(self, spec):
        variables = {"EPCACHE_PORT": "tcp://127.0.0.1:1"} if self.spec.get("enableServiceLinks", True) else {}
        for source in spec.get("envFrom", []):
            ((kind, reference),) = source.items()
            variables |= self._sources[kind.removesuffix("Ref")][reference["name"]]
        for each in spec.get("env", []):
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            value = self._sources["secret"][secret["name"]][secret["key"]] if secret else each["value"]
            variables[each["name"]] = value
        mounts = {each["mountPath"]: self.volumes[each["name"]] for each in spec["volumeMounts"]}
        assert "/data" in mounts, "the root is read-only"
        port = spec.get("ports", [{}])[0].get("containerPort")
        return self._machine.container(spec.get("command"), spec.get("args"), variables, mounts, port)


def is_ours(container):
    return "/epcache" in container["image"]
