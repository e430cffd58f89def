"""How far bfloat16, int8 weights and llama.cpp's Q8_0 move SmolLM2's predictions from float32's.

python -m benchmarks.drift [--llama-cpp CHECKOUT] [--text FILE]. All read the same text, so that one changed
token changes no other, and all are compared over the whole vocabulary with Transom's float32.
"""

import argparse
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from tokenizers import Tokenizer
from torch import Tensor

from transom.engine.build import build_engine
from transom.hub import fetch_model
from transom.models.pieces import Head
from transom.settings.engine import EngineConfig
from transom.wire.work import NO_PAGES, Row, Scoring, Step
from transom_cli.main import DEFAULT_MODEL
from transom_decode import DECODE

# llama-perplexity scores the second half of each passage, so passages overlap by half.
CONTEXT, FIRST_SCORED, MOST_PASSAGES = 512, 256, 16
MODES = {
    "--dtype bfloat16": {"dtype": "bfloat16"},
    "--weight-dtype int8": {"weight_dtype": "int8"},
    "both": {"dtype": "bfloat16", "weight_dtype": "int8"},
}


class Drift(NamedTuple):
    divergence: float
    error: float  # of that mean
    same_best: float
    perplexity: float


def log_probabilities(folder: Path, passages: Tensor, **flags: Any) -> Tensor:
    """[passages, scored tokens, vocabulary]"""
    config = EngineConfig(device="cpu", kv_memory="64MiB", max_context=CONTEXT + 1, **flags)
    runner, lines = build_engine(folder, DECODE, config).runner, []
    head = runner.model.head

    def noting_head(states: Tensor) -> Tensor:
        lines.append((logits := head(states)).log_softmax(dim=-1))
        return logits

    runner.model, pages = (
        replace(runner.model, head=cast(Head, noting_head)),
        (0, range(CONTEXT // config.page_size)),
    )
    for tokens in passages.tolist():
        scoring = Scoring(FIRST_SCORED, tokens[FIRST_SCORED + 1 :], 0)
        row = Row(0, 0, tokens, pages, NO_PAGES, 0, 0, None, CONTEXT, None, scoring=scoring)
        runner.launch(Step([row], drafting=False))()
    return torch.cat(lines).view(len(passages), CONTEXT - FIRST_SCORED - 1, -1)


def compare(exact: Tensor, other: Tensor, passages: Tensor) -> Drift:
    divergences = torch.cat([(p.exp() * (p - q)).sum(dim=-1) for p, q in zip(exact, other, strict=True)])
    return Drift(
        divergences.mean().item(),
        divergences.std().item() / len(divergences) ** 0.5,
        (exact.argmax(dim=-1) == other.argmax(dim=-1)).float().mean().item(),
        other.gather(2, passages[:, FIRST_SCORED + 1 :, None]).mean().neg().exp().item(),
    )


def write_reference(path: Path, exact: Tensor, passages: Tensor) -> None:
    """As llama-perplexity reads it: a line is a step, a floor, and each token's steps above that floor."""
    assert exact.shape[-1] % 2 == 0
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("=3i", CONTEXT, exact.shape[-1], len(passages)))
        file.write(passages.int().numpy().tobytes())
        for line in exact.flatten(0, 1).numpy():
            step, floor = 16 / 65535, line.max() - 16
            file.write(struct.pack("=2f", step, floor))
            file.write(((line - floor) / step).round().clip(0, 65535).astype("uint16").tobytes())


def q8_0_drift(checkout: Path, folder: Path, exact: Tensor, passages: Tensor) -> Drift:
    with tempfile.TemporaryDirectory() as scratch:
        python = own if (own := checkout / ".venv/bin/python").exists() else sys.executable
        weights, reference = Path(scratch, "q8_0.gguf"), Path(scratch, "reference")
        _run(
            python,
            checkout / "convert_hf_to_gguf.py",
            folder,
            f"--outfile={weights}",
            "--outtype=q8_0",
        )
        write_reference(reference, exact, passages)
        report = _run(
            *(checkout / "build/bin/llama-perplexity", "--offline", "--model", weights),
            *("--ctx-size", CONTEXT, "--kl-divergence", "--kl-divergence-base", reference),
        )
    divergence, error, same, perplexity = (
        float(re.findall(pattern, report)[-1])
        for pattern in (
            r"Mean +KLD: +(\S+)",
            r"Mean +KLD:.*± +(\S+)",
            r"Same top p: +(\S+)",
            r"Mean PPL\(Q\) +: +(\S+)",
        )
    )
    return Drift(divergence, error, same / 100, perplexity)


def _run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def show(name: str, drift: Drift) -> None:
    divergence = f"{drift.divergence:.5f} ± {drift.error:.5f}"
    print(f"{name:<22}{divergence:>20}{drift.same_best:>18.1%}{drift.perplexity:>12.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="a checkout with llama-perplexity built in build/")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    options, folder = parser.parse_args(), fetch_model(DEFAULT_MODEL, weights=True)
    if options.llama_cpp and not (options.llama_cpp / "build/bin/llama-perplexity").exists():
        parser.error(f"{options.llama_cpp} has no build/bin/llama-perplexity")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(options.text.read_text()).ids
    if len(tokens) < CONTEXT:
        parser.error(f"--text needs at least {CONTEXT} tokens, and has {len(tokens)}")
    passages = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT - FIRST_SCORED)[:MOST_PASSAGES]
    exact = log_probabilities(folder, passages)
    print(
        f"{f'{exact.shape[:2].numel()} tokens':<22}{'KL divergence':>20}{'same best token':>18}  perplexity"
    )
    show("float32", compare(exact, exact, passages))
    for name, flags in MODES.items():
        show(name, compare(exact, log_probabilities(folder, passages, **flags), passages))
    if options.llama_cpp:
        show("llama.cpp, Q8_0", q8_0_drift(options.llama_cpp, folder, exact, passages))


if __name__ == "__main__":
    main()
