"""Ship the shared base with the client. It lies beside this folder in a checkout, and inside it in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_BASE = "epcache_base"


class BaseHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add the base's sources. An editable install reads them where they are."""
        root = Path(self.root)
        if version == "editable" or (root / _BASE).is_dir():
            return
        for file in (*root.parent.glob(f"{_BASE}/**/*.py"), root.parent / _BASE / "py.typed"):
            build_data["force_include"][str(file)] = file.relative_to(root.parent).as_posix()
