import os

import torch

from transom_encoder.cache import EmbeddingCache
from transom_encoder.settings import MediaSettings

NAME, ROWS = "ab" * 32, torch.ones(2, 4)


def test_what_a_killed_encoder_left_goes_at_the_next_start_but_a_running_ones_stays(tmp_path):
    def start():
        return EmbeddingCache(MediaSettings(embedding_cache=str(tmp_path)), 4, torch.float32)

    first = start()
    first.put(NAME, ROWS)
    second = start()
    assert torch.equal(second.get(NAME, 2), ROWS)
    second.close()
    assert list(tmp_path.rglob(NAME))
    os.close(first._users)  # all that a kill does
    assert start().get(NAME, 2) is None and not list(tmp_path.rglob(NAME))


def test_what_is_read_outlasts_what_is_not(tmp_path):
    settings = MediaSettings(embedding_cache=str(tmp_path), embedding_cache_size="16KiB")
    cache = EmbeddingCache(settings, 4, torch.float32)
    for name in [NAME, *(f"{number:064x}" for number in range(8))]:
        cache.put(name, ROWS)
        assert torch.equal(cache.get(NAME, 2), ROWS)
    assert cache.get(f"{0:064x}", 2) is None and cache.get(f"{7:064x}", 2) is not None
