"""How `transom serve` deals out GPUs and their memory. The GPUs and the services are stand-ins."""

import asyncio
import os
import signal

import pytest
from transformers import LlamaConfig

from tests.models.towers import small_towers
from transom.errors import SETUP_EXIT_STATUS, SetupError
from transom.families import parse_spec
from transom.settings.engine import EngineConfig
from transom.settings.service import ServiceSettings
from transom_cli.plan.cost import ParameterCounts
from transom_cli.serve import gpus, supervisor
from transom_encoder.settings import MediaSettings
from transom_router.settings import RouterSettings


@pytest.fixture
def free(monkeypatch):
    """Each GPU's free GB, of 80."""
    free = []

    class torch:
        class cuda:
            device_count = free.__len__
            mem_get_info = staticmethod(lambda gpu: (free[gpu], 80))

    monkeypatch.setattr(gpus, "_count_gpus", free.__len__)
    monkeypatch.setattr(gpus, "_ask_torch", lambda expression: eval(expression, {"torch": torch}))
    return free


@pytest.mark.parametrize(
    ("gigabytes", "ranks", "options", "devices", "shares"),
    [
        ([72], [1, 1], {}, [0, 0, 0], [0.45, 0.45]),
        ([72, 80], [1, 1], {}, [0, 1, 0], [0.9, 1]),
        ([80, 80, 80], [1, 1], {}, [0, 1, 2], [1, 1]),
        ([72, 80, 80, 80], [2, 2], {}, [0, 2, 0], [0.9, 1]),
        ([80, 40, 80], [2, 2], {}, [0, 0, 2], [0.25, 0.25]),  # another program has half of GPU 1
        ([80, 72], [2, 1], {}, [0, 0, 1], [0.5, 0.5]),
        ([80, 64], [1, 1], {"device": "cuda:1"}, [1, 1, 1], [0.4, 0.4]),
        ([72], [1, 1], {"gpu_share": 0.5}, [0, 0, 0], [0.25, 0.25]),
        ([80], [1, 1], {"device": "cuda:3"}, [3, 3, 3], [0.5, 0.5]),  # each then says that it is missing
    ],
)
def test_workers_split_what_is_free_on_their_tightest_gpu(free, gigabytes, ranks, options, devices, shares):
    free += gigabytes
    placed = gpus.place([EngineConfig(tp=tp, **options) for tp in ranks], encoders=1)
    assert [one.device for one in (*placed.workers, *placed.encoders)] == [f"cuda:{gpu}" for gpu in devices]
    assert placed.shares() == pytest.approx(shares)


@pytest.mark.parametrize(
    ("gigabytes", "weights", "options", "crowded"),
    [
        ([80], 29, {}, False),
        ([80], 31, {}, True),
        ([40], 16, {}, True),  # another program has half
        ([80], 16, {"gpu_share": 0.5}, True),
        ([80, 80], 60, {}, False),
        ([80, 80], 58, {"tp": 2}, False),
        ([80, 80], 62, {"tp": 2}, True),
        ([80, 80], 31, {"dp": 2}, True),  # each group has all of the dense weights
        ([80], 16, {"dtype": "float32"}, True),
        ([], 8, {}, False),
        ([], 10, {}, True),
        ([], 16, {"weight_dtype": "int8"}, False),
        ([], 20, {"weight_dtype": "int8"}, True),
    ],
)
def test_two_copies_of_the_weights_may_take_three_quarters(
    free, monkeypatch, gigabytes, weights, options, crowded
):
    free += gigabytes
    monkeypatch.setattr(gpus, "_SMALL_WEIGHTS", 0)
    monkeypatch.setattr(gpus, "host_memory", lambda root: 24)
    spec = parse_spec(LlamaConfig(dtype="bfloat16").to_dict())
    size = ParameterCounts.of(spec, 2).size
    monkeypatch.setattr(
        gpus, "_MOST_IN_WEIGHTS", gpus._MOST_IN_WEIGHTS * size / weights
    )  # as if it had that size
    assert gpus.is_crowded([EngineConfig(**options)] * 2, spec) == crowded


