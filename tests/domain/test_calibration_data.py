"""Which files are calibration data, by every way in, and which requests may have it. Nothing is compiled."""

import contextlib
import functools
import json
import stat
import zipfile
from datetime import datetime

import pytest
from pydantic import ValidationError

from epcache.cli.local_files import InputPaths, LocalFiles
from epcache.cli.matrix_file import read_matrix
from epcache.config.hooks import Rule
from epcache.config.settings import Settings
from epcache.domain.bundle_layout import Outline, plan_bundle
from epcache.domain.candidates import candidates_for
from epcache.hooks.downloads import download_folder, download_source
from epcache.hooks.registry import RemoteFile
from epcache.store.index.records import StoredBuild
from epcache.uploads.bodies import Part
from epcache.uploads.selection import select_source, unpack_folder
from epcache.uploads.spool import Spools
from epcache_base.problems import Problem
from epcache_client import Build, BundleRequest, ModelVersion, ResolveRequest
from epcache_client.local.cache import LocalCache
from epcache_client.local.input_files import LocalInputs, input_places
from epcache_client.local.model import read_local
from epcache_client.protocol import input_data
from epcache_client.sessions.request import ModelRequest
from epcache_client.sidecar.model_list import read_model_list
from epcache_client.terminal import silent
from support import models
from support.calibration import inputs, written
from support.catalogs import MODEL, TARGETS
from support.servers import AVX2, sha256

DATA = inputs(2, "deep/er/", seed=0) | {"set_0/input_0.pb": b"first", "set_0/input_1.pb": b"second"}
NOISE = {"set_0/output_0.pb": b"out", "labels.csv": b"ill", "._a.npz": b"fork", "__MACOSX/b.npz": b"junk"}
DIGESTS = {name: sha256(content) for name, content in DATA.items()}
ONE, OTHER = {"a.npz": "b" * 64}, {"a.npz": "c" * 64}
PACKERS = {"tar": models.tar, "tgz": functools.partial(models.tar, mode="w:gz"), "zip": models.zipped}
PACKERS["txz"] = functools.partial(models.tar, mode="w:xz")


@pytest.fixture
def spools(tmp_path_factory):
    with Spools.within(tmp_path_factory.mktemp("spools")) as opened:
        yield opened


def by_the_client(place):
    return LocalInputs.read("calibration", input_places(place, of_folder=False)).files


def by_the_command(place):
    model = models.saved(models.dense(), place.parent / "m.onnx")
    with contextlib.closing(LocalFiles(Settings(), silent)) as files:
        found = files.source(model, None, InputPaths.of(None, place))
    return {name: file.digest for name, file in found.calibration.items()}


def placed(files, form, folder):
    return written(files, folder / "data") if form == "folder" else models.saved(PACKERS[form](files), folder / "data")


def raises(code, match):
    return pytest.raises(Problem, match=match, check=lambda problem: problem.code == code)


