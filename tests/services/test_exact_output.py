"""Through HTTP and NIXL, with the official client, greedy output equals that of transformers."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.stack import wait_for
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import SMALL, Server, cached, ids
from transom.families import read_spec
from transom.hub import fetch_model
from transom.kv.layout import KVLayout

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()


@dataclass
class Setup:
    model: str | None
    page_size: int
    full_pages: int
    window_pages: int
    long_prompt: int


SETUPS = {
    "small-mimo": Setup(None, 8, 110, 36, 300),
    "gpt-neo": Setup("EleutherAI/gpt-neo-125m", 32, 50, 30, 790),
    "smollm2": Setup("HuggingFaceTB/SmolLM2-135M-Instruct", 64, 28, 0, 200),
}


class Subject:
    def __init__(self, setup, folder):
        self.setup = setup
        self.layout = KVLayout.of(read_spec(folder), setup.page_size, 4)
        self.reference = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        self._text = random_tokens(3000, seed=0)
        if setup.model:
            self._text = AutoTokenizer.from_pretrained(folder)(
                " ".join(PROSE.split()), verbose=False
            ).input_ids
        window_bytes = setup.window_pages * self.layout.window_page_bytes
        memory = setup.full_pages * self.layout.full_page_bytes + window_bytes
        flags = [f"--page-size={setup.page_size}", f"--kv-memory={memory}", f"--window-memory={window_bytes}"]
        self.server = Server(
            setup.model or folder, "--dtype=float32", f"--chunk-size={4 * setup.page_size}", *flags
        )

    def prompt(self, start, length):
        return self._text[start : start + length]

    def check(self, prompt, response, length=64):
        assert_greedy(self.reference, prompt, ids(response), length)
        report = response.kv_report
        assert report["prefill_worker"] and report["device_tokens"] == cached(response) < len(prompt)


def on(*names):
    real = [pytest.param(name, marks=pytest.mark.long) for name in names]
    return pytest.mark.parametrize("subject", ["small-mimo", *real], indirect=True, scope="module")


@pytest.fixture(scope="module")
def subject(request, mimo_folder):
    setup = SETUPS[request.param]
    subject = Subject(setup, fetch_model(setup.model, weights=True) if setup.model else mimo_folder)
    with subject.server:
        yield subject
        subject.server.wait_until_idle()


@on("smollm2", "gpt-neo")
def test_cold_warm_and_after_window_eviction(subject):
    server, layout, length = subject.server, subject.layout, subject.setup.long_prompt
    prompt, whole_pages = subject.prompt(0, length), (length - 1) // layout.page_size
    one_window = (layout.window_pages + 1) * layout.window_page_bytes

    cold = server.complete(prompt)
    subject.check(prompt, cold)
    assert cached(cold) == 0
    assert cold.kv_report["transferred_bytes"] == (whole_pages + 1) * layout.full_page_bytes + one_window

    warm = server.complete(prompt)
    assert ids(warm) == ids(cold) and cached(warm) == whole_pages * layout.page_size
    assert warm.kv_report["transferred_bytes"] == layout.full_page_bytes + layout.window_page_bytes

    if layout.window:
        evict_windows(subject)
        evicted = server.complete(prompt)
        assert ids(evicted) == ids(cold)
        again = evicted.kv_report["window_lost_tokens"] + evicted.kv_report["rebuilt_tokens"]
        assert again == cached(warm) - cached(evicted) > 0


def evict_windows(subject):
    """Resuming at ever new branch points retains new windows, and adds few full pages."""
    setup, server = subject.setup, subject.server
    other = subject.prompt(
        1000, (setup.full_pages - subject.layout.pages_for(setup.long_prompt) - 1) * setup.page_size
    )
    for pages in range(len(other) // setup.page_size, 0, -2):
        server.complete(other[: pages * setup.page_size + 1], max_tokens=1)


@on()
def test_after_preemption(subject):
    """The prompts fit the full pool together, until they grow."""
    server = subject.server
    prompts = [subject.prompt(37 * index + 11, 48 + index) for index in range(16)]
    for _ in range(8):  # on a busy machine, some end before others arrive
        for prompt, response in zip(prompts, server.complete_all(prompts), strict=True):
            subject.check(prompt, response)
        if preemptions := server.metric("preemptions_total", server.workers("decode")[0]["url"]):
            break
    assert preemptions


@on("smollm2")
def test_sixteen_at_once_sharing_a_long_prefix(subject):
    prefix = subject.prompt(5, min(subject.setup.long_prompt - 20, 290))  # past each model's window
    prompts = [prefix + subject.prompt(50 * i, 1 + i) for i in range(16)]
    responses = subject.server.complete_all(prompts, max_tokens=16)
    for prompt, response in zip(prompts, responses, strict=True):
        subject.check(prompt, response, 16)
    assert sum(cached(response) > 0 for response in responses) >= 12


@pytest.mark.long
def test_one_request_runs_on_the_triton_kernels(mimo, mimo_folder):
    prompt = random_tokens(20, seed=0)
    with Server(mimo_folder, *SMALL, "--kernels=triton", "--kv-memory=8MiB") as server:
        assert_greedy(mimo, prompt, ids(server.complete(prompt, max_tokens=2)), length=2)
        wait_for(lambda: server.log().count("triton kernels") == 2)
