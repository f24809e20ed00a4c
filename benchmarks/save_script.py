"""A program that saves a cached result, and prints the seconds of that alone: `SERVER MODEL OPTIONS FOLDER`."""

import json
import sys
import time

from epcache_client import Client, ResolveRequest

server, model, options, folder = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), sys.argv[4]
with Client(server) as client:
    is_source = model.endswith(".onnx")
    result = client.compile(model, **options) if is_source else client.resolve(ResolveRequest(model=model, **options))
    assert result.cache == "hit"
    started = time.perf_counter()
    client.save(result, folder)
    print(time.perf_counter() - started)
