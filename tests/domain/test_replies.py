"""A client reads what a later server sends, with fields, values and codes that it does not know."""

import json
import typing

import httpx
import pytest
from pydantic import BaseModel, ValidationError, WrapValidator

from epcache_client import Build, BundleResult, Job, ModelVersion, Problem, Resolved
from epcache_client.http.client import _resolve_reply
from epcache_client.http.connection import parse
from epcache_client.local.saving.file_sets import file_set_of
from epcache_client.protocol import agents, builds, bundles, chunks, listings, manifest, models, reports
from epcache_client.protocol.spec import OpenModel
from epcache_client.sidecar.model_folder import InstalledModel

FILE = {"name": "m.onnx", "size": 1, "sha256": "0" * 64, "url": "/v1/m"}
PROOF = {"asked": "later", "verified": "later", "by": "later"}
REPORT = {"partitions": 1, "nodes_on_cpu": 0, "cpu_operators": [], "preparation": {}, "phases": [], "proof": PROOF}
REPORT["startup"] = {"with_artifact_seconds": None, "without_artifact_seconds": 1}
ARTIFACT = dict.fromkeys(["key", "target", "platform", "provider", "device", "manifest", "tar"], "x")
ARTIFACT |= {"cache": "later", "provider_options": {}, "compatibility": None, "model": "m.onnx", "files": [FILE]}
ARTIFACT |= {"kind": "artifact", "report": REPORT}
JOB = {"id": "1", "url": "/", "status": "later", "created_at": 0, "results": [], "later": 1}
JOB |= dict.fromkeys(["phase", "started_at", "finished_at", "result", "problem"])
JOB["order"] = {"builds": [{"model": "0" * 64, "later": 1, "precision": "later"}]}


def closed_fields(kind, seen):
    """Yields the fields below `kind` that take only certain words."""

    def walk(annotation, place):
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated and any(isinstance(each, WrapValidator) for each in arguments):
            return
        if origin is typing.Literal:
            yield place
        elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield from closed_fields(annotation, seen)
        else:
            for each in arguments:
                yield from walk(each, place)

    if kind not in seen:
        seen.add(kind)
        for name, field in kind.model_fields.items():
            yield from walk(field.rebuild_annotation(), f"{kind.__name__}.{name}")


def test_only_tags_and_formats_are_closed_to_later_values():
    modules = (builds, bundles, chunks, listings, manifest, models, reports)
    replies = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    replies = [*(each for each in replies if issubclass(each, OpenModel)), agents.Joined, agents.Assignment]
    seen = set()
    closed = {place for each in replies for place in closed_fields(each, seen)}
    tagged = ("Result", "CompileResult", "Resolved", "BundleResult", "AcceptedJob", "PendingBundle")
    assert {Build, ModelVersion} <= seen
    assert closed == {"Manifest.format", *(f"{each}.kind" for each in tagged)}


def test_a_later_word_is_kept_and_claims_nothing():
    result = _resolve_reply(httpx.Response(200, json=ARTIFACT)).for_version("m:1")
    assert (result.report.proof.by, result.cache) == ("later", "later")
    assert InstalledModel.of(result, {}).verified == "none"
    assert json.loads(file_set_of(result).contents["m.epcache.json"])["verified"] == "none"


def test_a_request_is_still_refused_such_a_word():
    with pytest.raises(ValidationError, match="precision"):
        Build(model="0" * 64, precision="later")


def test_a_reply_is_told_by_its_tag_and_not_by_its_fields():
    assert type(_resolve_reply(httpx.Response(200, json=ARTIFACT | {"models": {}}))) is Resolved
    assert _resolve_reply(httpx.Response(202, json=JOB | {"cache": "miss", "key": "later"})).kind == "artifact"
    bundle = ARTIFACT | {"kind": "bundle", "models": {}, "excluded": [], "failed": {}, "url": "/"}
    assert type(_resolve_reply(httpx.Response(200, json=bundle))) is BundleResult
    with pytest.raises(Problem, match="Upgrade this client"):
        _resolve_reply(httpx.Response(200, json={"kind": "later"}))


def test_a_later_code_means_what_its_document_says():
    document = {"type": "", "title": "", "status": 409, "code": "later", "detail": "", "log": "kept"}
    job = parse(Job, json.dumps(JOB | {"problem": document}).encode())
    problem = Problem.from_document(job.problem.model_dump())
    assert (problem.status, problem.extra) == (409, {"log": "kept"})
