"""Conversations in a simulated fleet, where one window is as large as 10,240 tokens of full KV."""

import pytest

from benchmarks.turns import SETUPS, simulate
from transom.families import parse_spec
from transom.kv.layout import KVLayout
from transom_cli.plan.settings import FleetSettings

# The shape of Gemma 4 31B.
SPEC = parse_spec(
    {
        "model_type": "gemma4_text",
        "num_hidden_layers": 60,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
        "sliding_window": 1024,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "num_global_key_value_heads": 4,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "hidden_size_per_layer_input": 0,
        "vocab_size": 1 << 18,
        "max_position_embeddings": 1 << 18,
    }
)


def kept(setup, context, occupancy):
    summary = simulate(SPEC, FleetSettings(), 64, (SETUPS[setup], context, occupancy))
    assert summary["failed"] == 0
    return summary["kept"]


def test_a_window_takes_800_mib():
    layout = KVLayout.of(SPEC, 64, value_bytes=2)
    assert layout.window_pages * layout.window_page_bytes == 800 << 20 == 160 * layout.full_page_bytes


@pytest.mark.parametrize(
    ("setup", "context"),
    [("plain", 2000), ("plain", 35_000), ("rewritten", 2000), ("system", 10_000)],
)
def test_conversations_keep_their_hits_in_nine_tenths_of_memory(setup, context):
    assert kept(setup, context, 0.9) > 0.95


@pytest.mark.parametrize("occupancy", [0.97, 1.5])
def test_hits_fall_with_the_room_and_not_at_once(occupancy):
    """Just past full, eviction by age would drop each conversation right before its turn."""
    assert kept("plain", 10_000, occupancy) > 0.75 / occupancy


@pytest.mark.long
@pytest.mark.parametrize("occupancy", [0.9, 1.1, 1.5])
def test_host_memory_fills_and_overflows_as_the_device_does(occupancy):
    assert kept("host", 10_000, occupancy) > (0.95 if occupancy < 1 else 0.75 / occupancy)
