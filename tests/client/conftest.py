import pytest

from support.application import Application


@pytest.fixture(scope="session")
def app():
    """Shared, since a new one must import the runtime and load its plugins."""
    with Application() as running:
        yield running
