"""Which transport KV takes, and the threads that move it, arranged as on a GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks.stack import free_port, wait_for
from tests.encoder.samples import image_file, picture
from tests.encoder.web import part, text
from tests.seeded.oracle import random_tokens
from tests.services.server import SMALL, TRANSOM, Server, cached, ids
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

pytestmark = pytest.mark.long
AS_ON_A_GPU = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("as_on_a_gpu")), os.environ.get("PYTHONPATH")])
)
FLAGS = (*SMALL, "--kv-memory=64MiB", "--max-running=4", "--max-context=1024")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("mimo"), CheckpointSettings())
    tiers = ("--host-kv-memory=128MiB", f"--store={tmp_path_factory.mktemp('store')}")
    with Server(folder, *FLAGS, *tiers, UCX_TLS="tcp", PYTHONPATH=AS_ON_A_GPU) as running:
        yield running
        assert "Traceback" not in running.log()


def verdicts(log, verdict):
    return set(re.findall(f"threads: {verdict} in (.*)", log))


def test_tcp_is_named_from_the_first_read_and_needs_no_progress_thread(server):
    assert server.log().count("NIXL: UCX offers tcp,") == 3
    assert server.workers("decode")[0]["transports"] == []
    first, again = (server.complete(random_tokens(200, 0), 8) for _ in range(2))
    assert first.kv_report["transferred_bytes"] and cached(again) and ids(first) == ids(again)

    [decoder] = server.workers("decode")
    assert (decoder["nixl_backend"], decoder["transports"]) == ("UCX", [{"memory": "host", "name": "tcp"}])
    assert server.metric("kv_transport", decoder["url"], memory="host", transport="tcp") == 1
    assert server.metric("gpu_kv_over_tcp", decoder["url"]) == 0
    assert server.log().count("NIXL reads peers' host memory by tcp") == 1
    assert "ucp_get" not in server.log() and "unused environment" not in server.log()


def test_every_thread_that_touches_nixl_or_the_device_has_set_its_context(server):
    server.chat([part("image", image_file(picture(64, 64, 0))), text("What is it?")])
    server.chat("Answer in JSON.", response_format={"type": "json_object"}, extra={"ignore_eos": False})
    wait_for(lambda: server.workers("prefill")[0]["store"]["written_bytes"])
    server.wait_until_idle()
    assert verdicts(server.log(), "no context") == set()
    pools = {"_worker", "start_vital_queue.<locals>.work"}  # the store's threads, and a rank's
    assert verdicts(server.log(), "context set") >= {"PageReader.run", "Encoder._load", *pools}


def start_prefiller(server, log, *flags, **variables):
    command = [*TRANSOM, "prefill", server.model, f"--port={free_port()}", *FLAGS, *flags]
    with log.open("w") as file:
        return subprocess.Popen(command, env=server.variables | variables, stderr=file)


def test_a_reader_without_a_context_is_caught(server, tmp_path):
    worker = start_prefiller(server, log := tmp_path / "log", READER_FORGETS_ITS_CONTEXT="1")
    try:
        assert wait_for(lambda: verdicts(log.read_text(), "no context")) == {"Agent.poll"}
    finally:
        worker.terminate()
        worker.wait(60)


def test_a_back_end_that_cannot_be_made_stops_the_start(server, tmp_path):
    worker = start_prefiller(server, log := tmp_path / "log", "--nixl-backend=LIBFABRIC", FI_PROVIDER="none")
    assert worker.wait(120) == 78
    assert "--nixl-backend LIBFABRIC cannot start" in log.read_text()
