"""Tell pip where the client is, since no package index has it. uv learns that from `tool.uv.sources`."""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_CLIENT = "epcache-client"


class ClientLocationHook(BuildHookInterface):
    """A wheel that pip builds from a checkout names the client by its place. Every other names it by its version."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Change the wheel's requirement."""
        root = Path(self.root)
        if "PIP_BUILD_TRACKER" in os.environ and (root / "client").is_dir():
            requirements = self.metadata.core.dependencies
            located = f"{_CLIENT} @ {_client_url(root)}"
            requirements[:] = [located if each.startswith(_CLIENT) else each for each in requirements]


def _client_url(root: Path) -> str:
    is_pips_clone = root.name.startswith("pip-req-build-") or root.parent.name.startswith("pip-")
    if not (is_pips_clone and (root / ".git").exists()):
        return (root / "client").as_uri()

    # pip deletes its clone but caches this wheel, so the wheel must name the repository.
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()

    # Older releases of pip refuse a requirement whose URL has no host.
    origin = git("config", "remote.origin.url").replace("file:///", "file://localhost/")
    return f"git+{origin}@{git('rev-parse', 'HEAD')}#subdirectory=client"
