"""A stack whose device pools are soon flushed, and a prompt whose cold output is known."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import Server, cached, ids
from transom.families import read_spec
from transom.kv.layout import KVLayout

TOKENS = 16
TIERS = ("device", "host", "store", "rebuilt")


@dataclass
class Model:
    folder: Path
    page_size: int
    prompt: list[int]

    @classmethod
    def small(cls, mimo_folder):
        return cls(mimo_folder, 8, random_tokens(403, seed=0))

    def __post_init__(self):
        self.layout = KVLayout.of(read_spec(self.folder), self.page_size, 4)
        self.hit = (len(self.prompt) - 1) // self.page_size * self.page_size
        self.replay = self.layout.replay_pages * self.page_size
        self.pool_pages = self.layout.pages_for(len(self.prompt) + TOKENS) + 2 * (
            self.layout.window_pages + 2
        )
        self._output = None

    def change_prompt(self, prompt):
        self.prompt, self._output = prompt, None

    def serve(self, *flags, **variables):
        layout, pages = self.layout, self.pool_pages
        window = 2 * (layout.window_pages + 1) * layout.window_page_bytes
        memory = [f"--kv-memory={pages * layout.full_page_bytes + window}", f"--window-memory={window}"]
        return Server(
            self.folder, f"--page-size={self.page_size}", "--dtype=float32", *memory, *flags, **variables
        )

    def ask(self, server, **extra):
        """Return the tokens that each tier gave and that were rebuilt, where there were any."""
        response = server.complete(self.prompt, TOKENS, extra)
        if self._output is None:
            reference = AutoModelForCausalLM.from_pretrained(
                self.folder, dtype=torch.float32, attn_implementation="eager"
            )
            assert_greedy(reference, self.prompt, ids(response), TOKENS)
            self._output = ids(response)
        assert ids(response) == self._output
        self.report = report = response.kv_report
        assert cached(response) == sum(report[f"{tier}_tokens"] for tier in TIERS[:3])
        return {tier: tokens for tier in TIERS if (tokens := report[f"{tier}_tokens"])}

    def flush(self, server, seed, *, windows_only=False):
        """Push the prompt off the prefiller's device with others that fill it, or only its windows."""
        lengths = [(self.layout.window_pages + 1) * self.page_size + 1] * 2
        if not windows_only:
            context = server.client.models.list().data[0].max_model_len
            lengths = [context - 1] * -(-self.pool_pages * self.page_size // context)
        for number, length in enumerate(lengths):
            server.wait_until_idle()
            server.complete(random_tokens(length, f"flush {seed} {number}"), 1)
        server.wait_until_idle()
