"""Sixteen clients keep arriving at a seeded MiMo-V2.5, and nearly every step is replayed."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from tests.services.server import Server, ids
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

pytestmark = pytest.mark.long
CLIENTS, TURNS = 16, 2
FLAGS = ("--drafting=always", "--encoder=0", "--dtype=float32", "--page-size=16", "--chunk-size=128")
# Short prompts stay on the decoder, and the others are handed over.
MEMORY = ("--local-prefill-tokens=24", "--kv-memory=160MiB", "--host-kv-memory=1GiB", "--max-running=16")


def converse(server, client):
    rng, history, answers = random.Random(client), [], []
    sampling = {"temperature": 1.0, "top_p": 0.95, "seed": client} if client % 2 else {}
    for _ in range(TURNS):
        history += rng.choices(range(256), k=rng.choice([2, 9, 60, 150]))
        answers.append(server.complete(history, rng.randint(4, 24), **sampling))
        history += ids(answers[-1])
    return answers


def serve(folder, *flags):
    """The outputs, and each role's replayed share of its steps."""
    with Server(folder, *FLAGS, *MEMORY, *flags) as server, ThreadPoolExecutor(CLIENTS) as threads:
        answers = [*chain(*threads.map(lambda client: converse(server, client), range(CLIENTS)))]
        handed_over = sum(bool(answer.kv_report["transferred_bytes"]) for answer in answers)
        assert CLIENTS / 2 <= handed_over < len(answers)
        server.wait_until_idle()
        names, shares = ("replayed_steps_total", "steps_total"), {}
        for worker in server.workers():
            replayed, steps = (server.metric(name, worker["url"]) for name in names)
            print(f"{flags} {worker['role']}: {replayed:.0f} of {steps:.0f} steps replayed")
            shares[worker["role"]] = replayed / steps
    return [*map(ids, answers)], shares


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("v2.5"), CheckpointSettings())
    return folder


@pytest.fixture(scope="module")
def eager_outputs(folder):
    outputs, shares = serve(folder, "--graphs=off")
    assert shares == {"prefill": 0, "decode": 0}
    return outputs


# A tape misses collectives, so several ranks take the strict recorder.
@pytest.mark.parametrize("ranks", [(), ("--decode-dp=2",)], ids=["tape", "strict"])
def test_replayed_steps_give_the_eager_output(folder, eager_outputs, ranks):
    outputs, shares = serve(folder, "--graphs=on", *ranks)
    assert outputs == eager_outputs and min(shares.values()) >= 0.95
