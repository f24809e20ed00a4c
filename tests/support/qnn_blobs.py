"""Read back what a QNN blob asks of a device, with Qualcomm's own libQnnSystem.

As a program, it compiles for every SoC of the table, and prints what each blob asks and whether floats compile.
"""

import ctypes
import functools
import json
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple


class Demands(NamedTuple):
    soc_model: int
    arch: int
    vtcm_mb: float


def _structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _versioned(body):
    return POINTER(_structure(version=c_uint32, body=body))


# The layouts are those of QnnSystemInterface.h, QnnSystemContext.h and QnnHtpSystemContext.h, as far as they are read.
_VERSION, _ARRAY = c_uint32 * 3, _structure(count=c_uint32, items=c_void_p)
_GRAPH = _structure(
    name=c_char_p,
    tensors=_ARRAY * 3,
    settings_size=c_uint32,
    settings=_versioned(_structure(spill_fill_bytes=c_uint64, vtcm_bytes=c_uint32)),
)
_BINARY = _structure(
    backend=c_uint32,
    build=c_char_p,
    api_versions=_VERSION * 2,
    soc_version=c_char_p,
    blob_version=_VERSION,
    blob_size=c_uint64,
    tensors=_ARRAY,
    graph_count=c_uint32,
    graphs=_versioned(_GRAPH),
    platform=c_void_p,
    metadata_size=c_uint32,
    metadata=_versioned(_structure(arch=c_uint32)),
    soc_model=c_uint32,
)
_INTERFACE = _structure(
    backend=c_uint32,
    name=c_char_p,
    version=_VERSION,
    create=ctypes.CFUNCTYPE(c_uint64, c_void_p),
    get_binary_info=ctypes.CFUNCTYPE(c_uint64, c_void_p, c_char_p, c_uint64, c_void_p, c_void_p),
)


@functools.cache
def _interface():
    import onnxruntime_qnn

    library = ctypes.CDLL(str(Path(onnxruntime_qnn.get_qnn_htp_path()).with_name("libQnnSystem.so")))
    providers = POINTER(POINTER(_INTERFACE))()
    assert library.QnnSystemInterface_getProviders(byref(providers), byref(c_uint32())) == 0
    return providers[0][0]


def demands_of(blob):
    handle, info = c_void_p(), _versioned(_BINARY)()
    assert _interface().create(byref(handle)) == 0
    assert _interface().get_binary_info(handle, blob, len(blob), byref(info), byref(c_uint64())) == 0
    binary = info[0].body
    assert (info[0].version, binary.graphs[0].version) == (3, 3)
    vtcm_mb = binary.graphs[0].body.settings[0].body.vtcm_bytes / 2**20
    return Demands(binary.soc_model, binary.metadata[0].body.arch, vtcm_mb)


def _survey():
    import onnx
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    from ep_context.compile.backends.qnn.socs import SOCS, hardware_options
    from ep_context.compile.graph.tiny_model import tiny_model

    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    device = next(each for each in ort.get_ep_devices() if each.ep_name == qnn.EP_NAME)

    def blob_for(number, quantised):
        options = ort.SessionOptions()
        options.add_provider_for_devices([device], {"backend_path": qnn.get_qnn_htp_path(), **hardware_options(number)})
        compiler = ort.ModelCompiler(options, tiny_model(quantised=quantised), embed_compiled_data_into_model=True)
        nodes = onnx.load_from_string(compiler.compile_to_bytes()).graph.node
        return next((each.s for node in nodes for each in node.attribute if each.name == "ep_cache_context"), None)

    for number in SOCS:
        of_floats = blob_for(number, quantised=False)
        yield [*demands_of(of_floats or blob_for(number, quantised=True)), bool(of_floats)]


if __name__ == "__main__":
    print(f"\n{json.dumps(list(_survey()))}")
