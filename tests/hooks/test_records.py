"""What a delivery stores is read by the release before this one, and by this one after a newer one wrote it."""

import pytest

from epcache.hooks.records import DownloadedSource, RegistryEvent, RegistryVersion

DIGEST = "a" * 64
SOURCE = {"model": DIGEST, "files": {"w.bin": DIGEST}, "samples": {"in.npz": DIGEST}}
# As the last release wrote them.
RELEASED = [
    (RegistryEvent, {"id": "1", "model": "m", "tag": "main", "may_recur": True}),
    (RegistryEvent, {"id": "1", "model": "m", "version": "7", "time": 5.0, "folder": "m", "files": {"m.onnx": DIGEST}}),
    (RegistryVersion, {"id": "7", "place": "p"}),
    (DownloadedSource, {"origin": "o", "rule": "r", "files": SOURCE}),
]


@pytest.mark.parametrize(("kind", "column"), RELEASED)
def test_only_a_format_is_added_to_what_the_last_release_wrote(kind, column):
    """That release ignores an unknown field at the top, refuses one in a source's `files`, and fails on a null time."""
    assert kind.model_validate(column).to_column() == column | {"format": 1}


@pytest.mark.parametrize(("kind", "column"), RELEASED)
def test_an_unknown_field_is_ignored(kind, column):
    assert kind.model_validate(column | {"format": 1, "added": [1]}) == kind.model_validate(column)


def test_an_unknown_field_among_a_sources_files_is_ignored():
    stored = DownloadedSource.model_validate({"origin": "o", "rule": "r", "files": SOURCE | {"added": {}}})
    assert dict(stored.files) == SOURCE
