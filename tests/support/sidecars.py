"""A running sidecar, and what it has put in place."""

import json

import httpx

from .servers import NO_AUTHORITIES, Process


class Sidecar(Process):
    def __init__(self, folder, *arguments, **settings):
        super().__init__(folder, ["sidecar", "--port", "0", "--interval", "0.2", *map(str, arguments)], settings)
        self.url = self.wait_for_log(r'sidecar is at ([^"]+)"')[1]

    def is_ready(self):
        return httpx.get(f"{self.url}/readyz", trust_env=False, verify=NO_AUTHORITIES).status_code == 200


def record(folder):
    return json.loads((folder / "epcache.json").read_text())
