"""Rewrite onnxruntime-genai's configuration for a folder whose models were compiled."""

import copy
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ep_context.compile.backends import vendor_for
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.layout import GENAI_CONFIG
from epcache_client.vendors import run_time_part, vendor_named

_Object = dict[str, Any]
_DECODERS = ("decoder", "draft")  # the sections that never take their session options from another
_ON_DECODERS_DEVICE = ("embedding", "encoder", "joiner", "speech", "vision")
_VISION_STAGE_WITH_PROVIDER = "vision_attn"
# These ask a session to compile its model, or say where the source's weights are.
_SOURCE_OPTIONS = ("ep.context_", "session.model_external_initializers_file_folder_path")


class _Session(NamedTuple):
    """A section of the configuration, or a stage of its pipeline, for which onnxruntime-genai opens a session."""

    where: str
    entry: _Object
    options: _Object
    """The session options that it has in the source, whether they are its own or inherited."""
    parent: _Object | None
    """The decoder from which it inherits session options, if it does."""
    result: CompileResult | None


def rewrite_genai_config(config: bytes, compiled: Mapping[str, CompileResult]) -> bytes:
    """Return `config` as it must be for the stock onnxruntime-genai to open the models in `compiled`.

    `compiled` has the results by their paths from the configuration's folder. Any other model stays on the provider
    that it had. Raises `invalid_bundle` if the configuration cannot be read, or cannot work with these models compiled.
    """
    document = parse_config(config)
    model = document["model"]
    sessions = list(_sessions(model, compiled))
    changed = [(session, session.result) for session in sessions if session.result]
    if not changed:
        return config
    for session, result in changed:
        _check_adapters(model, session, result)
        _open_on_target(session, result)
    pipelines = [each for each in sessions if _has_compiled_stage(each, sessions)]
    for pipeline in pipelines:
        # Its own provider would say where the stages' inputs live, and compiled stages take them from the CPU.
        _set_options(pipeline, pipeline.options | {"provider_options": []})
    parents = [each.entry for each in sessions if each.result] + [each.entry for each in pipelines]
    for session in sessions:
        if not session.result and any(session.parent is parent for parent in parents):
            _set_options(session, session.options)
    for session, result in changed:
        _check_device(model, session, result)
    if any(_loses_shared_buffer(model, session, result) for session, result in changed):
        search = _object(document, "search", "")
        if search.get("past_present_share_buffer"):
            search["past_present_share_buffer"] = False
    # onnxruntime-genai's parser takes neither a byte order mark nor a \u escape.
    return (json.dumps(document, indent=4, ensure_ascii=False) + "\n").encode()


