"""What a user does with a deployment."""

import json
import re
import shlex

import httpx

from support import models
from support.servers import AVX2, epcache_json

from .containers import ROOT


def documented(start, after, end=""):
    """The words of the manual's command that begins with `start`, between `after` and `end`."""
    text = (ROOT / "docs/guides/deployment.md").read_text().replace("\\\n", "")
    (line,) = re.findall(rf"^{re.escape(start)}.*{re.escape(after)}(.*){re.escape(end)}$", text, re.M)
    return shlex.split(line, comments=True)


def assert_locked(url):
    assert httpx.get(f"{url}/v1/targets", trust_env=False).status_code == 401


def assert_compiles(url, token, folder):
    source = models.saved(models.dense(), folder / "model.onnx")
    answer = epcache_json("compile", source, "--target", AVX2, "--server", url, "-o", folder, token=token)
    assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", "outputs"), json.dumps(answer)
    assert (folder / answer["model"]).exists()
