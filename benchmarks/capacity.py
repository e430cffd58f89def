"""How many requests a decoder's allocator admits, beside one that stores every layer in full.

Only pages are counted, so this needs no weights and no GPU: python -m benchmarks.capacity
"""

from dataclasses import replace
from itertools import count

from transom.engine.config import EngineConfig
from transom.kv.cache import KVCache
from transom.kv.frames import size_arena
from transom.kv.layout import KVLayout
from transom.kv.match import Match
from transom.spec import parse_spec

MEMORY = 400 << 30
_PRO_FULL_LAYERS = (0, 7, 15, 23, 31, 39, 47, 55, 62, 69)
MIMO_V25_PRO = parse_spec(
    {
        "model_type": "mimo_v2",
        "vocab_size": 152_576,
        "hidden_size": 6144,
        "max_position_embeddings": 1_048_576,
        "num_hidden_layers": 70,
        "hybrid_layer_pattern": [int(layer not in _PRO_FULL_LAYERS) for layer in range(70)],
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "swa_num_key_value_heads": 8,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window_size": 128,
    }
)
HYBRID = KVLayout.of(MIMO_V25_PRO, EngineConfig.page_size, value_bytes=2)
ALL_FULL = replace(
    HYBRID,
    window=None,
    full_page_bytes=HYBRID.full_page_bytes + HYBRID.window_page_bytes,
    window_page_bytes=0,
)


def admitted(layout: KVLayout, context: int, max_running: int = EngineConfig.max_running) -> int:
    """Hand over distinct requests of `context` tokens until one is refused."""
    sizes = size_arena(layout, MEMORY)
    cache = KVCache(layout, sizes)
    return next(
        running
        for running in count()
        if running == max_running
        or not cache.open(
            [], Match(0, 0), position=context - 1, tokens=context, limit=context, headroom=running
        )
    )


def main() -> None:
    print("MiMo-V2.5-Pro, bfloat16, 400 GiB of KV memory")
    print(f"{'context':>8} {'--max-running':>14} {'two pools':>10} {'all full':>9} {'ratio':>6}")
    default = EngineConfig.max_running
    for context, max_running in [(2048, default), (2048, 2560), (32_768, default), (262_144, default)]:
        ours, theirs = admitted(HYBRID, context, max_running), admitted(ALL_FULL, context, max_running)
        print(f"{context:>8} {max_running:>14} {ours:>10} {theirs:>9} {ours / theirs:>6.2f}")


if __name__ == "__main__":
    main()