@pytest.mark.parametrize("read", [by_the_client, by_the_command])
class TestOnThisMachine:
    @pytest.mark.parametrize("form", ["folder", *PACKERS])
    def test_an_archive_is_its_folder(self, read, form, tmp_path):
        assert read(placed(DATA | NOISE, form, tmp_path)) == DIGESTS

    def test_one_file(self, read, tmp_path):
        assert read(models.saved(data := models.npz(x=[1]), tmp_path / "a.NPZ")) == {"a.NPZ": sha256(data)}

    @pytest.mark.parametrize("form", ["folder", "zip"])
    def test_a_place_with_none(self, read, form, tmp_path):
        with raises("invalid_calibration", r"no \.npz file and no input_N\.pb file at .*data"):
            read(placed(NOISE, form, tmp_path))

    @pytest.mark.parametrize("form", ["folder", "tar"])
    def test_too_many(self, read, form, tmp_path, monkeypatch):
        monkeypatch.setattr(input_data, "MAX_CALIBRATION_FILES", len(DATA) - 1)
        with raises("too_large", "at most 3 files"):
            read(placed(DATA, form, tmp_path))

    def test_a_link_or_a_repeated_name_is_refused(self, read, tmp_path):
        link = zipfile.ZipInfo("a.npz")
        link.external_attr = stat.S_IFLNK << 16
        with raises("unsafe_path", "is a link"):
            read(models.saved(models.zipped({link: b"b.npz"}), tmp_path / "link.zip"))
        with raises("invalid_archive", "two files named 'a.npz'"):
            read(models.saved(models.tar({"a.npz": b"one", "./a.npz": b"other"}), tmp_path / "twice.tar"))

    def test_what_is_missing_cut_short_or_of_another_format(self, read, tmp_path):
        with raises("not_found", "gone does not exist"):
            read(tmp_path / "gone")
        with raises("invalid_archive", "tar or zip"):
            read(models.saved(models.tar(DATA)[:600], tmp_path / "cut.tar"))
        with pytest.raises(Problem, match=r"(?=.*inputs\.npy)(?=.*\.npz)"):
            read(models.saved(b"\x93NUMPY", tmp_path / "inputs.npy"))


def test_the_command_unpacks_no_more_than_an_upload_may_have(tmp_path):
    archive = models.saved(models.tar({"a.npz": bytes(2 << 20)}, mode="w:gz"), tmp_path / "data.tgz")
    model = models.saved(models.dense(), tmp_path / "m.onnx")
    with (
        contextlib.closing(LocalFiles(Settings(max_upload_size=1 << 20), silent)) as files,
        raises("too_large", "Unpacked"),
    ):
        files.source(model, None, InputPaths.of(None, archive))


def test_an_archive_is_unpacked_only_while_the_server_lacks_its_files(tmp_path):
    model, archive = models.saved(models.dense(), tmp_path / "m.onnx"), placed(DATA, "zip", tmp_path)
    uploads, seen = read_local(model, None, {"calibration": archive}).uploads(), []

    def upload(files):
        if not files.keys() >= set(DIGESTS.values()):
            raise Problem("missing_uploads", "")
        seen.extend(path for digest, path in files.items() if sha256(path.read_bytes()) == digest)

    assert uploads.send(lambda files: list(files.values())) == [model]
    uploads.send(upload)
    assert (len(seen), [path for path in seen if path.exists()]) == (1 + len(DATA), [model])


def test_a_form_takes_files_and_archives_and_makes_no_samples_of_them(spools):
    loose = {"more.npz": models.npz(x=[1]), "all.tar": models.tar(DATA | NOISE)} | NOISE
    parts = [Part("calibration", name, spools.copy([content])) for name, content in loose.items()]
    parts.append(Part("model", "m.onnx", spools.copy([models.dense().SerializeToString()])))
    found = select_source(parts, spools, Settings(), None, None)
    assert (set(found.calibration), found.samples, found.files) == ({"more.npz", *DATA}, {}, {})
    with raises("invalid_request", "form field"):
        select_source(parts, spools, Settings(), None, None, ["data"])


def folder_here(files, place, tmp_path, _):
    root = written(files, tmp_path / "model")
    local = read_local(root, [], {"calibration": f"m.onnx:{root / place}"})
    return local.files, local.inputs["calibration"]


def folder_by_the_command(files, place, tmp_path, _):
    root = written(files, tmp_path / "model")
    with contextlib.closing(LocalFiles(Settings(), silent)) as local:
        fields = local.folder(root, InputPaths.of(None, f"m.onnx:{root / place}"), []).fields()
    return fields["folder"], fields["calibration"]


def folder_uploaded(files, place, _, spools):
    places = {"calibration": [f"m.onnx:{place}"]}
    fields = unpack_folder(spools.copy([models.tar(files)]), spools, Settings(), places, []).fields()
    return fields["folder"], fields["calibration"]


