"""How far bfloat16 moves SmolLM2's predictions from float32's.

python -m benchmarks.drift. Both score the same text, the licence, so that one changed token changes no other.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

from benchmarks.stack import Stack
from transom_cli.main import DEFAULT_MODEL


def score(dtype: str) -> dict[str, Any]:
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    body = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 1}
    with Stack(DEFAULT_MODEL, "--device=cpu", f"--dtype={dtype}", "--store=none") as stack:
        answer = stack.http.post("/v1/completions", json=body).raise_for_status().json()
    return {name: values[1:] for name, values in answer["choices"][0]["logprobs"].items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    both = score("float32"), score("bfloat16")
    best = [[max(top, key=top.get) for top in scores["top_logprobs"]] for scores in both]
    exact, narrow = (scores["token_logprobs"] for scores in both)
    same = statistics.mean(a == b for a, b in zip(*best, strict=True))
    changes = [abs(a - b) for a, b in zip(exact, narrow, strict=True)]
    print(f"{len(exact)} tokens; the likeliest next token is the same at {same:.1%}")
    print(f"change in log probability: mean {statistics.mean(changes):.3f}, largest {max(changes):.2f}")
    print("perplexity: {:.3f} and {:.3f}".format(*(math.exp(-statistics.mean(s)) for s in (exact, narrow))))


if __name__ == "__main__":
    main()
