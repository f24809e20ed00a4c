import pytest

from support.application import Application


@pytest.fixture(scope="session")
def app():
    """Shared, since under emulation a new one takes seconds to open its first session."""
    with Application() as running:
        yield running
