"""Read the TOML files that users write."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from epcache_base.problems import Code, Problem

Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
"""A list, of which one entry may be written alone."""


def read_toml(path: Path, code: Code) -> dict[str, Any]:
    """Return the file's table. Raises a problem with `code` if it is not UTF-8 or not TOML."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise Problem(code, f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # The character is shown escaped, since text from a web page brings invisible ones.
        near = ""
        if position := re.search(r"line (\d+), column (\d+)", str(error)):
            line, column = text.split("\n")[int(position[1]) - 1], int(position[2])
            near = f" at {line[column - 1 : column]!a}"
        raise Problem(code, f"{path} is not valid TOML{near}: {error}.") from None


def beside(file: Path, path: str | Path) -> Path:
    """Return a path that was written in `file` as an absolute one, taken from that file's folder."""
    return file.absolute().parent / os.path.expanduser(path)
