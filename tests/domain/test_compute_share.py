"""How the command shows what is compiled."""

from types import SimpleNamespace

import pytest

from epcache_client.cli import reports
from epcache_client.protocol.proof_gaps import share_warnings
from epcache_client.protocol.reports import CpuOperator
from epcache_client.terminal import percentage


@pytest.mark.parametrize(
    ("share", "text"),
    [(0, "0%"), (1e-6, "under 0.1%"), (0.25, "25%"), (2 / 3, "66.7%"), (0.9999, "over 99.9%"), (1, "100%")],
)
def test_rounding_claims_neither_all_nor_nothing(share, text):
    assert percentage(share) == text


@pytest.mark.parametrize(("share", "warns"), [(None, False), (0.0, True), (0.49, True), (0.5, False)])
def test_a_low_share_draws_a_warning(share, warns):
    answer = SimpleNamespace(target="t", report=SimpleNamespace(compute_share=share))
    assert bool(share_warnings(SimpleNamespace(artifacts=lambda: {"m.onnx": answer}))) == warns
    assert (reports.describe_share(answer.report) is None) == (share is None)


def test_each_cause_has_one_line():
    left = [CpuOperator(operator=name, count=2, reason="too deep") for name in "ABCDEFGH"]
    left += [CpuOperator(operator="A", count=1, reason=None)]
    assert reports._causes(left) == ["2 A, 2 B, 2 C, 2 D, 2 E, 2 F and 4 more: too deep", "1 A"]
