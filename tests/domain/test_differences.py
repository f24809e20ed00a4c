"""What a miss and `epcache explain` say of two artifacts, and how the nearest one is found."""

import itertools
from datetime import UTC, datetime

import pytest
from sqlalchemy import event, insert

from epcache.domain.differences import caveat, explain, miss_reason
from epcache.store.index.schema import artifacts
from epcache.store.namespace.artifacts import Artifacts
from epcache_client.protocol.manifest import Manifest
from epcache_client.protocol.spec import BuildSpec
from support.catalogs import plan
from support.disproofs import cache_in

_numbers = itertools.count()
QNN = "qnn-htp-v73"


def built(fixed=None, *, graph="g", weights="w", metadata="m", recorded=True, pipeline=2, group=(), **options):
    planned, proof = plan(**options), {"asked": "load", "verified": "load", "by": "provider"}
    digests = {"source": graph + weights, "graph": graph, "weights": weights, "metadata": metadata}
    origin = {f"{part}_digest": digest for part, digest in digests.items()}
    startup = {"with_artifact_seconds": 1, "without_artifact_seconds": 2}
    report = {"partitions": 1, "nodes_on_cpu": 0, "cpu_operators": [], "phases": [], "startup": startup}
    return Manifest(
        **{name: planned.target[name] for name in ("fingerprint", "provider", "device")},
        **dict.fromkeys(["compatibility", "embedded", "embed_refusal"]),
        key=f"{next(_numbers):064x}",
        pipeline=pipeline,
        created_at=datetime.now(UTC),
        target=planned.target["name"],
        platform="linux-x86_64",
        toolchain=planned.build.toolchain,
        route="native",
        precision=planned.recipe["precision"],
        provider_options={},
        origin=origin | {"spec": planned.build.values_of(BuildSpec)} if recorded else None,
        source_arithmetic="f32",
        group=group,
        files=[{"name": "model.onnx", "size": 1, "sha256": "a" * 64}],
        report=report | {"preparation": {"shapes_fixed": fixed or {}}, "proof": proof},
        proofs=[proof],
    )


def batch(n, **more):
    return built({"x": [n, 8], "mask": [n, None]}, **{"dims": {"batch": n}} | more)


def told(first, second):
    return [(each.label, each.first, each.second) for each in explain(first, second).differences]


CHANGES = {
    "self_test_samples": ({"self_test_samples": True}, [("self_test_samples", "not set", "True")]),
    "target": ({"target": QNN}, [("target", "openvino-cpu-avx2", QNN), ("precision", "f32", "f16")]),
    "toolchain": ({"toolchain": "older"}, [("toolchain plugin", "2", "1")]),
    "dims": ({"fixed": {"x": [1]}, "dims": {"n": 1}}, [("shape n", "not set", "1")]),
    "shapes": ({"fixed": {"x": [1, 3]}, "shapes": {"x": [1, 3]}}, [("shape x", "not set", "[1,3]")]),
    "ranges": ({"ranges": {"x": "0:1"}}, [("ranges x", "not set", "[0, 1]")]),
    "fix": ({"fix": {"on": False}}, [("fix on", "not set", "0")]),
    "buckets": ({"buckets": {"n": [8]}}, [("buckets n", "not set", "[8]")]),
    "quantize": ({"quantize": "w8a8"}, [("quantize", "not set", "w8a8")]),
    "max_error": ({"max_error": 0.1}, [("max_error", "not set", "0.1")]),
    "prompt_window": ({"prompt_window": 8}, [("prompt_window", "not set", "8")]),
    "context_length": ({"context_length": 512}, [("context_length", "not set", "512")]),
    "attention": ({"attention": "npu"}, [("attention", "not set", "npu")]),
    "decoder_graph": ({"decoder_graph": "step"}, [("decoder_graph", "not set", "step")]),
    "precision": ({"precision": "bf16"}, [("precision", "f32", "bf16")]),
    "options": ({"options": {"threads": "4"}}, [("options threads", "not set", "4")]),
    "cpu": ({"cpu": list("abcdef")}, [("cpu", "not set", "a b c d and 2 more")]),
    "memory_budget": ({"memory_budget": "512MiB"}, [("memory_budget", "not set", "512.0 MiB")]),
    "graph": ({"graph": "h"}, [("graph", "g", "h")]),
    "weights": ({"weights": "v"}, [("weights", "w", "v")]),
    "metadata": ({"metadata": "n"}, [("metadata", "m", "n")]),
    "pipeline": ({"pipeline": 3}, [("pipeline", "2", "3")]),
    "group": ({"group": ["f" * 64]}, [("group", "alone", "with ffffffffffff")]),
}


