"""Real KV that went to host memory and back, and windows that were rebuilt."""

import pytest
import torch
from transformers import GPTNeoConfig, GPTNeoForCausalLM

from tests.engine.local import LocalEngine
from tests.seeded import hybrids, small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.kv.layout import KVLayout
from transom.wire.messages import Hit, Sampling


@pytest.mark.parametrize("length", [200, 201, 202])
def test_output_is_exact_from_host_memory_and_from_a_mix(mimo, mimo_folder, length):
    engine, prompt = LocalEngine(mimo_folder, host_kv_memory="16MiB"), random_tokens(length, seed=0)
    [cold], hit = engine.generate([prompt]), (length - 1) // 8 * 8
    assert_greedy(mimo, prompt, cold)
    for lost, expected in [
        ([("device", "full"), ("device", "window")], Hit(0, 0, host_tokens=hit)),
        ([("device", "window")], Hit(hit, 0)),
        ([("device", "full", slice(0, None, 3))], None),
        ([("device", "full"), ("device", "window"), ("host", "window")], Hit(0, 0, hit - 48, 0, 48)),
    ]:
        for place in lost:
            engine.evict(*place)
        assert engine.generate([prompt]) == [cold]
        found = engine.hits[-1]
        assert found == expected if expected else found.device_tokens == hit - found.host_tokens < hit


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-dense", "gemma4-small", "muse-glimmer"])
def test_each_hybrid_is_exact_from_host_memory_and_after_a_rebuild(name, tmp_path):
    folder, model = hybrids.publish(name, tmp_path)
    assert_exact_from_host_memory_and_after_a_rebuild(folder, model, most_rebuilt=56)


def test_gpt_neo_is_exact_from_host_memory_and_after_a_rebuild(tmp_path):
    """Its positions are learned, and its last layer has a window."""
    layers = {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 12}
    torch.manual_seed(0)
    config = GPTNeoConfig(**layers, vocab_size=256, hidden_size=64, num_heads=4, initializer_range=0.2)
    (model := GPTNeoForCausalLM(config).eval()).save_pretrained(tmp_path)
    assert_exact_from_host_memory_and_after_a_rebuild(tmp_path, model, most_rebuilt=48)


def assert_exact_from_host_memory_and_after_a_rebuild(folder, model, most_rebuilt):
    engine, prompt = LocalEngine(folder, host_kv_memory="16MiB"), random_tokens(201, seed=0)
    [cold] = engine.generate([prompt])
    assert_greedy(model, prompt, cold)
    for pool in ("full", "window"):
        engine.evict("device", pool)
    assert engine.generate([prompt]) == [cold] and engine.hits[-1].host_tokens == 200
    for tier in ("device", "host"):
        engine.evict(tier, "window")
    assert engine.generate([prompt]) == [cold] and 0 < engine.hits[-1].rebuilt_tokens <= most_rebuilt


@pytest.mark.parametrize(("pages_short", "exact"), [(0, True), (1, False)])
def test_a_rebuilt_window_equals_the_lost_one_and_a_shorter_replay_does_not(
    tmp_path, monkeypatch, pages_short, exact
):
    """Three window layers with a window of 9: few enough that too short a replay shows."""
    folder = small_mimo.save(small_mimo.build_model(window=9), tmp_path)
    engine, prompt = LocalEngine(folder, page_size=4, chunk_size=10), random_tokens(101, seed=0)
    cache, pools = engine.cache, engine.runner.pools
    assert cache.layout.replay_pages == 6
    monkeypatch.setattr(KVLayout, "replay_pages", 6 - pages_short)

    def kv():
        engine.generate([prompt], [Sampling(1)])
        keys = list(cache.full.page_of)
        window = pools["window"][[cache.window.page_of[key] for key in keys[-2:]]]
        return pools["full"][list(cache.full.page_of.values())], window

    full, window = kv()
    engine.evict("device", "window")
    full_after, rebuilt = kv()
    assert engine.hits[-1].rebuilt_tokens == 24 - 4 * pages_short and torch.equal(full_after, full)
    assert torch.allclose(rebuilt, window, atol=1e-4) == exact
