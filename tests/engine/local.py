"""A decoder's engine in this process, doing its own prefill."""

from dataclasses import replace
from itertools import count
from unittest.mock import patch

import torch

from tests.scheduler.frames import free_pages
from transom.engine.build import build_engine
from transom.kv.cache import KVCache
from transom.kv.keys import pack_tokens
from transom.models.layers import Decoder
from transom.models.pieces import Head
from transom.scheduler.roles.decode import DecodeScheduler
from transom.settings.engine import EngineConfig
from transom.wire.messages import Failed, Generate, NextTokens, Sampling, Started, Ticket, Tokens
from transom.wire.work import Compile
from transom_decode import DECODE


class LocalEngine:
    """Two steps are in flight, as when serving, and every free page is filled with NaN between steps."""

    def __init__(self, folder, **settings):
        defaults = {
            "dtype": "float32",
            "page_size": 8,
            "chunk_size": 48,
            "kv_memory": "8MiB",
            "max_running": 16,
            "host_kv_memory": "0",
        }
        engine = build_engine(folder, DECODE, EngineConfig(**defaults | settings))
        self.runner, self.cache = engine.runner, KVCache(engine.layout, engine.sizes)
        self.scheduler = DecodeScheduler(self.cache, engine.scheduler_config, lambda: 0.0, start_read=None)
        self.hits, self.updates = [], []
        self._names = count()

    def generate(self, prompts, samplings=None, salt="", replay=True, **command):
        outputs = {Ticket(str(next(self._names)), 0): [] for _ in prompts}
        for ticket, prompt, sampling in zip(
            outputs, prompts, samplings or [Sampling(64)] * len(prompts), strict=True
        ):
            self.scheduler.handle("test", Generate(ticket, pack_tokens(prompt), sampling, salt, **command))
        in_flight = []
        while self.scheduler.requests:
            self._poison_free_pages()
            while len(in_flight) < 2 and (step := self.scheduler.plan()):
                in_flight.append(self.runner.launch(step, replay=replay))
            if in_flight:
                self.scheduler.commit(in_flight.pop(0)())
            self._transfer()
        for result in in_flight:
            self.scheduler.commit(result())
        self._transfer()
        for _, message in self.scheduler.outbox:
            assert not isinstance(message, Failed), message
            if isinstance(message, Tokens | NextTokens):
                for update in [message] if isinstance(message, Tokens) else message.apart():
                    outputs[update.ticket] += update.ids
                    self.updates.append(update)
            elif isinstance(message, Started):
                self.hits.append(message.hit)
        self.scheduler.outbox.clear()
        return list(outputs.values())

    @torch.inference_mode()
    def logits(self, tokens):
        """At every position, computed in chunks from a cold cache."""
        states, forward, model = [], Decoder.__call__, self.runner.model

        def spy(self, step, kv):
            states.append(forward(self, replace(step, wants_output=True), kv))
            return states[-1]

        with patch.object(Decoder, "__call__", spy):
            self.generate([tokens], [Sampling(1)], salt=str(next(self._names)), replay=False)
        return model.head(model.norm(torch.cat(states))).cpu()

    def draft_logits(self, tokens):
        """Each draft layer's, at the last position."""
        lines, head = [], Head.__call__

        def spy(self, x):
            lines.append(head(self, x))
            return lines[-1].clone()

        with patch.object(Head, "__call__", spy):
            self.generate([tokens], [Sampling(1)], replay=False)
        return torch.cat(lines[-len(self.runner.model.draft_layers) :]).cpu()

    def evict(self, tier, pool, pages=slice(None)):
        cache = self.scheduler.tiers.caches[tier]
        for key in list(cache.window.page_of) if pool == "window" else ():
            cache.retention.drop([key])
        for page in list(cache.pools[pool].page_of.values())[pages]:
            cache.pools[pool].evict([page])

    def _transfer(self):
        for work in self.scheduler.take_transfers():
            self.scheduler.handle("", work if isinstance(work, Compile) else self.runner.host.copy(work))

    def _poison_free_pages(self):
        for name, pool in self.runner.pools.items():
            if len(pool):
                pool[free_pages(self.cache.arena, name)] = torch.nan
