"""A snapshot in OCI's terms: an artifact of named files, or an image that Kubernetes can mount."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from epcache.domain.downloads import Download, bytes_download, tar_of
from epcache.domain.snapshots import Snapshot
from epcache_client.protocol.builds import Result

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
COMPILED = "application/vnd.epcache.context.v1+json"
"""The type of an artifact's configuration."""
TITLE = "org.opencontainers.image.title"
FILE = "application/octet-stream"

_IMAGE_CONFIG, _LAYER = "application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar"
# A node takes only an image of its own architecture, though this one holds no program.
_PLATFORMS = [{"os": "linux", "architecture": each} for each in ("amd64", "arm64")]
_OWN_LAYER_BYTES, _MAX_OWN_LAYERS = 1 << 20, 63  # an overlay mount takes about 125


class Content(NamedTuple):
    """A manifest or a blob. Its download's ETag is its SHA-256."""

    download: Download
    media_type: str
    has_first_model: bool = False

    def descriptor(self, **more: Any) -> dict[str, Any]:
        """Return what a manifest says of it."""
        digest = f"sha256:{self.download.etag}"
        return {"mediaType": self.media_type, "digest": digest, "size": self.download.size, **more}


class Layout(NamedTuple):
    top: Content
    """What a tag stands for."""
    by_digest: Mapping[str, Content]


def facts_of(result: Result) -> dict[str, Any]:
    """Return what an artifact's configuration says of its result."""
    facts = {"key", "model", "target", "platform", "provider", "device", "provider_options", "compatibility"}
    return result.model_dump(include=facts)


def files_layout(snapshot: Snapshot) -> Layout:
    """Return the form that `oras pull` saves. Each layer is a file as it is stored."""
    config = _document(facts_of(snapshot.result) | {"version": snapshot.result.version}, COMPILED)
    files = {path: Content(file, FILE, path == snapshot.first_model) for path, file in snapshot.files.items()}
    manifest = _manifest(config, [file.descriptor(annotations={TITLE: path}) for path, file in files.items()])
    return _layout(manifest, [config, *files.values()])


def layers_of(snapshot: Snapshot) -> list[Content]:
    """Return an image's tars, whose ETags are not yet their digests.

    Each large file has its own, so that a node keeps the ones that a new version has not changed.
    """
    files = snapshot.files
    by_size = sorted(files, key=lambda path: (-files[path].size, path))
    large = [path for path in by_size[:_MAX_OWN_LAYERS] if files[path].size >= _OWN_LAYER_BYTES]
    groups = [*([path] for path in large), sorted(files.keys() - set(large))]
    return [
        Content(tar_of({path: files[path] for path in group}, modified=0), _LAYER, snapshot.first_model in group)
        for group in groups
        if group
    ]


def image_layout(layers: Sequence[Content], digests: Mapping[str, str]) -> Layout:
    """Return the form that a container runtime mounts. `digests` has the SHA-256 of each layer, by its ETag."""
    layers = [each._replace(download=replace(each.download, etag=digests[each.download.etag])) for each in layers]
    root = {"type": "layers", "diff_ids": [each.descriptor()["digest"] for each in layers]}
    configs = [_document({**platform, "config": {}, "rootfs": root}, _IMAGE_CONFIG) for platform in _PLATFORMS]
    manifests = [_manifest(config, [each.descriptor() for each in layers]) for config in configs]
    listed = [each.descriptor(platform=platform) for each, platform in zip(manifests, _PLATFORMS, strict=True)]
    index = _document({"schemaVersion": 2, "mediaType": INDEX, "manifests": listed}, INDEX)
    return _layout(index, [*manifests, *configs, *layers])


def _manifest(config: Content, layers: list[dict[str, Any]]) -> Content:
    fields = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config.descriptor(), "layers": layers}
    return _document(fields, MANIFEST)


def _document(fields: Mapping[str, Any], media_type: str) -> Content:
    return Content(bytes_download(json.dumps(fields, sort_keys=True).encode()), media_type)


def _layout(top: Content, others: Sequence[Content]) -> Layout:
    # Two copies of a model are one blob, which must still count.
    in_order = sorted([top, *others], key=lambda each: each.has_first_model)
    return Layout(top, {each.download.etag: each for each in in_order})
