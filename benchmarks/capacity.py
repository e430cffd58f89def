"""How many requests a decoder's allocator admits, beside one that stores every layer in full.

Only pages are counted, so this needs no weights and no GPU: python -m benchmarks.capacity
"""

from dataclasses import replace
from itertools import product

from transom.engine.share import fullest_layout
from transom.families import parse_spec
from transom.kv.cache import KVCache
from transom.kv.layout import KVLayout
from transom.kv.match import Match
from transom.settings.engine import DEFAULT_CHUNK_SIZES, MOST_DRAFTS, EngineConfig
from transom.settings.sizing import size_scheduler
from transom_decode import DECODE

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
RANKS = 8


def admitted(context: int, *, drafts: int = 0, all_full: bool = False) -> tuple[int, int]:
    """Hand over distinct requests of `context` tokens until one is refused. Return how many, and the default
    of --max-running, which is the same rule for both ways of storing."""
    spec, config = MIMO_V25_PRO.with_drafts(drafts), EngineConfig()
    layout = fullest_layout(spec, RANKS, config.page_size, value_bytes=2)
    if all_full:
        every_layer = layout.full_page_bytes + layout.window_page_bytes
        layout = replace(layout, window=None, full_page_bytes=every_layer, window_page_bytes=0)
    sizes, limits = size_scheduler(
        spec, layout, DECODE, config, MEMORY, DEFAULT_CHUNK_SIZES["cuda"], ranks=RANKS
    )
    cache, position = KVCache(layout, sizes), layout.prefilled(context)
    for running in range(limits.max_running):
        if not cache.open(
            [], Match(0, 0), position=position, tokens=context, limit=context, headroom=running
        ):
            return running, limits.max_running
    return limits.max_running, limits.max_running


def main() -> None:
    print(f"MiMo-V2.5-Pro, bfloat16, --tp {RANKS}, 400 GiB of KV memory")
    print(f"{'context':>8} {'MTP':>4} {'--max-running':>14} {'admitted':>9} {'all full':>9} {'ratio':>6}")
    for drafts, context in product((0, MOST_DRAFTS), (2048, 32_768, 262_144)):
        ours, max_running = admitted(context, drafts=drafts)
        theirs, _ = admitted(context, drafts=drafts, all_full=True)
        print(f"{context:>8} {drafts:>4} {max_running:>14} {ours:>9} {theirs:>9} {ours / theirs:>6.2f}")


if __name__ == "__main__":
    main()
