"""What a delivery stores keeps its meaning from one release to the next."""

import pytest

from epcache.config.hooks import Rule
from epcache.hooks.records import DownloadedSource, RegistryEvent, RegistryVersion
from epcache.hooks.version_import import rule_digest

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
    assert kind.model_validate(column).to_column() == column | {"format": 1}


@pytest.mark.parametrize(("kind", "column"), RELEASED)
def test_an_unknown_field_is_ignored(kind, column):
    assert kind.model_validate(column | {"format": 1, "added": [1]}) == kind.model_validate(column)


def test_an_unknown_field_among_a_sources_files_is_ignored():
    stored = DownloadedSource.model_validate({"origin": "o", "rule": "r", "files": SOURCE | {"added": {}}})
    assert stored.files.model_dump(exclude_defaults=True) == SOURCE


@pytest.mark.parametrize(
    ("fields", "stored"),
    [
        ({}, "878f5b7816a024d8eaa1512893c0c7d81a9b392f2d8ded17640c9f829a7b3518"),
        (
            {"name": "a/{name}", "dims": {"n": 1}, "verify": "load", "cpu": "Tanh"},
            "18f92c9a2235cd2111b7eab9d235032fa11378b97b1e62ab9b4a4e87ca471e14",
        ),
        ({"bundle": True, "omit": "*.bin"}, "9b874c8dc9ad2290af4e261a9e80f1869ef7087b07d986df7486c3f4a379bd3e"),
    ],
)
def test_a_rule_has_the_digest_that_a_release_stored_for_it(fields, stored):
    assert rule_digest(Rule(match="*", **fields)) == stored
