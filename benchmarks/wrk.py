"""Load a route with wrk."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers
from tests.support.infrastructure import free_ports, program

_CONNECTIONS = 16
_SCRIPT = """
local requests, at = {}, 0
init = function()
  for body in io.lines("bodies") do
    if MACHINES then wrk.headers["Epcache-Machine"] = string.format("%032x", #requests) end
    requests[#requests + 1] = wrk.format("POST", nil, nil, body)
  end
end
request = function() at = at % #requests + 1; return requests[at] end
done = function(summary, latency)
  print("RESULT", summary.requests, summary.duration, latency:percentile(99), summary.errors.status)
end
"""


class Load(NamedTuple):
    per_second: float
    p99_ms: float


def post(url: str, token: str, bodies: Sequence[object], seconds: int = 3, *, with_ids: bool = False) -> Load:
    """Send these bodies round and round. `with_ids`, each is from another machine."""
    flags = ["-t1", f"-c{_CONNECTIONS}", f"-d{seconds}", "-H", f"Authorization: Bearer {token}", "-s", "load.lua"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bodies").write_text("\n".join(map(json.dumps, bodies)))
        Path(folder, "load.lua").write_text(f"MACHINES = {str(with_ids).lower()}{_SCRIPT}")
        printed = subprocess.check_output([program("wrk", "the wrk package"), *flags, url], text=True, cwd=folder)
    (found,) = re.findall(r"RESULT(.*)", printed)
    requests, microseconds, p99, refused = map(int, found.split())
    assert not refused
    return Load(requests / microseconds * 1e6, p99 / 1000)


@contextlib.contextmanager
def bare_route() -> Iterator[str]:
    """Yield the address of a FastAPI route that does nothing."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "uvicorn", "benchmarks.bare_app:app", "--no-access-log", "--port", str(port)]
    with peers.serving(command, f"http://127.0.0.1:{port}") as url:
        yield f"{url}/v1/builds"
