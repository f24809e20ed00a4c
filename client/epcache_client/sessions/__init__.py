"""Start an application's model from the cache, the server or the source. Only this loads ONNX Runtime."""
