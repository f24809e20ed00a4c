import tomllib

import pytest

from support.runtimes import ROOT


@pytest.mark.parametrize("tool", ["genai", "optimum"])
def test_a_tool_has_the_runtime_and_the_plugins_that_compile(tool):
    locked = {each["name"]: each["version"] for each in tomllib.loads((ROOT / "uv.lock").read_text())["package"]}
    lines = (ROOT / "tests" / "runtimes" / f"{tool}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line.startswith("onnxruntime") and "genai" not in line)
    assert len(pins) > 1
    assert pins.items() <= locked.items()
