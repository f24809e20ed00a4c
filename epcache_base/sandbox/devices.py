"""What the drivers of GPUs and NPUs need on Linux, by the vendors' sources and documentation."""

from collections.abc import Iterable
from pathlib import Path

# Patterns below /dev, by the kind of device.
_FILES = {
    "gpu": ("dri", "dxg", "kfd", "nvidia*", "nvgpu", "nvhost*", "nvmap", "kgsl*", "dma_heap"),
    "npu": ("accel", "fastrpc*", "adsprpc*", "dma_heap", "ion"),
}
KINDS = tuple(_FILES)

SOFTWARE = (
    *("/etc/OpenCL", "/etc/vulkan", "/opt/amdgpu", "/opt/rocm", "/opt/xilinx", "/opt/intel", "/opt/nvidia"),
    *("/opt/qcom", "/dsp", "/vendor/dsp", "/vendor/lib/rfsa"),
)
"""Where drivers lie outside /usr. Qualcomm's NPU has the process that uses it read the NPU's own libraries."""

VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    *("ADSP_LIBRARY_PATH", "DSP_LIBRARY_PATH", "OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "ZE_ENABLE_ALT_DRIVERS"),
)
"""These choose among a machine's devices, or say where their drivers are."""


def files_of(kinds: Iterable[str]) -> list[Path]:
    """Return this machine's device files of these kinds."""
    return sorted({path for kind in kinds for pattern in _FILES.get(kind, ()) for path in Path("/dev").glob(pattern)})
