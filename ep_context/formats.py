"""Name the files that people mistake for an ONNX model."""

HEAD_BYTES = 512

PYTORCH = "a PyTorch file. Export it with torch.onnx.export"

_BY_PREFIX = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the model itself",
    b"\x80\x02": PYTORCH,
    b"\x80\x04\x95": "a Python pickle. Export the model to ONNX",
    b"PK\x03\x04": "a zip archive or a PyTorch file. Unpack it, or export the model to ONNX",
    b"GGUF": "a GGUF file. Export the model to ONNX",
    b"\x89HDF": "a Keras HDF5 file. Convert it with tf2onnx",
    b"\x1f\x8b": "compressed with gzip. Decompress it",
    b"\xfd7zXZ\0": "compressed with xz. Decompress it, or send a tar, tar.gz or zip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it, or send a tar, tar.gz or zip",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it, or send a tar, tar.gz or zip",
    b"<!doctype html": "a web page. Download the model file itself, not the page that shows it",
    b"<html": "a web page. Download the model file itself, not the page that shows it",
    b"<?xml": "XML, perhaps OpenVINO IR. Use the ONNX model that it was made from",
}
_BY_FLATBUFFER_ID = {
    b"ORTM": "in ONNX Runtime's .ort format. Use the .onnx model that it was converted from",
    b"TFL3": "a TensorFlow Lite file. Convert it with tf2onnx",
}


def other_format(head: bytes) -> str | None:
    """Return what a file that starts with `head` is and what to do about it, if it is a known other format."""
    if head[4:8] in _BY_FLATBUFFER_ID:
        return _BY_FLATBUFFER_ID[head[4:8]]
    if head[4:10] == b'\0\0\0\0{"':
        return "a safetensors file, which holds weights but no graph. Export the model to ONNX"
    for prefix, description in _BY_PREFIX.items():
        if head.lower().startswith(prefix.lower()):
            return description
    return None