@pytest.mark.parametrize(
    ("counts", "memory", "started"), [({}, 2**40, 1), ({}, 1000, 0), ({"prefill": 1}, 1000, 1)]
)
def test_by_default_a_prefill_worker_starts_only_if_it_fits(
    mimo_folder, monkeypatch, counts, memory, started
):
    commands = []

    async def run(self, store_removal):
        commands.extend(child.command for child in self._children)

    monkeypatch.setattr(supervisor._Supervisor, "run", run)
    monkeypatch.setattr(gpus, "_SMALL_WEIGHTS", 0)
    monkeypatch.setattr(gpus, "host_memory", lambda root: memory)
    engines, service = (
        dict.fromkeys(("prefill", "decode"), EngineConfig(device="cpu")),
        ServiceSettings(port=0),
    )
    supervisor.supervise(
        str(mimo_folder),
        counts | {"decode": 1},
        service,
        engines,
        RouterSettings(),
        None,
        None,
        MediaSettings(),
    )
    assert commands == ["prefill"] * started + ["decode", "router"]


def test_the_answer_or_the_failure_of_the_asking_process_comes_back(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("print('noise', end=''); sizes = [[0, 1, 2]]")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert gpus._ask_torch("torch.sizes") == [[0, 1, 2]]
    with pytest.raises(SetupError, match=r"cannot read the GPUs \(AttributeError"):
        gpus._ask_torch("torch.cuda")


class Services:
    """An encoder takes 8 GB and is ready at the third probe. Once both workers run, SIGTERM ends it all."""

    def __init__(self, free, encoder):
        self.free, self.encoder, self.events, self.shares = free, encoder, [], []

    async def start(self, module, command, folder, *flags, **options):
        flags = dict(flag.split("=", 1) for flag in flags)
        self.events.append(command)
        process = Process()
        if command == "encoder" and self.encoder == "too large":
            process.end(SETUP_EXIT_STATUS)
        elif command == "encoder":
            self.probes, self.device = 0, flags["--device"]
            server = await asyncio.start_server(self.answer, "127.0.0.1", int(flags["--port"]))
            process.ended.add_done_callback(lambda _: server.close())
        elif command != "router":
            self.shares.append(float(flags["--gpu-share"]))
            if len(self.shares) == 2:
                os.kill(os.getpid(), signal.SIGTERM)
        return process

    async def answer(self, reader, writer):
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET /ready ")
        self.probes += 1
        if ready := self.probes == 3 and self.encoder != "stuck":
            self.free[int(self.device.removeprefix("cuda:"))] -= 8
            self.events.append("ready")
        writer.write(b"HTTP/1.1 %d -\r\nconnection: close\r\n\r\n" % (200 if ready else 503))
        writer.close()


class Process:
    def __init__(self):
        self.returncode, self.ended = None, asyncio.get_running_loop().create_future()

    def end(self, status=0):
        if self.returncode is None:
            self.returncode = status
            self.ended.set_result(status)

    terminate = end

    async def wait(self):
        return await asyncio.shield(self.ended)


@pytest.mark.parametrize(
    ("gigabytes", "encoder", "status", "later", "shares"),
    [
        ([72], "sound", 0, ["ready", "prefill", "decode"], [0.4, 0.4]),
        ([80, 80, 80], "stuck", 0, ["prefill", "decode"], [1, 1]),
        ([], "stuck", 0, ["prefill", "decode"], [1, 1]),
        ([80], "too large", SETUP_EXIT_STATUS, [], []),
        ([80], "stuck", SETUP_EXIT_STATUS, [], []),
    ],
)
def test_workers_wait_only_for_an_encoder_on_their_gpu(
    free, tmp_path, monkeypatch, gigabytes, encoder, status, later, shares
):
    free += gigabytes
    services, folder = Services(free, encoder), small_towers.write(tmp_path)
    monkeypatch.setattr(supervisor, "start_module", services.start)
    monkeypatch.setattr(supervisor, "fetch_model", lambda model, revision, weights: folder)
    if encoder == "stuck":
        monkeypatch.setattr(supervisor, "_ENCODER_START_SECONDS", 0.3)
    counts = {"prefill": 1, "decode": 1}
    engines, service = dict.fromkeys(counts, EngineConfig()), ServiceSettings(port=0)
    ended = supervisor.supervise("m", counts, service, engines, RouterSettings(), None, None, MediaSettings())
    assert (ended, services.events) == (status, ["encoder", "router", *later])
    assert services.shares == pytest.approx(shares)
