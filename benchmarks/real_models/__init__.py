"""Compile real models through epcache, and judge the results on realistic inputs that it never sees."""

import os
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("BENCHMARK_EXPORTS") or Path.home() / ".cache" / "epcache-benchmarks")
REPOSITORY = Path(__file__).parents[2]

Feed = dict[str, Any]
