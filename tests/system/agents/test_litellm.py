"""LiteLLM falls back to a larger model only on an error that it knows for an overflow."""

import subprocess

from tests.system.agents.agents import INSTALLED, KEY
from tests.system.agents.puppet import CONTEXT

PROGRAM = """
import sys
import litellm

url, key, context = sys.argv[1:]
messages = [{"role": "user", "content": "7" * int(context)}]
for api, base in (("openai", f"{url}/v1"), ("anthropic", url), ("responses", f"{url}/v1")):
    for stream in (False, True):
        options = {"api_base": base, "api_key": key, "stream": stream}
        try:
            if api == "responses":
                list(litellm.responses(model="openai/other", input=messages, **options))
            else:
                list(litellm.completion(model=f"{api}/other", messages=messages, **options))
        except Exception as error:
            print("raised", api, stream, type(error).__name__)
"""


def test_litellm_knows_an_overflow_in_each_api(server, tmp_path):
    result = subprocess.run(
        [INSTALLED / "litellm/bin/python", "-c", PROGRAM, server.url, KEY, str(CONTEXT)],
        env={"HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert [line for line in result.stdout.splitlines() if line.startswith("raised")] == [
        f"raised {api} {stream} ContextWindowExceededError"
        for api in ("openai", "anthropic", "responses")
        for stream in (False, True)
    ], result.stderr
