"""Remember how a vendor does on each kind of node, so that a later model pays only for its new kinds.

They are a cache on each worker's disk: losing them costs time and nothing else.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from ep_context.compile.messages import Recipe, Route, Verdict
from epcache.keys import PIPELINE_VERSION, digest_of
from epcache.settings import Settings

_MAX_BYTES = 4 << 20


class Verdicts:
    def __init__(self, settings: Settings, namespace: str, recipe: Recipe, route: Route) -> None:
        """No namespace sees another's, since the time of a compile would tell what models it has."""
        target = recipe["target"]
        compiler = [target["name"], target["fingerprint"], recipe["precision"], recipe["options"], route]
        name = digest_of([PIPELINE_VERSION, namespace, compiler, settings.emulator])
        self.path: Path = settings.data_dir / "verdicts" / f"{name}.jsonl"

    def add(self, verdicts: Mapping[str, Verdict]) -> None:
        """Append in one write, since other jobs do so too. A full file starts afresh."""
        if not verdicts:
            return
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            if file.tell() > _MAX_BYTES:
                file.truncate(0)
            file.write("".join(json.dumps(pair) + "\n" for pair in verdicts.items()).encode())
