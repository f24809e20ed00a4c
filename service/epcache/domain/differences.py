"""How two artifacts differ in what they were built from, and which of several is nearest to a new one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from epcache_client.protocol.manifest import Manifest, Origin
from epcache_client.protocol.spec import BuildSpec
from epcache_client.terminal import size

_PARTS = ("graph", "weights", "metadata")
# The manifest itself has what these resolve to, which is what the key is made of.
_RESOLVED = ("target", "toolchain", "precision", "dims", "shapes")
_SHOWN_DIGITS = 12
_MAX_NAMED = 4
_UNSET = "not set"


@dataclass(frozen=True)
class Difference:
    what: str
    """`graph`, `weights`, `metadata`, `shape`, `toolchain`, `pipeline`, `group`, or an option of the build."""
    name: str | None
    """Which dimension, input, package or provider option."""
    first: str
    second: str

    @property
    def label(self) -> str:
        return f"{self.what} {self.name}" if self.name else self.what


@dataclass(frozen=True)
class Explanation:
    first: str
    second: str
    """The two keys."""
    differences: list[Difference]
    unknown: list[str]
    """What cannot be compared, since an earlier release built one of the two and did not record it."""


def explain(first: Manifest, second: Manifest) -> Explanation:
    """Return what made the keys of two artifacts differ, as far as their manifests tell."""
    found = [*_target(first, second), *_shapes(first, second)]
    found += _changed("pipeline", first.pipeline, second.pipeline)
    if {first.key, *first.group} != {second.key, *second.group}:
        found += _changed("group", _describe_group(first), _describe_group(second))
    if first.origin and second.origin:
        found = [*_parts(first.origin, second.origin), *found, *_options(first.origin.spec, second.origin.spec)]
    elif first.key != second.key:
        unknown = [*_PARTS, *(name for name in BuildSpec.model_fields if name not in _RESOLVED)]
        return Explanation(first.key, second.key, found, unknown)
    return Explanation(first.key, second.key, found, [])


def miss_reason(built: Manifest, relatives: Iterable[Manifest]) -> str | None:
    """Return how a new artifact differs from the nearest of `relatives`; None if there is none.

    Of those that are equally near, the first counts.
    """
    explanations = [explain(each, built) for each in relatives if each.key not in (built.key, *built.group)]
    if not explanations:
        return None
    nearest = min(explanations, key=_distance)
    shown = [
        each.label if each.what in _PARTS else f"{each.label} ({each.first} -> {each.second})"
        for each in nearest.differences
    ]
    if len(shown) > _MAX_NAMED:
        shown[_MAX_NAMED:] = [f"and {len(shown) - _MAX_NAMED} more"]
    sentences = [f"The nearest artifact is {nearest.first}."]
    if shown:
        sentences.append(f"What differs: {', '.join(shown)}.")
    return " ".join([*sentences, *filter(None, [caveat(nearest)])])


def caveat(explanation: Explanation) -> str | None:
    """Return what the list of differences leaves unsaid, if anything."""
    if explanation.unknown:
        return f"An earlier release did not record these, so they may differ: {', '.join(explanation.unknown)}."
    if explanation.differences:
        return None
    if explanation.first == explanation.second:
        return "They are the same artifact."
    return "Nothing that is recorded differs. The models may declare other types for their inner values."


def _distance(explanation: Explanation) -> tuple[bool, int, bool]:
    """Order by whether it is the same graph, then by how many kinds of thing differ, then by whether weights do."""
    kinds = {each.what for each in explanation.differences}
    if "target" in kinds:  # these come with a target
        kinds -= {"precision", "toolchain"}
    return "graph" in (*kinds, *explanation.unknown), len(kinds), "weights" in kinds


def _parts(first: Origin, second: Origin) -> Iterator[Difference]:
    for part in (*_PARTS, "calibration"):
        one, other = (getattr(origin, f"{part}_digest") or _UNSET for origin in (first, second))
        if one != other:
            yield Difference(part, None, one[:_SHOWN_DIGITS], other[:_SHOWN_DIGITS])


def _target(first: Manifest, second: Manifest) -> Iterator[Difference]:
    yield from _changed("target", first.target, second.target)
    yield from _changed("precision", first.precision, second.precision)
    names = {*first.fingerprint, *second.fingerprint}
    if first.target != second.target:  # the rest of a fingerprint only describes the target again
        names &= {"onnxruntime", "platform", *(["plugin"] if first.provider == second.provider else [])}
    for name in sorted(names):
        yield from _changed("toolchain", first.fingerprint.get(name), second.fingerprint.get(name), name)


def _shapes(first: Manifest, second: Manifest) -> Iterator[Difference]:
    """Compare the inputs' shapes, since a size may be given by dimension or by input. Name dimensions if both do."""
    one, other = (manifest.report.preparation.get("shapes_fixed", {}) for manifest in (first, second))
    if one == other:
        return
    specs = [each.origin.spec for each in (first, second) if each.origin and "shapes" not in each.origin.spec]
    if len(specs) == 2 and specs[0].get("dims") != specs[1].get("dims"):
        yield from _changed_entries("shape", specs[0].get("dims", {}), specs[1].get("dims", {}))
    else:
        yield from _changed_entries("shape", _as_text(one), _as_text(other))


def _as_text(shapes: Mapping[str, list[int | str | None]]) -> dict[str, str]:
    return {name: f"[{','.join('?' if n is None else str(n) for n in shape)}]" for name, shape in shapes.items()}


def _options(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Difference]:
    """Compare every other option, also those of a later release."""
    for name in sorted({*first, *second}.difference(_RESOLVED)):
        one, other = first.get(name), second.get(name)
        if isinstance(one or other, dict):
            yield from _changed_entries(name, one or {}, other or {})
        elif one != other:
            yield Difference(name, None, _describe_option(name, one), _describe_option(name, other))


def _describe_option(name: str, value: Any) -> str:
    if value is None:
        return _UNSET
    if isinstance(value, list):
        more = f" and {len(value) - _MAX_NAMED} more" if len(value) > _MAX_NAMED else ""
        return " ".join(map(str, value[:_MAX_NAMED])) + more
    return size(value) if name == "memory_budget" else str(value)


def _describe_group(manifest: Manifest) -> str:
    others = _describe_option("group", [key[:_SHOWN_DIGITS] for key in sorted(manifest.group)])
    return f"with {others}" if manifest.group else "alone"


def _changed_entries(what: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Difference]:
    for name in sorted({*first, *second}):
        yield from _changed(what, first.get(name), second.get(name), name)


def _changed(what: str, first: object, second: object, name: str | None = None) -> Iterator[Difference]:
    if first != second:
        yield Difference(what, name, *(_UNSET if value is None else str(value) for value in (first, second)))