def remote(files):
    return {path: RemoteFile(functools.partial(iter, [content])) for path, content in files.items()}


def folder_of_a_hook(files, place, _, spools):
    rule = Rule(match="*", bundle=True, calibration=f"m.onnx:{place}")
    fields = download_folder(remote(files), rule, spools, Settings()).fields()
    return fields["folder"], fields["calibration"]


@pytest.mark.parametrize("read", [folder_here, folder_by_the_command, folder_uploaded, folder_of_a_hook])
@pytest.mark.parametrize(
    ("place", "private", "also_carried"),
    [
        ("data", {f"data/{name}": content for name, content in (DATA | NOISE).items()}, set()),
        ("data.tar", {"data.tar": models.tar(DATA)}, set()),
        (".", DATA | NOISE, {"labels.csv"}),
    ],
    ids=["folder", "archive", "beside the model"],
)
def test_data_inside_a_folder_is_not_carried(read, place, private, also_carried, tmp_path, spools):
    public = {"m.onnx": b"model", "data.txt": b"vocabulary"}
    carried, calibration = read(public | private, place, tmp_path, spools)
    assert set(carried) == {*public, *also_carried}
    assert sorted(calibration.values()) == sorted(DIGESTS.values())
    assert all(name.startswith("m.onnx:") for name in calibration)


def test_a_hook_finds_the_data_of_one_model(spools):
    files = {"m.onnx": models.dense().SerializeToString(), "data.zip": models.zipped(DATA)}
    found = download_source(remote(files), Rule(match="*", calibration="data.zip"), spools, Settings())
    assert ({file.digest for file in found.calibration.values()}, found.samples) == (set(DIGESTS.values()), {})
    with raises("invalid_calibration", "'elsewhere'"):
        download_source(remote(files), Rule(match="*", calibration="elsewhere"), spools, Settings())


@pytest.mark.parametrize(
    ("fields", "message", "suits_a_version"),
    [
        ({"quantize": "w8a8"}, "`quantize` needs real inputs", False),
        ({"calibration": ONE}, "`calibration` is of no use", True),
        ({"max_error": 0.1}, "`max_error` is of no use", False),
        ({"quantize": "w8a8", "calibration": ONE, "reference": {"model": MODEL}}, "quantised elsewhere", False),
        ({"quantize": "w8a8", "calibration": ONE, "samples": ONE, "self_test_samples": True}, "would publish", False),
    ],
)
def test_options_that_do_not_go_together(fields, message, suits_a_version):
    build = Build(model=MODEL, **fields)  # as a stored one is read
    with raises("invalid_request", message):
        input_data.check_source(dict(build))
    with contextlib.nullcontext() if suits_a_version else raises("invalid_request", message):
        input_data.check_source(dict(build), is_version=True)


def test_files_that_users_write(tmp_path):
    file = tmp_path / "list.toml"
    file.write_text('model = "m.onnx"\nquantize = "w8a8"\ncalibration = ["data", "a.onnx:more"]')
    assert read_matrix(file)[0][0].inputs.calibration == (f"{tmp_path}/data", f"a.onnx:{tmp_path}/more")
    file.write_text('model = "m.onnx"\nquantize = "w8a8"')
    with raises("invalid_matrix", "'m_ctx': `quantize` needs"):
        read_matrix(file)
    file.write_text('[models.own]\nmodel = "m.onnx"\nquantize = "w8a8"\ncalibration = "data"')
    assert read_model_list(file, [], {}).models["own"].calibration == [f"{tmp_path}/data"]
    with raises("invalid_settings", "m:1 is a name"):
        read_model_list(None, ["m:1"], {"calibration": ["data"]})
    with pytest.raises(ValidationError, match="`quantize` needs"):
        Rule(match="*", quantize="w8a8")


