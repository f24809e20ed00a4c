import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support import models
from support.infrastructure import free_ports, program
from support.servers import epcache, ok

from .containers import ROOT, Container

MONITORING, CASES = ROOT / "deploy/monitoring", Path(__file__).with_name("alerts.yml")
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())


def test_each_alert_fires_when_it_should():
    command = [program("promtool", "the prometheus package"), "test", "rules", CASES]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == {rule["alert"] for rule in RULES}


def test_every_metric_that_is_named_exists(server):
    server.compile(models.dense(), verify="load")
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    real = {sample.name for family in families for sample in family.samples}
    for source in (RULES, DASHBOARD):
        named = set(re.findall(r"epcache_\w+", json.dumps(source)))
        assert named
        assert named - real <= {"epcache_namespace_info"}  # only a namespace's token gets that


def test_prometheus_scrapes_with_a_token_and_every_panel_has_data(machine, start_server, tmp_path):
    prometheus, server, (port,) = program("prometheus", "the prometheus package"), start_server(), free_ports(1)
    source = models.dense()
    server.compile(source, verify="load")
    text = (MONITORING / "prometheus.yml").read_text()
    arguments, file = re.search(r"# epcache (.*) > (.*)", text).groups()
    (tmp_path / file).write_text(epcache(*arguments.split(), data_dir=str(server.data)).stdout)
    server.http.headers["Authorization"] = f"Bearer {(tmp_path / file).read_text().strip()}"
    text = text.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    (tmp_path / "prometheus.yml").write_text(text + "global: {scrape_interval: 1s}\n")
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/series"]
    running = Container(machine, [prometheus, *flags, f"--web.listen-address=127.0.0.1:{port}"], {}, {}, port).start()
    running.wait_until(lambda: running.answers("/-/ready"))

    def result(query):
        query = re.sub(r"\$__\w+", "5m", query).replace("$job", "epcache")
        return ok(httpx.get(f"{running.url}/api/v1/query", params={"query": query}, trust_env=False))["data"]["result"]

    running.wait_until(lambda: result("rate(epcache_served_bytes_total[5m])"))
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert [query for query in queries if not result(query)] == []
