"""What the client makes of a machine's devices. They are described here; test_qnn_sessions.py has real ones."""

import sys

import pytest

from epcache_client import Problem, install_providers
from epcache_client.sessions import windows_ml
from epcache_client.sessions.runtime import CPU, PREFERS_RECOMPILATION, UNSUPPORTED, Runtime
from epcache_client.vendors import provider_for, vendor_of
from epcache_client.vendors.interface import ProviderChoice
from epcache_client.vendors.qnn import vendor as qnn
from support import models, stock
from support.stand_in_provider import NAME, device
from support.windows_ml import install

QNN = qnn.Qnn.provider


def with_devices(*devices):
    runtime = Runtime(CPU)
    runtime._devices = list(devices)
    return runtime


@pytest.mark.parametrize(
    ("compatibility", "isa", "soc_model"),
    [
        ("6:2.48.40:5.48.0:0.0.0:68:0", "v68", None),
        ("6:2.43.0:5.43.0:3.3.4:73:1", "v73", None),
        ("v2:6:2.51.0:5.51.0:73:60:8:0", "v73", "60"),
        ("v2:6:2.51.0:5.51.0:73,81:60,88:8,8:1", "v73", "60"),
        ("v2:6:2.51.0:5.51.0:0:0:0:0", None, None),
        ("v3:6:2.51.0:5.51.0:73:60:8:0", None, None),
        ("", None, None),
    ],
)
def test_qnns_strings(compatibility, isa, soc_model):
    assert qnn.Qnn().hardware_in(compatibility, "npu") == {"isa": isa, "soc_model": soc_model}


def test_linux_tells_the_part_number(tmp_path, monkeypatch):
    monkeypatch.setattr(qnn, "_PART_NUMBER", tmp_path / "machine")
    assert qnn.Qnn().system_details(device()) == {}
    (tmp_path / "machine").write_text("QCS6490\n")
    assert qnn.Qnn().system_details(device()) == {"part_number": "QCS6490"}


def test_a_part_number_is_not_given_to_the_provider_as_a_soc():
    assert [provider_for(f"qnn-soc-{each}", None).options for each in (60, 8550, "SM8550")] == [
        {"soc_model": "60"},
        {},
        {},
    ]


def test_qnns_backend_is_this_systems_whatever_the_server_says(tmp_path, monkeypatch):
    class Options:
        def add_provider_for_devices(self, _, options):
            self.given = options

    def given():
        runtime._add_provider(options := Options(), ProviderChoice(QNN, "npu", {"backend_path": "libQnnHtp.so"}))
        return options.given["backend_path"]

    runtime = with_devices(device("npu", QNN, library_path=str(tmp_path / "onnxruntime_providers_qnn.dll")))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        alone = given()
        models.saved(b"", tmp_path / "QnnHtp.dll")
        beside = given()
    assert (alone, beside) == ("QnnHtp.dll", str(tmp_path / "QnnHtp.dll"))


def test_identity_survives_a_boot_but_not_a_new_driver():
    def identity(**metadata):
        return with_devices(device(**{"NPU_DRIVER_VERSION": "1"} | metadata)).identity()

    volatile = ("DEVICE_LUID", "NPU_DEVICE_ALLOC_MEM_SIZE", "GPU_MEMORY_STATISTICS", "DEVICE_THERMAL", "luid")
    assert identity(**dict.fromkeys(volatile, "1")) == identity(**dict.fromkeys(volatile, "2")) == identity()
    assert identity(NPU_DRIVER_VERSION="2") != identity()
    assert identity()[3] == [[NAME, ["npu", 1, 2], {"NPU_DRIVER_VERSION": "1"}, None, None]]  # as it was released


@pytest.mark.parametrize(
    ("sample", "sent"), [("1;a", "1;a"), ("", None), ("a" * 5000, None)], ids=["short", "none", "long"]
)
def test_a_declared_device_sends_a_string_that_a_server_can_take(monkeypatch, sample, sent):
    runtime = with_devices(device(version="3"))
    monkeypatch.setattr(runtime, "_sample_compatibility", lambda _: sample)
    machine = runtime.describe()
    assert (machine["providers"], machine["devices"][0]["details"].get("compatibility")) == ({NAME: "3"}, sent)


def test_a_declared_providers_own_check_decides(monkeypatch):
    runtime = with_devices(device())
    state = runtime._ort.capi._pybind_state
    monkeypatch.setattr(
        state,
        "get_model_compatibility_for_ep_devices",
        lambda _, name: getattr(state.OrtCompiledModelCompatibility, name),
    )
    verdicts = (UNSUPPORTED, PREFERS_RECOMPILATION, "EP_SUPPORTED_OPTIMAL", "raises")
    assert [runtime.rating(NAME, "npu", each) for each in verdicts] == [*verdicts[:3], None]
    assert [bool(runtime.refusal(NAME, "npu", each)) for each in verdicts] == [True, False, False, False]


def test_directml_comes_last_and_is_no_agents_device():
    directml, arc = device("gpu", "DmlExecutionProvider"), device("gpu", stock.OPENVINO)
    for other in (arc, device("cpu", stock.OPENVINO)):
        assert with_devices(directml, other).best(None).provider == stock.OPENVINO
    assert with_devices(directml).best(None).provider == "DmlExecutionProvider"
    assert with_devices(directml, arc).for_agent() == ([arc], [])


def test_openvinos_auto_device_only_stands_for_others():
    auto = device("cpu", f"{stock.OPENVINO}.AUTO", ov_meta_device="AUTO")
    assert vendor_of(auto).is_alias(auto)


def test_a_device_that_cannot_be_identified_is_logged(caplog):
    assert "isa" not in with_devices(device()).describe()["devices"][0]
    assert f"{NAME} cannot compile a sample on its npu" in caplog.text


def test_windows_ml_downloads_a_provider_only_when_asked(tmp_path, monkeypatch, request):
    def forget():
        sys.modules.pop("windowsml", None)
        windows_ml.installed.cache_clear()
        windows_ml._open.cache_clear()

    request.addfinalizer(forget)
    forget()
    with pytest.raises(Problem, match="the package windowsml"):
        install_providers()
    listed = [{"name": "Here", "library": "a.dll"}, {"name": "Absent", "library": "b.dll", "state": "NotPresent"}]
    listed += [{"name": "Doubtful", "library": "c.dll", "certification": "Uncertified"}]
    monkeypatch.syspath_prepend(install(tmp_path / "sound", *listed))
    assert (list(windows_ml.installed().providers), sys.modules["windowsml"].downloaded) == (["Here"], [])
    assert (install_providers(), sys.modules["windowsml"].downloaded) == (["Here", "Absent"], ["Absent"])

    forget()
    monkeypatch.syspath_prepend(install(tmp_path / "broken", {"name": "Denied", "library": ""}, listed[0]))
    assert [each.partition(":")[0].partition(" in ")[0] for each in Runtime(None).plugin_errors] == [
        "a.dll does not load",
        "Windows ML cannot make Denied ready",
    ]
