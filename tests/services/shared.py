"""Stacks that several files use. Those files take the fixture's name as their `xdist_group`."""

from contextlib import contextmanager

import pytest

# What Kubernetes sets beside a Service named transom.
SERVICE_LINKS = {
    "TRANSOM_PORT": "tcp://10.96.0.7:8000",
    "TRANSOM_PORT_8000_TCP": "tcp://10.96.0.7:8000",
    "TRANSOM_PORT_8000_TCP_PORT": "8000",
    "TRANSOM_SERVICE_HOST": "10.96.0.7",
    "TRANSOM_SERVICE_PORT_HTTP": "8000",
    "TRANSOM_STORE_PORT": "tcp://10.96.0.8:50051",
    "TRANSOM_DECODE_SERVICE_PORT": "8000",
}


@contextmanager
def running(*arguments, **variables):
    from tests.services.server import Server  # a bare GPU box lacks its clients

    with Server(*arguments, **variables) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log()


@pytest.fixture(scope="session")
def mimo_server(mimo_folder):
    from tests.services.server import SMALL

    flags = ("--kv-memory=32MiB", "--local-prefill-tokens=8", "--log-format=json")
    with running(mimo_folder, *SMALL, *flags, **SERVICE_LINKS) as server:
        yield server


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """Overfitted to one dialogue. Every turn is handed over, so the last answer's KV comes from the store."""
    from tests.seeded import agent_mimo
    from tests.services.server import SMALL

    folder, store = (
        agent_mimo.overfit(tmp_path_factory.mktemp("overfitted")),
        tmp_path_factory.mktemp("store"),
    )
    flags = ("--model-alias=gpt-4o-mini", "--model-alias=claude-*", "--allow-origin=http://LocalHost:5173/")
    with running(folder, *SMALL, "--kv-memory=32MiB", f"--store={store}", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def smollm_server():
    with running("HuggingFaceTB/SmolLM2-135M-Instruct", "--decode=2", "--kv-memory=1GiB") as server:
        yield server
