import pytest

from .containers import Machine


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as running:
        yield running
