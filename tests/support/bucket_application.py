"""An application on QNN's emulator. It runs a text of each length through each way of opening, and prints the facts."""

import json
import re
import sys
from pathlib import Path

import numpy as np

import epcache_client
from epcache_client import Problem


def by_the_manual(folder):
    """Follows only epcache.json, by the code on the manual's page."""
    page = (Path(__file__).parents[2] / "docs/guides/buckets.md").read_text()
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[-1], names)
    described = json.loads(Path(folder, "epcache.json").read_text())["buckets"]["model.onnx"]

    def run_model(path, feed):
        session = epcache_client.open_model(Path(folder, path))
        return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))

    return lambda feed: list(names["run"](described, feed, run_model).values())


def facts_of(way, model, arguments, feeds):
    try:
        if way == "json":
            return {"values": [[each.tolist() for each in by_the_manual(model)(feed)] for feed in feeds[:-1]]}
        session = getattr(epcache_client, way)(model, **arguments)
        facts = {"values": [[each.tolist() for each in session.run(None, feed)] for feed in feeds]}
    except Problem as problem:
        return {"raised": problem.code, "detail": problem.detail}
    if origin := getattr(session, "epcache", None):
        facts["origin"] = [origin.origin, origin.verified, origin.problem and origin.problem.code]
    return facts | {"provider": session.get_providers()[0], "shape": session.get_inputs()[0].shape}


if __name__ == "__main__":
    cases, given = json.load(sys.stdin)
    arrays = [{name: np.array(each) for name, each in feed.items()} for feed in given]
    print(f"\n{json.dumps([facts_of(*case, arrays) for case in cases])}")
