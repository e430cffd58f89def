"""The engine against transformers: with the CPU kernels here, and with the Triton kernels on a GPU."""

import copy

import pytest
import torch

from tests.engine.local import LocalEngine
from tests.seeded import small_mimo
from tests.seeded.oracle import assert_greedy, output_logits, random_tokens, shortfalls
from transom.wire.messages import Hit, Sampling


@pytest.mark.parametrize("error", [-1, 1])
def test_the_small_mimo_notices_a_window_that_is_off_by_one(mimo_folder, error):
    prompt = random_tokens(60, seed=0)
    [output] = LocalEngine(mimo_folder).generate([prompt])
    with pytest.raises(AssertionError, match="below the best"):
        assert_greedy(small_mimo.build_model(small_mimo.WINDOW + error), prompt, output)


@pytest.mark.parametrize(("page_size", "chunk_size"), [(4, 7), (8, 48), (64, 512)])
def test_output_is_exact_around_page_and_window_edges(mimo, mimo_folder, page_size, chunk_size):
    engine = LocalEngine(mimo_folder, page_size=page_size, chunk_size=chunk_size, kv_memory="32MiB")
    prompts = [random_tokens(length, seed=length) for length in (1, 2, 15, 16, 17, 18, 63, 64, 65, 130)]
    for _ in ("cold", "warm"):
        for prompt, output in zip(prompts, engine.generate(prompts), strict=True):
            assert_greedy(mimo, prompt, output)
    assert Hit(129 // page_size * page_size, 0) in engine.hits


def test_a_hit_shrinks_to_the_last_whole_window(mimo, mimo_folder):
    engine, prompt = LocalEngine(mimo_folder), random_tokens(100, seed=1)
    [cold] = engine.generate([prompt])
    cache = engine.cache
    keys = list(cache.full.page_of)
    for key in keys[9:]:
        cache.retention.drop([key])
    for key in keys[9:]:
        if key in cache.window.page_of:
            cache.window.evict([cache.window.page_of[key]])

    assert engine.generate([prompt]) == [cold]
    assert engine.hits[-1] == Hit(device_tokens=72, window_lost_tokens=24)
    assert_greedy(mimo, prompt, cold)


def test_preempted_requests_give_the_same_output(mimo, mimo_folder):
    engine = LocalEngine(mimo_folder, kv_memory="1300KiB", window_memory="1MiB")
    prompts = [random_tokens(20 + seed, seed) for seed in range(8)]
    for prompt, output in zip(prompts, engine.generate(prompts), strict=True):
        assert_greedy(mimo, prompt, output)
    assert engine.scheduler.load().preemptions > 0


def test_sampled_output_depends_only_on_the_seed(mimo_folder):
    prompts = [random_tokens(20 + seed, seed) for seed in range(8)]
    samplings = [
        Sampling(64, temperature=0.9, top_p=0.9, seed=seed, repetition_penalty=1.3, frequency_penalty=0.5)
        for seed in range(8)
    ]
    crowded = LocalEngine(mimo_folder, kv_memory="1300KiB", window_memory="1MiB")
    together = crowded.generate(prompts, samplings)
    assert crowded.scheduler.load().preemptions > 0
    alone = LocalEngine(mimo_folder)
    assert [alone.generate([p], [s])[0] for p, s in zip(prompts, samplings, strict=True)] == together
    assert alone.generate(prompts[:1], samplings[1:2]) != together[:1]


def test_bfloat16_strays_no_further_than_transformers_does(mimo, mimo_folder):
    engine = LocalEngine(mimo_folder, dtype="bfloat16", page_size=16)
    rounded = copy.deepcopy(mimo).to(torch.bfloat16)
    prompts = [random_tokens(30 + 9 * seed, seed) for seed in range(16)]
    ours = theirs = 0.0
    for prompt, output in zip(prompts, engine.generate(prompts), strict=True):
        exact = output_logits(mimo, prompt, output)
        ours += shortfalls(exact, output).sum()
        theirs += shortfalls(exact, output_logits(rounded, prompt, output).argmax(dim=-1).tolist()).sum()
    assert ours <= 2 * theirs
