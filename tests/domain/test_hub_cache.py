"""Links in a cache whose layout the locked huggingface_hub made."""

import pytest
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from epcache_base.paths import file_beside
from epcache_base.problems import Problem
from epcache_client.local.folder import list_folder
from epcache_client.local.model import weight_files
from support import models
from support.servers import sha256

GRAPH, WEIGHTS = models.split(models.dense(), "w.bin")
READERS = {
    "library": lambda model: file_beside(model, "w.bin"),
    "client": lambda model: weight_files(model)["w.bin"],
    "folder": lambda model: list_folder(model.parent).files["w.bin"],
}


def downloaded(cache, path, content, is_large):
    blob = models.saved(content, cache / "models--acme--m" / "blobs" / sha256(content))
    if is_large:
        size = len(content)
        assert publish_blob_to_shared_store(blob_path=blob, xet_hash=blob.name, cache_dir=cache, expected_size=size)
    link = blob.parent.parent / "snapshots" / ("c" * 40) / "onnx" / path
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../../blobs/{blob.name}")
    return link


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("large_model", "large_weights"), [(False, True), (True, False), (True, True)])
def test_links_within_one_cache_are_followed(tmp_path, reader, large_model, large_weights):
    model = downloaded(tmp_path, "m.onnx", GRAPH, large_model)
    downloaded(tmp_path, "w.bin", WEIGHTS, large_weights)
    assert READERS[reader](model).read_bytes() == WEIGHTS


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("target", ["secret", "hub/token", "hub/blobs/notes", f"other/blobs/aa/{'a' * 64}"])
def test_a_link_to_anything_else_is_refused_also_by_way_of_the_store(tmp_path, reader, target):
    model = downloaded(tmp_path / "hub", "m.onnx", GRAPH, True)
    stored = downloaded(tmp_path / "hub", "w.bin", WEIGHTS, True).resolve()
    stored.unlink()
    stored.symlink_to(models.saved(WEIGHTS, tmp_path / target))
    with pytest.raises(Problem, match="link that leaves"):
        READERS[reader](model)


@pytest.mark.parametrize("reader", READERS)
def test_a_model_from_elsewhere_cannot_reach_into_the_cache(tmp_path, reader):
    model = models.saved(GRAPH, tmp_path / "cloned" / "m.onnx")
    model.with_name("w.bin").symlink_to(downloaded(tmp_path, "w.bin", WEIGHTS, True))
    with pytest.raises(Problem, match="link that leaves"):
        READERS[reader](model)
