"""A router, a prefiller, a decoder and an encoder answer over HTTP, with NIXL between their processes."""

import io
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from base64 import b64encode
from typing import Any

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gpu.machine import Machine
from benchmarks.stack import Stack, wait_for
from transom.settings.engine import TICK_SECONDS

# Half of the GPU is left for the tests that run beside them.
_FLAGS = ("--graphs=on", "--drafting=always", "--local-prefill-tokens=0", "--gpu-share=0.5")
# In the interpreter, a step of this checkpoint takes many seconds.
_TOY_FLAGS = ("--device=cpu", "--kernels=cpu", "--dtype=bfloat16", "--threads=1")
_PROMPT_TOKENS, _OUTPUT_TOKENS = 1500, 64
_MOST_LOGPROB_ERROR = 0.06  # the median
_MOST_LOST_GIB = 12  # a prefiller's pools take about 15, and the jobs beside it come and go with less


def require(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(problem)


def ask(stack: Stack, path: str, **body: object) -> dict[str, Any]:
    body = {"model": stack.model, "temperature": 0, "ignore_eos": True, "return_token_ids": True} | body
    response = stack.http.post(f"/v1/{path}", json=body)
    require(response.is_success, f"{path} answered {response.status_code}: {response.text}")
    answer: dict[str, Any] = response.json()
    return answer


def check_text(machine: Machine, stack: Stack) -> None:
    """A decoder that scores a prompt computes all of it, which shows whether the KV it read is right."""
    prompt, outputs = random.Random(0).choices(range(256), k=_PROMPT_TOKENS), _OUTPUT_TOKENS
    cold, warm = (ask(stack, "completions", prompt=prompt, max_tokens=outputs, logprobs=0) for _ in range(2))
    [choice] = cold["choices"]
    scored = ask(
        stack, "completions", prompt=prompt + choice["token_ids"], max_tokens=0, echo=True, logprobs=0
    )
    pairs = zip(
        *(c["logprobs"]["token_logprobs"][-outputs:] for c in (choice, *scored["choices"])), strict=True
    )
    error = statistics.median(abs(ours - theirs) for ours, theirs in pairs)
    machine.record("hand-over", logprob_error=round(error, 5), cold=cold["kv_report"], warm=warm["kv_report"])
    require(cold["kv_report"]["transferred_bytes"], "no KV was handed over")
    require(error <= _MOST_LOGPROB_ERROR, "the KV that was handed over is not what the decoder computes")
    require(warm["usage"]["prompt_tokens_details"]["cached_tokens"], "the same prompt again hit no cache")


def check_media(machine: Machine, stack: Stack) -> None:
    rng, picture, sound = random.Random(0), io.BytesIO(), io.BytesIO()
    Image.frombytes("RGB", (96, 96), rng.randbytes(96 * 96 * 3)).save(picture, "PNG")
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(rng.randbytes(16_000))
    urls = [
        f"data:application/octet-stream;base64,{b64encode(f.getvalue()).decode()}" for f in (picture, sound)
    ]
    content = [
        {"type": "image_url", "image_url": {"url": urls[0]}},
        {"type": "input_audio", "input_audio": {"data": urls[1]}},
    ]
    answer = ask(stack, "chat/completions", messages=[{"role": "user", "content": content}], max_tokens=1)
    details = answer["usage"]["prompt_tokens_details"]
    machine.record("media", **details)
    require(details["image_tokens"] and details["audio_tokens"], "the picture or the sound became no tokens")


def check_workers(machine: Machine, stack: Stack) -> None:
    for worker in stack.workers("prefill") + stack.workers("decode"):
        families = text_string_to_metric_families(stack.http.get(f"{worker['url']}/metrics").text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        steps, replayed = values["transom_steps_total"], values["transom_replayed_steps_total"]
        transports = worker["transports"]
        machine.record("worker", role=worker["role"], steps=steps, replayed=replayed, transports=transports)
        require(replayed, f"the {worker['role']} worker replayed no step")
        named = transports and all(way["name"] != "unknown" for way in transports)
        require(named, f"the {worker['role']} worker names no transport")
        slow = [way for way in transports if way["memory"] == "gpu" and "tcp" in way["name"]]
        require(not slow, f"the {worker['role']} worker reads a GPU's memory by TCP")
    require("restarting it" not in stack.log(), "a service died on the way")


def check_restart(machine: Machine, stack: Stack) -> None:
    """If the decoder still has a dead prefiller's pools mapped, the next one takes as much again."""
    [old], free_before = stack.workers("prefill"), machine.memory().get("free_gib", 0)
    os.kill(old["pid"], signal.SIGKILL)
    wait_for(lambda: any(new["ready"] and new["id"] != old["id"] for new in stack.workers("prefill")), 120)
    lost = free_before - machine.memory().get("free_gib", 0)
    report = ask(stack, "completions", prompt=[1] * _PROMPT_TOKENS, max_tokens=1)["kv_report"]
    machine.record("restart", lost_gib=round(lost, 2), transferred_bytes=report["transferred_bytes"])
    require(report["transferred_bytes"], "the restarted prefiller handed nothing over")
    require(lost < _MOST_LOST_GIB, "the dead prefiller's GPU memory did not come back")


def main() -> None:
    machine, _ = Machine.from_command_line()
    flags = _FLAGS + _TOY_FLAGS * machine.toy
    variables = os.environ | {
        "UCX_PROTO_INFO": "y",
        "TRANSOM_STORE": "none",
        "TRANSOM_EMBEDDING_CACHE_SIZE": "0",
    }
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "transom_cli", "checkpoint", folder], check=True)
        with Stack(folder, *flags, env=variables) as stack:
            check_text(machine, stack)
            check_media(machine, stack)
            time.sleep(2 * TICK_SECONDS)  # for the workers' next reports
            check_workers(machine, stack)
            check_restart(machine, stack)
            print(stack.log())


if __name__ == "__main__":
    main()
