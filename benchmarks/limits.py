"""How long the router takes to refuse input just past each limit, and how it bears floods of large bodies.

python -m benchmarks.limits [refusals | floods]. It fails if, beside a flood, /health or a small request takes
over 2 s, or the router takes more memory than the chart requests for it.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from benchmarks.floods import FLOODS, measure
from benchmarks.stack import Stack
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

_VALUES, _MOST_SECONDS = Path(__file__).parents[1] / "charts/transom/values.yaml", 2
_TURN = {"role": "user", "content": "Hi"}
_DOUBLINGS = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)}


def _chat(**fields: Any) -> dict[str, Any]:
    return {"messages": [_TURN], "max_tokens": 1} | fields


def _schema(schema: Any) -> dict[str, Any]:
    return _chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def _nested(levels: int) -> Any:
    return reduce(lambda inner, _: {"items": inner}, range(levels), dict[str, Any]())


def _tools(count: int, description: str) -> dict[str, Any]:
    return _chat(tools=[{"function": {"name": f"t{i}", "description": description}} for i in range(count)])


# A request, and what its refusal must say.
PAST_LIMITS: dict[str, tuple[Callable[[], dict[str, Any]], str]] = {
    "body": (lambda: _chat(user="x" * (64 << 20)), "MiB"),
    "nesting": (lambda: _chat(metadata=_nested(201)), "200 levels"),
    "messages": (lambda: _chat(messages=[_TURN] * 32_769), "32768"),
    "parts and calls": (lambda: _chat(messages=[_TURN | {"tool_calls": [{}] * 300_000}]), "65536"),
    "references": (
        lambda: _chat(
            tools=[{"function": {"name": "t", "parameters": {"$ref": "#/$defs/0", "$defs": _DOUBLINGS}}}]
        ),
        "500000 keywords",
    ),
    "context": (lambda: _chat(messages=[{"role": "user", "content": "x" * (1 << 20)}]), "context"),
    "tools": (lambda: _tools(2049, ""), "2048 tools"),
    "size of tools": (lambda: _tools(1024, "x" * 4096), "4 MiB"),
    "size of a schema": (lambda: _schema({"enum": [f"{i:010}" for i in range(81_000)]}), "1 MiB"),
    "depth of a schema": (lambda: _schema(_nested(64)), "64 levels"),
    "time to compile": (lambda: _schema({"properties": {f"p{i}": {} for i in range(7000)}}), "0.75 s"),
    "stop strings": (lambda: _chat(stop=["x"] * 65), "64 items"),
    "a stop string": (lambda: _chat(stop="x" * 1025), "1024 characters"),
    "n": (lambda: _chat(n=129), "128"),
    "logit_bias": (lambda: _chat(logit_bias=dict.fromkeys(map(str, range(1025)), 1)), "1024 items"),
    "top_logprobs": (lambda: _chat(logprobs=True, top_logprobs=21), "20"),
}


def _time_refusals(stack: Stack) -> None:
    for name, (build, cause) in PAST_LIMITS.items():
        body, began = json.dumps(build()).encode(), time.perf_counter()
        response = stack.http.post("/v1/chat/completions", content=body)
        assert cause in response.text, response.text
        print(f"{name:20} {response.status_code} {time.perf_counter() - began:6.3f} s")


def _bears_floods(stack: Stack) -> bool:
    requested = yaml.safe_load(_VALUES.read_text())["router"]["resources"]["requests"]["memory"]
    most_bytes, is_borne = int(requested[:-2]) << {"Mi": 20, "Gi": 30}[requested[-2:]], True
    print(f"{'Flood':20}  /health  request  stream gap  router, of {requested}    lasted  statuses")
    for name, flood in FLOODS.items():
        effect = measure(stack, flood)
        print(
            f"{name:20} {effect.health_seconds:6.2f} s {effect.request_seconds:6.2f} s",
            f"{effect.stream_gap_seconds:9.2f} s {effect.router_bytes >> 20:13} MiB",
            f"{effect.seconds:7.1f} s  {dict(effect.statuses)}",
            flush=True,
        )
        is_borne &= max(effect.health_seconds, effect.request_seconds) <= _MOST_SECONDS
        is_borne &= effect.router_bytes <= most_bytes and set(effect.statuses) <= {"400", "left"}
    return is_borne


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["refusals", "floods"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), CheckpointSettings())
        with Stack(folder, "--encoder=0", "--device=cpu", "--store=none", "--max-context=131072") as stack:
            # It also starts the process that checks schemas, whose memory counts.
            stack.http.post("/v1/chat/completions", json=_schema({})).raise_for_status()
            if only != "floods":
                _time_refusals(stack)
            is_borne = only == "refusals" or _bears_floods(stack)
    sys.exit(None if is_borne else "A flood delayed other requests or took too much memory.")


if __name__ == "__main__":
    main()
