import contextlib
import itertools

import pytest

from support.agents import Agent, new_token, python_without
from support.servers import Server

_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Without the `qnn` extra. An agent that is silent for six seconds loses its task."""
    folder = tmp_path_factory.mktemp("agents")
    python = python_without(folder / "environment", "onnxruntime_qnn")
    with Server(folder, launcher=[python], open=True, agent_timeout=6) as running:
        yield running


@pytest.fixture
def namespace(server):
    """Agents are known long after they have gone, so each test has a namespace of its own."""
    name = f"test-{next(_numbers)}"
    server.http.headers["Authorization"] = f"Bearer {new_token(server.data, 'admin', name)}"
    return name


@pytest.fixture
def start_agent(server, namespace, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, *arguments, url=server.url, token=None, **how):
            token = token or new_token(server.data, namespace=namespace)
            return stack.enter_context(Agent(tmp_path / name, url, token, *arguments, **how))

        yield start
