"""An application's start, which prints its seconds: `WAY MODEL OPTIONS`."""

import json
import os
import sys
import time

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
way, model, asked = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
started = time.perf_counter()
if way == "client":
    import epcache_client

    session = epcache_client.session(model, **asked["session"])
    assert session.epcache.problem is None, session.epcache.problem
else:
    import onnxruntime as ort

    plugin = __import__(asked["package"])
    ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    chosen = asked["options"] | ({"backend_path": plugin.get_qnn_htp_path()} if "qnn" in asked["package"] else {})
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()][:1], chosen)
    for name, size in asked["session"]["dims"].items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(model, options, enable_fallback=False)
print("\n", time.perf_counter() - started, flush=True)
os._exit(0)
