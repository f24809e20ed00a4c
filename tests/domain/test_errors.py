"""The error codes are a closed set, and the manual's table is that set."""

import re
from pathlib import Path
from typing import get_args

import pytest

from epcache_base.problems import MEANINGS, Code, Problem

ROOT = Path(__file__).parents[2]


def test_each_code_has_a_meaning_and_the_library_raises_no_other():
    assert sorted(get_args(Code)) == sorted(MEANINGS)
    library = "".join(path.read_text() for path in (ROOT / "ep_context").rglob("*.py"))
    raised = set(re.findall(r'ModelError\(\s*"(\w+)"', library))
    assert "invalid_model" in raised
    assert raised <= MEANINGS.keys()


def test_the_manual_gives_each_codes_status_and_whether_to_try_again():
    rows = re.findall(r"^\| (\d{3}) \| (yes|no) \| ([^|]+) \|", (ROOT / "docs/reference/api.md").read_text(), re.M)
    listed = {
        code: (int(status), again == "yes") for status, again, codes in rows for code in re.findall(r"\w+", codes)
    }
    assert listed == {code: (meaning.status, meaning.is_transient) for code, meaning in MEANINGS.items()}


@pytest.mark.parametrize(
    ("document", "status", "is_transient", "is_rejection"),
    [
        ({"code": "invalid_model"}, 422, False, True),
        ({"code": "invalid_modle"}, 500, False, False),
        ({"code": "timeout", "status": 422}, 422, True, False),
        ({"code": "invalid_settings"}, 422, False, False),
        ({"code": "of_a_newer_server", "status": 422, "transient": False}, 422, False, True),
        ({"code": "of_a_newer_server", "status": 422, "transient": True}, 422, True, False),
        ({"code": "of_a_newer_server", "status": 503, "transient": True}, 503, True, False),
    ],
)
def test_what_a_code_means(document, status, is_transient, is_rejection):
    problem = Problem.from_document(document | {"detail": "Why."})
    assert (problem.status, problem.is_transient, problem.is_rejection) == (status, is_transient, is_rejection)
    assert (problem.document()["transient"], problem.extra) == (is_transient, {})