@pytest.mark.parametrize("name", dict.fromkeys([*BuildSpec.model_fields, *CHANGES]))
def test_each_part_of_a_key_is_named_when_it_alone_differs(name):
    change, expected = CHANGES[name]
    assert told(built(), built(**change)) == expected


def test_other_calibration_data_is_named():
    one, other = built(), built()
    one.origin.calibration_digest, other.origin.calibration_digest = "a", "b"
    assert told(one, other) == [("calibration", "a", "b")]


def test_two_ways_to_say_the_same_are_no_difference():
    assert told(built(), built(toolchain="twin", precision="f32")) == []
    assert told(batch(1), batch(1, dims={}, shapes={"x": [1, 8]})) == []
    one, other = built(), built()
    assert "Nothing that is recorded" in caveat(explain(one, other))
    one.group, other.group = [other.key], [one.key]
    assert told(one, other) == []


def test_what_an_earlier_release_did_not_record_is_not_called_equal():
    old = batch(1, recorded=False)
    assert told(old, batch(2)) == [("shape mask", "[1,?]", "[2,?]"), ("shape x", "[1,8]", "[2,8]")]
    unknown = explain(batch(1), old).unknown
    assert unknown[:3] == ["graph", "weights", "metadata"]
    assert {"ranges", "fix", "options", "cpu", "memory_budget"} < {*unknown} and "dims" not in unknown
    assert "may differ: graph, weights" in miss_reason(batch(1), [old])
    assert caveat(explain(old, old)) == "They are the same artifact."


def test_the_nearest_has_the_same_graph_and_then_differs_in_least():
    by_nearness = [batch(1, target=QNN), batch(1, weights="v"), batch(2, cpu="Tanh"), batch(1, graph="h")]
    while by_nearness:
        assert by_nearness[0].key in miss_reason(batch(1), reversed(by_nearness))
        del by_nearness[0]
    new, other = batch(1), batch(2, weights="v")
    assert miss_reason(new, [new]) is None
    expected = f"The nearest artifact is {other.key}. What differs: weights, shape batch (2 -> 1)."
    assert miss_reason(new, [new, other]) == expected


def test_a_miss_reason_stays_short():
    caches = [{f"past.{layer}": [1, length] for layer in range(60)} for length in (8, 16)]
    reason = miss_reason(built(caches[0], shapes=caches[0]), [built(caches[1], shapes=caches[1])])
    assert reason.endswith("and 56 more.")
    assert len(reason) < 300


def test_relatives_share_a_source_a_graph_or_a_title_within_one_namespace(tmp_path):
    same, retrained, namesake, stranger = built(target=QNN), built(weights="v"), built(graph="h"), built(graph="i")
    titles = {same.key: None, retrained.key: "other", namesake.key: "m", stranger.key: None}
    with cache_in(tmp_path) as cache:
        cache.artifacts.publish([same, retrained, namesake, stranger], titles)
        origin, elsewhere = built().origin, Artifacts(cache.store, "elsewhere")
        assert cache.artifacts.relatives(origin, "m", QNN) == [same, retrained, namesake]
        assert cache.artifacts.relatives(origin, None, QNN) == [same, retrained]
        assert elsewhere.relatives(origin, "m", QNN) == []


@pytest.mark.parametrize("related", [False, True])
def test_a_larger_store_takes_the_database_no_more_steps(tmp_path, related):
    manifest, steps = built(), []
    with cache_in(tmp_path) as cache:
        database = cache.store.database
        event.listen(
            database.engine, "checkout", lambda raw, *_: raw.set_progress_handler(lambda: steps.append(1), 100)
        )

        def cost_after_adding(count):
            labels = dict.fromkeys(["source_digest", "graph_digest", "title"], "g" if related else "other")
            row = {"namespace": "default", "manifest": "{}", "used_at": 0, "pinned": False} | labels
            with database.write() as connection:
                connection.execute(insert(artifacts), [row | {"key": f"{next(_numbers):064x}"} for _ in range(count)])
            assert steps
            steps.clear()
            cache.artifacts.relatives(manifest.origin, "g", QNN)
            return len(steps)

        small = cost_after_adding(600)
        assert cost_after_adding(10_000) <= small + 5
