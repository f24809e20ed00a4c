"""Read the TOML files that users write."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from epcache_client.problems import Code, Problem


def read_toml(path: Path, code: Code) -> dict[str, Any]:
    try:
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise Problem(code, f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # The character is shown escaped, since text from a web page brings invisible ones.
        place = re.search(r"line (\d+), column (\d+)", str(error))
        near = f" at {text.split(chr(10))[int(place[1]) - 1][int(place[2]) - 1 :][:1]!a}" if place else ""
        raise Problem(code, f"{path} is not valid TOML{near}: {error}.") from None


def beside(file: Path, path: str | Path) -> Path:
    """A path written in `file` means the same from whichever folder the command is run."""
    return file.absolute().parent / os.path.expanduser(path)
