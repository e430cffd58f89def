from threading import Thread

import pytest

from tests.services.server import Server
from tests.system.agents.agents import CALLS, KEY, Conversation
from tests.system.agents.puppet import Puppet
from tests.system.agents.steering import Steering


@pytest.fixture(scope="session")
def puppet(tmp_path_factory):
    return Puppet(tmp_path_factory.mktemp("puppet"), CALLS)


@pytest.fixture(scope="session")
def server(puppet):
    flags = (
        "--served-model-name=test/puppet",
        "--model-alias=other",
        "--kv-memory=256MiB",
        "--dtype=float32",
    )
    with Server(puppet.folder, *flags, TRANSOM_API_KEY=KEY) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def steering(server, puppet):
    with Steering(server.url, puppet) as steering:
        Thread(target=steering.serve_forever, args=(0.02,)).start()
        yield steering
        steering.shutdown()


@pytest.fixture
def converse(steering, tmp_path):
    return lambda agent: Conversation(agent, steering, tmp_path)
