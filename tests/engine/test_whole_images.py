"""Images whose tokens see each other, against transformers and its masks. The embeddings are random."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.gemma4 import modeling_gemma4

from tests.engine.local import LocalEngine
from tests.scheduler.encoder import media
from tests.seeded import hybrids
from tests.seeded.families import SIZES
from tests.seeded.oracle import TIE, random_tokens, shortfalls
from transom.families import read_spec
from transom.wire.media import PAGE_ROWS
from transom.wire.messages import Embed, Hit, Leased, Release, Released, Sampling
from transom.wire.work import ReadEnded

ANSWER = 6


def embeddings(key, rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(int.from_bytes(key)))


class ImageEngine(LocalEngine):
    """It is its own encoder."""

    def _transfer(self):
        scheduler, pool = self.scheduler, self.runner.embeddings
        while asked := [entry for entry in scheduler.outbox if entry[0] == "encoder"]:
            scheduler.outbox.remove(asked[0])
            match asked[0][1]:
                case Embed(ticket, key=key, rows=rows):
                    scheduler.handle("encoder", Leased(ticket, [0] * -(-rows // PAGE_ROWS)))
                    [read] = scheduler.embeddings.take_reads()
                    pages = embeddings(key, rows, pool.shape[-1]).split(PAGE_ROWS)
                    for page, lines in zip(read.local_pages, pages, strict=True):
                        pool[page, 0, : len(lines)] = lines
                    scheduler.handle("", ReadEnded(read.id))
                case Release(ticket):
                    scheduler.handle("encoder", Released(ticket, held=True))
        super()._transfer()


class Gemma:
    def __init__(self, model, make_masks, folder, *, in_full_layers):
        self.model, self._make_masks, self._folder = model, make_masks, folder
        model.save_pretrained(folder)
        spec = read_spec(folder)
        self._spec = replace(
            spec,
            full=replace(spec.full, sees_whole_images=in_full_layers),
            windowed=replace(spec.windowed, sees_whole_images=True),
            media_kinds=frozenset(["image"]),
        )

    def engine(self, **settings):
        with patch("transom.engine.build.apply_options", lambda *_: self._spec):
            return ImageEngine(self._folder, **{"page_size": 4} | settings)

    def check(self, engine, prompts, runs, length=ANSWER):
        """Each prompt has an image on each of the `runs`. Return the last hit."""
        items = [media(1 + number, [run], [run[1]]) for number, run in enumerate(runs)]
        engine.updates.clear()
        outputs = engine.generate(prompts, [Sampling(length, logprobs=1)] * len(prompts), media=items)
        tickets = sorted({update.ticket for update in engine.updates}, key=lambda ticket: int(ticket[0]))
        for prompt, output, ticket in zip(prompts, outputs, tickets, strict=True):
            logprobs = self._logits([*prompt, *output[:-1]], items)[-length:].log_softmax(dim=-1)
            scores = [
                s.logprob for update in engine.updates if update.ticket == ticket for s in update.scores
            ]
            assert shortfalls(logprobs, output).max() <= TIE
            assert scores == pytest.approx(logprobs[range(length), output].tolist(), abs=TIE)
        return engine.hits[-1]

    @torch.inference_mode()
    def _logits(self, tokens, items):
        x, blocks = (
            self.model.get_input_embeddings()(torch.tensor([tokens])),
            torch.full((1, len(tokens)), -1),
        )
        for number, item in enumerate(items):
            [(start, rows)] = item.runs
            x[0, start : start + rows] = embeddings(item.key, rows, x.shape[-1])
            blocks[0, start : start + rows] = number
        masks = self._make_masks(self.model.config, x, None, None, None, blocks)
        return self.model(inputs_embeds=x, attention_mask=masks, use_cache=False).logits[0]


@pytest.fixture(scope="module", params=["gemma3", "gemma4"])
def gemma(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gemma4":
        model = hybrids.build("gemma4-moe")
        return Gemma(model, modeling_gemma4.create_masks_for_vision_model, folder, in_full_layers=False)
    config = transformers.Gemma3TextConfig(
        **SIZES | {"vocab_size": 256},
        num_key_value_heads=1,
        head_dim=16,
        query_pre_attn_scalar=16,
        sliding_window=hybrids.WINDOW,
        num_hidden_layers=5,
        layer_types=hybrids.layer_types("wwfwf"),
        attn_implementation="eager",
    )
    model = hybrids.perturb(transformers.Gemma3ForCausalLM(config))
    return Gemma(model, modeling_gemma3.create_masks_for_vision_model, folder, in_full_layers=True)


@pytest.mark.parametrize("graphs", ["off", "on"])
def test_output_is_exact_wherever_images_lie(gemma, graphs):
    """Some are over the chunk and the window, some as short as a decoding row, and some end the prompt."""
    engine = gemma.engine(chunk_size=10, graphs=graphs)
    for seed, runs in enumerate([[(0, 3)], [(7, 30), (38, 2)], [(1, 4), (5, 9), (24, 4)]]):
        prompts = [random_tokens(sum(runs[-1]) + after, 10 * seed + after) for after in (0, 1, 14)]
        for _ in ("cold", "warm"):
            gemma.check(engine, prompts, runs, length=3)
    load = engine.scheduler.load()
    assert load.replayed_steps == load.steps * (graphs == "on")


def test_the_check_notices_a_causal_image(gemma):
    engine = gemma.engine()
    engine.runner._sees_images = [False, False]
    with pytest.raises(AssertionError):
        gemma.check(engine, [random_tokens(20, 0)], [(5, 12)])


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_second_question_hits_up_to_the_image_or_past_it(gemma, tier):
    engine, prompt, runs = gemma.engine(host_kv_memory="8MiB"), random_tokens(63, 1), [(22, 39)]

    def cached(tokens):
        for pool in ("full", "window") if tier == "host" else ():
            engine.evict("device", pool)
        hit = gemma.check(engine, [tokens], runs)
        return hit.device_tokens + hit.host_tokens

    assert cached(prompt) == 0
    assert cached([*prompt[:62], 1, 2, 3, 4]) == 20
    assert cached([*prompt[:62], 1, 2, 5]) == 64


@pytest.mark.parametrize(
    ("runs", "rebuilt_from", "hit"),
    [([(70, 21)], 60, 96), ([(41, 30), (81, 9)], 40, 96), ([(30, 9), (83, 15)], 44, 80)],
)
def test_a_window_is_rebuilt_exactly_across_images(gemma, runs, rebuilt_from, hit):
    engine, prompt = gemma.engine(chunk_size=8), random_tokens(100, 2)
    gemma.check(engine, [prompt], runs)
    engine.evict("device", "window")
    assert gemma.check(engine, [prompt], runs) == Hit(rebuilt_from, 0, rebuilt_tokens=hit - rebuilt_from)


def test_preempted_requests_compute_their_images_again(gemma):
    probe = gemma.engine().cache.layout
    window, full = 14 * probe.window_page_bytes, 44 * probe.full_page_bytes
    engine = gemma.engine(kv_memory=str(2 * window + full), window_memory=str(2 * window))
    gemma.check(engine, [random_tokens(30, seed) for seed in range(4)], [(3, 22)], length=40)
    assert engine.scheduler.load().preemptions > 0
