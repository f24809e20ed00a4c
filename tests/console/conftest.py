import os

import pytest

from support.browser import BROWSERS, launched


def pytest_generate_tests(metafunc):
    """Firefox costs twice what Chromium does, so it runs the tests that `browsers` marks, or all with EVERY_BROWSER."""
    if "browser" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker("browsers")
        usual = BROWSERS if os.environ.get("EVERY_BROWSER") else ["chromium"]
        metafunc.parametrize("browser", marked.args if marked else usual, indirect=True, scope="module")


@pytest.fixture(scope="module")
def browser(request):
    with launched(request.param) as running:
        yield running
