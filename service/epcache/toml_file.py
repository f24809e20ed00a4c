"""Read the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from epcache.problems import Problem


def read_toml(path: Path, code: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise Problem(code, f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Problem(code, f"{path} is not valid TOML: {error}.") from None


def beside(file: Path, path: str | Path) -> Path:
    """A path written in `file` means the same from whichever folder the command is run."""
    return file.absolute().parent / Path(path).expanduser()