def bundle_plan(**fields):
    folder = {"encoder.onnx": MODEL, "decoder.onnx": "d" * 64, "copy.bin": ONE["a.npz"]}
    request = BundleRequest(folder=folder, quantize="w8a16", **fields)
    return plan_bundle(request, dict.fromkeys(folder.values(), Outline()), TARGETS)


def test_each_model_of_a_folder_gets_its_own_data_and_no_copy_is_carried():
    found = bundle_plan(calibration=ONE | {"dec*:b.npz": "c" * 64})
    assert [build.calibration for build in found.batch.builds] == [{"b.npz": "c" * 64}, ONE]
    assert set(found.layout.folder) == {"encoder.onnx", "decoder.onnx"}
    assert found.key != bundle_plan(calibration=ONE | {"dec*:b.npz": "e" * 64}).key


def test_a_model_of_a_folder_that_has_no_data():
    scoped = {"encoder.onnx:a.npz": "c" * 64}
    with raises("invalid_request", "'decoder.onnx' has no calibration data.*decoder.onnx:PATH.*exclude"):
        bundle_plan(calibration=scoped)
    assert [build.calibration for build in bundle_plan(calibration=scoped, exclude="dec*").batch.builds] == [OTHER]
    with raises("no_model", "'vocoder.onnx' fits none"):
        bundle_plan(calibration=ONE | {"vocoder.onnx:a.npz": MODEL})


def version(**fields):
    source = {"model": MODEL, "files": {"m.onnx": MODEL}, "calibration": ONE}
    return ModelVersion(name="m", version="1", aliases=[], source=source, files=[], created_at=datetime.min, **fields)


@pytest.mark.parametrize("bundle", [None, {}])
@pytest.mark.parametrize(
    ("defaults", "asked", "expected"),
    [
        ({}, {}, {}),
        ({}, {"quantize": "w8a8"}, ONE),
        ({"quantize": "w8a16", "dims": {"n": 1}}, {"dims": {"n": 2}, "ranges": {"x": [0, 1]}}, ONE),
    ],
)
def test_a_versions_data_is_for_any_build_that_quantises(defaults, asked, expected, bundle):
    request = ResolveRequest(model="m", target=AVX2, **asked)
    (build,) = candidates_for(request, version(defaults=defaults, bundle=bundle), TARGETS).builds
    assert build.calibration == expected


def test_a_machine_brings_data_only_with_its_own_files():
    asked = {"target": AVX2, "quantize": "w8a8", "calibration": OTHER}
    assert candidates_for(ResolveRequest(model=MODEL, **asked), None, TARGETS).builds[0].calibration == OTHER
    with raises("invalid_request", "Push the version"):
        candidates_for(ResolveRequest(model="m", **asked), version(defaults={}), TARGETS)


def test_a_record_keeps_the_data_that_a_reply_hides():
    assert StoredBuild(model=MODEL, calibration=ONE).read()[0].calibration == ONE
    assert "calibration" not in StoredBuild(model=MODEL).model_dump()
    assert json.loads(version(defaults={}).model_dump_json())["source"]["calibration"] == {}


@pytest.mark.parametrize("change", ["deep/new.npz", "set_0/input_0.pb"])
def test_changed_data_is_a_miss_of_the_local_cache(change, tmp_path, monkeypatch):
    model, data = models.saved(models.dense(), tmp_path / "m.onnx"), written(DATA, tmp_path / "data")
    request = ModelRequest(str(model), True, "", "", None, {"quantize": "w8a8"}, calibration=[str(data)])
    cache = LocalCache(tmp_path / "cache", 1 << 20)

    def key():
        return request.artifact_key(request.digests(cache), [])

    first = key()
    monkeypatch.delattr("epcache_client.local.model.sha256_of")  # the model is never hashed again
    with monkeypatch.context() as unchanged:
        unchanged.delattr("epcache_client.local.input_files.sha256_of")
        assert key() == first
    (data / change).write_bytes(b"changed")
    assert key() != first
