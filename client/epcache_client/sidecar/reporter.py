"""Tell the server what a sidecar has put in place for a named model."""

import contextlib
import time
from typing import Any

from epcache_base.problems import Problem
from epcache_client.http.client import Client
from epcache_client.local.machine_reports import ARTIFACT_FAILURES, REPEAT_SECONDS, anonymous
from epcache_client.protocol.builds import Result
from epcache_client.protocol.fleet import MachineReport
from epcache_client.protocol.models import ResolveRequest
from epcache_client.protocol.spec import MachineBundleOptions, validated
from epcache_client.sidecar.model_folder import InstalledModel


class Reporter:
    """A report goes out when it changes, and now and then. One that fails is sent after the next update."""

    def __init__(self) -> None:
        self._sent: MachineReport | None = None
        self._sent_at = 0.0

    def send(
        self,
        client: Client,
        request: ResolveRequest,
        installed: InstalledModel | None,
        problem: Problem | None,
        offered: Result | None,
    ) -> None:
        """Report an update that has left `installed` in place. `offered` is what the server answered, if anything."""
        machine, options = request.machine, request.values_of(MachineBundleOptions)
        options.pop("name", None)
        fields: dict[str, Any] = {"id": client.machine_id, "model": request.model, "origin": "none"}
        fields |= anonymous(machine.model_dump() if machine else None, options) | {"problem": problem and problem.code}
        if installed:
            fields |= installed.model_dump(include={"version", "target", "key"})
            fields["origin"] = "server" if installed.key else "cpu" if installed.disproved else "source"
            devices = [(each.provider, each.device) for each in machine.devices] if machine else []
            if installed.self_tested:
                fields["self_test"] = "passed" if (installed.provider, installed.device) in devices else "emulated"
        if offered and problem and problem.code in ARTIFACT_FAILURES:
            fields |= {"failed_version": offered.version, "failed_key": offered.key}
            fields["self_test"] = "failed" if problem.code == "output_mismatch" else "none"
        with contextlib.suppress(Problem):
            report = validated(MachineReport, fields)
            if report != self._sent or time.monotonic() - self._sent_at > REPEAT_SECONDS:
                client.report(report)
                self._sent, self._sent_at = report, time.monotonic()
