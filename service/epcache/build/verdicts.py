"""Remember the trials of single nodes that a vendor has passed, so that a later model pays only for its other ones.

They are a cache on each worker's disk: losing them costs time and nothing else. Each is named by a digest of the node,
its constants and all its inputs, so it stands for nothing but that very trial.
"""

import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path

from ep_context.compile.messages import Recipe, Route
from epcache.config.settings import Settings
from epcache.domain.agents import Crew
from epcache.domain.keys import PIPELINE_VERSION, digest_of

_MAX_BYTES = 4 << 20


class SoundKinds:
    def __init__(self, settings: Settings, namespace: str, recipe: Recipe, route: Route, crew: Crew | None) -> None:
        """Find the compiler's file. Each namespace has its own, or compile times would tell what models others have."""
        target = recipe["target"]
        compiler = [target["name"], target["fingerprint"], recipe["precision"], recipe["options"], route]
        # An agent's verdict holds for its own devices, and is trusted no longer than its token.
        agents = [[each.identity.token, each.equipment.toolchain] for each in crew.agents] if crew else []
        name = digest_of([PIPELINE_VERSION, namespace, compiler, settings.emulator, *agents])
        self.path = settings.data_dir / "verdicts" / name

    def copy_into(self, folder: Path, *, trusted: bool) -> Path:
        """Return where a step that is confined to `folder` finds them. There is no file unless some are `trusted`."""
        copy = folder / self.path.name
        copy.unlink(missing_ok=True)
        if trusted:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self.path, copy)
        return copy

    def add(self, kinds: Collection[str]) -> None:
        """Append in one write, since other jobs do so too. A full file starts afresh."""
        if not kinds:
            return
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            if file.tell() > _MAX_BYTES:
                file.truncate(0)
            file.write("".join(f"{kind}\n" for kind in kinds).encode())
