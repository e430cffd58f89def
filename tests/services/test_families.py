"""Through all services, with workers of unequal sizes, the newer families give transformers' tokens."""

import psutil
import pytest

from tests.seeded import hybrids, published_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import SMALL, Server, cached, ids
from transom.families import read_spec
from transom.kv.layout import KVLayout

pytestmark = pytest.mark.long
PAGE, TOKENS = 8, 16
FLAGS = (*SMALL, "--kv-memory=64MiB", "--host-kv-memory=0", "--max-running=4", "--max-context=1024")
# Between them they split each kind of weights, and spread each kind of experts.
SIZES = {
    "qwen3-moe fp8": "--prefill-tp=2",
    "gpt-oss mxfp4": "--prefill-tp=2",
    "gemma4-small int4": "--prefill-tp=2",
    "gemma4-moe": "--prefill-dp=2 --graphs=on",
    "muse-glimmer": "--prefill-tp=2",
    "mimo-v2.6": "--prefill-tp=2",
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SIZES])
def test_cold_warm_at_a_branch_and_after_a_kill(name, tmp_path):
    folder, model = (
        published_mimo.build("v2.6", tmp_path) if "mimo" in name else hybrids.publish(name, tmp_path)
    )
    prompt, layout = random_tokens(203, seed=0), KVLayout.of(read_spec(folder), PAGE, 4)

    def ask(tokens):
        response = server.complete(tokens, TOKENS)
        assert_greedy(model, tokens, ids(response), TOKENS)
        assert response.kv_report["prefill_worker"]
        return response

    with Server(folder, *FLAGS, *SIZES[name].split()) as server:
        cold = ask(prompt)
        assert cached(cold) == 0
        if "mimo" not in name:  # its draft layers travel too
            window = (layout.window_pages + 1) * layout.window_page_bytes
            assert cold.kv_report["transferred_bytes"] == 26 * layout.full_page_bytes + window
        assert cached(ask(prompt)) >= 192

        branch = ask(prompt[:165] + random_tokens(30, seed=1))
        assert cached(branch) > 0 and cached(branch) + branch.kv_report["rebuilt_tokens"] == 160

        decoder = psutil.Process(server.workers("decode")[0]["pid"])
        stream = server.complete(prompt, 800, stream=True, stream_options={"include_usage": True})
        first = next(stream)
        decoder.kill()
        *chunks, last = [first, *stream]
        assert_greedy(model, prompt, [token for chunk in chunks for token in ids(chunk)], 800)
        assert last.kv_report["migrations"] == 1
        server.wait_until_idle()
        assert "Traceback" not in server.log()
