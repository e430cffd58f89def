"""The share of conversations in Mooncake that still hit after its four holders restart, or one is killed.

python -m benchmarks.holders. Two prefillers and two decoders write conversations that share a system prompt.
A server that lends no memory and has seen none of them then sends each one's next turn.
"""

import argparse
import random
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx
import psutil
import torch
from tokenizers import Tokenizer, models
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM

from benchmarks.master import Master
from benchmarks.stack import Stack, free_port, wait_for

_VOCAB_SIZE, _PAGE_SIZE = 256, 8
_SYSTEM_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 48, 81, 24
_ROLES = ("prefill", "decode", "prefill", "decode")
_ENGINE = (f"--page-size={_PAGE_SIZE}", "--kv-memory=64MiB", "--max-context=1024", "--threads=1")


def write_model(folder: Path) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48, "v_head_dim": 32}
    sizes |= {
        "vocab_size": _VOCAB_SIZE,
        "num_hidden_layers": 4,
        "num_experts_per_tok": 1,
        "sliding_window": 17,
    }
    kinds = ["full_attention", *["sliding_attention"] * 3]
    torch.manual_seed(0)
    config = MiMoV2FlashConfig.from_dict(sizes | {"layer_types": kinds})
    MiMoV2FlashForCausalLM(config).save_pretrained(folder)
    words = {str(token): token for token in range(_VOCAB_SIZE)}
    Tokenizer(models.WordLevel(words, "0")).save(str(folder / "tokenizer.json"))


class Holders(ExitStack):
    def __init__(self, folder: Path, lent: str = "256MiB") -> None:
        super().__init__()
        self._model, self._rng = folder / "model", random.Random(0)
        self.log, self._master, self._lent = folder / "log", Master(), lent
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        write_model(self._model)
        with ExitStack() as stack:
            stack.enter_context(self._master.running())
            stack.callback(lambda: [self.kill(number) for number in range(len(self._processes))])
            flags = [*_ENGINE, self._master.flag]
            own = [*flags, f"--store-size={self._lent}", "--local-prefill-tokens=0"]
            ports, urls = [free_port() for _ in range(len(_ROLES) + 1)], []
            for role, port in zip(_ROLES, ports, strict=False):
                self._processes.append(self._start([role, str(self._model), f"--port={port}", *own]))
                urls.append(f"--{role}-url=http://127.0.0.1:{port}")
            self._processes.append(self._start(["router", str(self._model), f"--port={ports[-1]}", *urls]))
            router = httpx.Client(base_url=f"http://127.0.0.1:{ports[-1]}", timeout=120, trust_env=False)
            self._router = stack.enter_context(router)
            alone = "--store-size=0", "--prefill=0", "--local-prefill-tokens=1024"
            self._reader = stack.enter_context(Stack(self._model, *flags, *alone))
            self._await_idle()
            self.push(stack.pop_all())
        return self

    def converse(self, conversations: int) -> list[list[int]]:
        """Return each conversation so far, once it is in the store."""
        system = self._tokens(_SYSTEM_TOKENS)
        prompts = [system + self._tokens(_QUESTION_TOKENS) for _ in range(conversations)]

        def answered(prompt: list[int]) -> list[int]:
            return [*prompt, *_complete(self._router, prompt, _ANSWER_TOKENS)["choices"][0]["token_ids"]]

        with ThreadPoolExecutor(4) as threads:
            histories = list(threads.map(answered, prompts))
        self._await_idle()
        return histories

    def share_that_hits(self, histories: list[list[int]]) -> float:
        """A hit is all but the last two pages."""
        hits = 0
        for history in histories:
            usage = _complete(self._reader.http, history + self._tokens(3), 1)["usage"]
            hits += usage["prompt_tokens_details"]["cached_tokens"] >= len(history) - 2 * _PAGE_SIZE
        return hits / len(histories)

    def restart_in_turn(self) -> None:
        """Each stops before its successor starts, as in a rollout with no GPU to spare."""
        for number, process in enumerate(self._processes[: len(_ROLES)]):
            process.terminate()
            process.wait(60)
            self._processes[number] = self._start(process.args[3:])  # type: ignore[index, arg-type]
            self._await_idle()

    def kill(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            front = psutil.Process(self._processes[number].pid)
            for process in [*front.children(), front]:
                process.kill()
        self._processes[number].wait()

    def _start(self, arguments: list[str]) -> subprocess.Popen[bytes]:
        with self.log.open("a") as log:
            return subprocess.Popen([sys.executable, "-m", "transom_cli", *arguments], stdout=log, stderr=log)

    def _await_idle(self) -> None:
        pids = {process.pid for process in self._processes[: len(_ROLES)]}

        def is_idle() -> bool:
            with suppress(httpx.TransportError):
                ready = [w for w in self._router.get("/status").json()["workers"] if w["ready"]]
                busy = any(w["running"] or w["store"]["unwritten_pages"] for w in ready)
                return not busy and {w["pid"] for w in ready} == pids
            return False

        wait_for(is_idle, 180)

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(_VOCAB_SIZE), k=count)


def _complete(http: httpx.Client, prompt: list[int], tokens: int) -> Any:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    return http.post("/v1/completions", json=body | {"temperature": 0}).raise_for_status().json()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=96)
    parser.add_argument("--store-size", default="256MiB", help="what each holder lends")
    options = parser.parse_args()
    with (
        TemporaryDirectory() as scratch,
        Holders(Path(scratch), options.store_size) as holders,
    ):
        events: dict[str, Callable[[], None]] = {
            "a rolling restart": holders.restart_in_turn,
            "one kill": lambda: holders.kill(0),
        }
        for name, event in events.items():
            histories = holders.converse(options.conversations)
            event()
            print(f"After {name}, {holders.share_that_hits(histories):.0%} still hit", flush=True)


if __name__ == "__main__":
    main()
