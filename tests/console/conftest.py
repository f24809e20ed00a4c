import pytest

from support.browser import BROWSERS, launched


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    with launched(request.param) as running:
        yield running
