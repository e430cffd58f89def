"""Time to first token at 32K: cold, from host memory, from a store, and with a rebuilt window.

python -m benchmarks.tiers [--store mooncake://HOST:PORT]. The model is a narrow, seeded MiMo with V2.5's 48
layers and window. Requests go through HTTP and all services, and the decoder never has their prefix.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM

from benchmarks.stack import Stack, wait_for
from transom.families import read_spec
from transom.kv.layout import KVLayout

PROMPT_TOKENS = 32 << 10
_FULL_LAYERS = (0, 5, 11, 17, 23, 29, 35, 41, 47)
_VOCAB_SIZE = 256


def write_model(folder: Path) -> None:
    kinds = ["full_attention" if layer in _FULL_LAYERS else "sliding_attention" for layer in range(48)]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64, "n_routed_experts": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 48, "v_head_dim": 32}
    sizes |= {"vocab_size": _VOCAB_SIZE, "num_hidden_layers": 48, "num_experts_per_tok": 2}
    sizes |= {"sliding_window": 129, "max_position_embeddings": 4 * PROMPT_TOKENS}
    torch.manual_seed(0)
    MiMoV2FlashForCausalLM(MiMoV2FlashConfig.from_dict(sizes | {"layer_types": kinds})).save_pretrained(
        folder
    )
    words = {str(token): token for token in range(_VOCAB_SIZE)}
    Tokenizer(models.WordLevel(words, "0")).save(str(folder / "tokenizer.json"))


def ask(stack: Stack, prompt: list[int]) -> tuple[float, dict[str, int]]:
    began = time.perf_counter()
    response = stack.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}, timeout=900)
    seconds = time.perf_counter() - began
    wait_for(lambda: not any((w["store"] or {}).get("unwritten_pages") for w in stack.workers()))
    return seconds, response.raise_for_status().json()["kv_report"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="by default, a temporary directory")
    options = parser.parse_args()
    rng, seconds = random.Random(0), defaultdict[str, list[float]](list)
    first, second = (rng.choices(range(_VOCAB_SIZE), k=PROMPT_TOKENS + 1) for _ in range(2))

    with TemporaryDirectory() as scratch:
        write_model(model := Path(scratch, "model"))
        layout = KVLayout.of(read_spec(model), 64, 4)
        replay = layout.replay_pages * layout.page_size

        def serve(*flags: str) -> Stack:
            """The device holds one prompt."""
            memory = (
                6 * layout.window_page_bytes + (layout.pages_for(PROMPT_TOKENS) + 8) * layout.full_page_bytes
            )
            return Stack(model, f"--kv-memory={memory}", "--local-prefill-tokens=0", *flags)

        def measure(name: str, stack: Stack, prompt: list[int], **expected: int) -> None:
            taken, report = ask(stack, prompt)
            assert all(report[f"{kind}_tokens"] >= least for kind, least in expected.items()), (name, report)
            seconds[name].append(taken)

        store, nearly_all = f"--store={options.store or Path(scratch, 'store')}", PROMPT_TOKENS - 2048
        with serve("--store=none") as plain:
            measure("cold", plain, first)
        with serve(store, "--host-kv-memory=1GiB", "--store-size=1GiB") as holder:
            for prompt in (first, second):
                measure("cold, saving", holder, prompt)
            for prompt in (first, second) * 2:
                measure("host memory", holder, prompt, host=nearly_all)
            with serve(store, "--store-size=0" if "://" in store else "--store-size=1GiB") as newcomer:
                for prompt in (first, second) * 2:
                    measure("store", newcomer, prompt, store=nearly_all)
            # No window was kept at these points, which lie more than a replay from any that was.
            for prompt in (first, second):
                branch = [*prompt[: PROMPT_TOKENS - 512], *rng.choices(range(_VOCAB_SIZE), k=1)]
                measure("rebuild", holder, branch, rebuilt=replay)

    cold = statistics.median(seconds["cold"])
    for name, values in seconds.items():
        median = statistics.median(values)
        print(f"{name:12} {median:7.2f} s  ({min(values):.2f} to {max(values):.2f})  {cold / median:6.1f} x")


if __name__ == "__main__":
    main()
