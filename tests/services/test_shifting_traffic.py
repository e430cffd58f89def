"""With no flag that tunes the cache, memory passes from windows to full pages and back."""

from tests.seeded import small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import Server, cached, ids

TOKENS = 2


def test_short_prompts_then_long_ones_then_short_ones_all_hit(tmp_path):
    """Of 300 frames, short prompts need 160 for windows, and long ones 200 for full pages."""
    model = small_mimo.build_model(pattern=small_mimo.PADDED_PATTERN)
    frame = 5 * 3 * 2 * (48 + 32) * 4 * 8
    with Server(small_mimo.save(model, tmp_path), "--page-size=8", f"--kv-memory={300 * frame}") as server:
        for turn, (count, length) in enumerate([(54, 42), (4, 2002), (54, 42)]):
            prompts = [random_tokens(length, f"{turn} {number}") for number in range(count)]
            cold, _, warm = (server.complete_all(prompts, max_tokens=TOKENS) for _ in range(3))
            assert sum(map(cached, warm)) > 0.9 * count * length, turn
            assert [*map(ids, warm)] == [*map(ids, cold)]
            for prompt, response in list(zip(prompts, warm, strict=True))[::4]:
                assert_greedy(model, prompt, ids(response), TOKENS)
        server.wait_until_idle()
        assert server.log().count("KV memory: 300 frames of 5 full or 1 window pages") == 2