def parse_config(config: bytes) -> _Object:
    """Return the document, which has an object `model`. Raises `invalid_bundle`."""
    try:
        document = json.loads(config)  # which detects UTF-16 and a byte order mark
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise _invalid(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or not isinstance(document.get("model"), dict):
        raise _invalid("it has no object `model`")
    return document


def _sessions(model: _Object, compiled: Mapping[str, CompileResult]) -> Iterator[_Session]:
    """Yield every section and stage. Sections are found by their form, since each release adds some."""
    decoder = _object(model, "decoder", "model.")
    for name, section in model.items():
        if not isinstance(section, dict) or not {"filename", "pipeline"} & section.keys():
            continue
        where = f"model.{name}"
        stages = [
            _session(f"{where}.pipeline.{stage}", entry, section if name in _DECODERS else decoder, compiled)
            for stage, entry in stages_of(section, where)
        ]
        yield _session(where, section, None if name in _DECODERS else decoder, compiled)
        yield from stages


def stages_of(section: _Object, where: str) -> Iterator[tuple[str, _Object]]:
    """Yield the name and the entry of each stage of a section's pipeline. Raises `invalid_bundle`."""
    pipeline = section.get("pipeline", [])
    for group in pipeline if isinstance(pipeline, list) else [pipeline]:
        if not isinstance(group, dict):
            raise _invalid(f"`{where}.pipeline` is neither an object nor a list of objects")
        for name in group:
            yield name, _object(group, name, f"{where}.pipeline.")


def _session(where: str, entry: _Object, parent: _Object | None, compiled: Mapping[str, CompileResult]) -> _Session:
    filename = entry.get("filename", "")
    if not isinstance(filename, str):
        raise _invalid(f"`{where}.filename` is not a string")
    options = _object(entry, "session_options", f"{where}.")
    if "session_options" in entry and not entry.get("inherit_session_options"):
        parent = None
    if parent is not None:
        inherited = _object(parent, "session_options", "model.decoder.")
        providers = _providers(inherited, "model.decoder")
        for name, own in _providers(options, where).items():
            providers[name] = providers.get(name, {}) | own
        options = inherited | options | {"provider_options": [{name: each} for name, each in providers.items()]}
    result = compiled.get(posixpath.normpath(filename.replace("\\", "/")))
    return _Session(where, entry, copy.deepcopy(options), parent, result)


def _providers(options: _Object, where: str) -> dict[str, _Object]:
    listed = options.get("provider_options", [])
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise _invalid(f"`{where}.session_options.provider_options` is not a list of objects")
    prefix = f"{where}.session_options.provider_options."
    return {name: _object(each, name, prefix) for each in listed for name in each}


def _has_compiled_stage(section: _Session, sessions: list[_Session]) -> bool:
    is_decoder = section.where.removeprefix("model.") in _DECODERS
    return is_decoder and any(each.result and each.where.startswith(f"{section.where}.") for each in sessions)


def _open_on_target(session: _Session, result: CompileResult) -> None:
    if stage := session.where.partition("model.vision.pipeline.")[2]:
        if stage != _VISION_STAGE_WITH_PROVIDER:
            raise _must_stay_source(session, f"onnxruntime-genai always opens `{session.where}` on the CPU provider")
        session.entry["run_on_cpu"] = False
    options = {name: value for name, value in session.options.items() if not name.startswith(_SOURCE_OPTIONS)}
    if result.report.nodes_on_cpu:
        options.pop("session.disable_cpu_ep_fallback", None)
    # The folder's own run-time options stand, as the request's do over both those and the defaults.
    in_source = {
        name: value for each in _providers(session.options, session.where).values() for name, value in each.items()
    }
    defaults = vendor_named(result.provider).npu_options
    chosen = dict(result.provider_options.items() - defaults.items())
    provider_options = dict(
        sorted((result.provider_options | run_time_part(in_source, result.provider) | chosen).items())
    )
    portable = vendor_named(result.provider).portable(provider_options, result.device)
    provider = vendor_for(result.provider).genai_provider(result.provider, result.device, portable)
    _set_options(session, options | {"provider_options": [provider]})
    session.entry.pop("shared_initializers", None)  # spans of the source's weight file


def _set_options(session: _Session, options: _Object) -> None:
    session.entry["session_options"] = options
    if "inherit_session_options" in session.entry:
        session.entry["inherit_session_options"] = False


def _check_adapters(model: _Object, session: _Session, result: CompileResult) -> None:
    """Refuse a decoder that has lost the optional inputs through which an adapter's weights arrive."""
    if session.where == "model.decoder" and result.report.preparation.get("inputs_made_constant"):
        for name, section in model.items():
            if isinstance(section, dict) and section.get("adapter_filename"):
                cause = f"`model.{name}.adapter_filename` replaces weights of the decoder, which compiling fixes"
                raise _must_stay_source(session, cause)


def _check_device(model: _Object, session: _Session, result: CompileResult) -> None:
    """Refuse a section that is on another device than the decoder, as both now stand."""
    if vendor_for(result.provider).is_genai_device and session.where.removeprefix("model.") in _ON_DECODERS_DEVICE:
        [provider] = _providers(session.entry["session_options"], session.where)
        decoder = _object(model.get("decoder", {}), "session_options", "model.decoder.")
        if provider not in _providers(decoder, "model.decoder"):
            cause = (
                f"onnxruntime-genai runs `{session.where}` on {provider} only beside a whole decoder compiled for it"
            )
            raise _must_stay_source(session, cause)


def _loses_shared_buffer(model: _Object, session: _Session, result: CompileResult) -> bool:
    """Return whether the decoder's cache should grow by steps, and not be one buffer for both past and present.

    A compiled partition cannot write in place. At best it copies the whole buffer for each token, and at worst its
    present has another shape. Attention that stayed on the CPU can, and a cache that is only a window depends on it.
    """
    section = session.where.split(".")[1]
    if section not in _DECODERS or "sliding_window" in model[section]:
        return False
    on_cpu = sum(each.count for each in result.report.cpu_operators if each.operator.endswith("GroupQueryAttention"))
    return bool(on_cpu != model[section].get("num_hidden_layers"))


def _object(parent: _Object, name: str, prefix: str) -> _Object:
    found = parent.get(name, {})
    if not isinstance(found, dict):
        raise _invalid(f"`{prefix}{name}` is not an object")
    return found


def _invalid(cause: str) -> Problem:
    detail = f"{GENAI_CONFIG} cannot be rewritten for the target: {cause}. Correct it, or take it out of the folder."
    return Problem("invalid_bundle", detail)


def _must_stay_source(session: _Session, cause: str) -> Problem:
    filename = session.entry.get("filename")
    return Problem("invalid_bundle", f"{filename!r} cannot be used compiled: {cause}. Keep it as it is (exclude).")
