"""Names for pages. A key covers its page's tokens and, through its parent, everything before them."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

_KEY_BYTES = 16


def root_key(kv_format: str, salt: str) -> bytes:
    """The parent of a prompt's first page. `kv_format` names the weights, the dtype and the page size."""
    return sha256(sha256(kv_format.encode()).digest() + salt.encode()).digest()[:_KEY_BYTES]


def page_keys(parent: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the whole pages in `tokens`."""
    packed = array("I", tokens)
    keys = []
    for end in range(page_size, len(packed) + 1, page_size):
        parent = sha256(parent + packed[end - page_size : end].tobytes()).digest()[:_KEY_BYTES]
        keys.append(parent)
    return keys
