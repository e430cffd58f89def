"""Names for pages. A key covers its page's tokens and media and, through its parent, all before them."""

from array import array
from collections.abc import Iterable, Mapping
from hashlib import sha256

TOKEN_BYTES = 4
_KEY_BYTES = 16
_NO_MARKS: Mapping[int, bytes] = {}


def root_key(kv_format: str, salt: str) -> bytes:
    """The parent of a prompt's first page. `kv_format` names the weights, the dtype and the page size."""
    return sha256(sha256(kv_format.encode()).digest() + salt.encode()).digest()[:_KEY_BYTES]


def page_keys(
    parent: bytes, tokens: bytes, page_size: int, marks: Mapping[int, bytes] = _NO_MARKS, first_page: int = 0
) -> list[bytes]:
    """The keys of the whole pages in the packed `tokens`."""
    page_bytes = page_size * TOKEN_BYTES
    keys = []
    for page, end in enumerate(range(page_bytes, len(tokens) + 1, page_bytes), first_page):
        parent = sha256(parent + tokens[end - page_bytes : end] + marks.get(page, b"")).digest()[:_KEY_BYTES]
        keys.append(parent)
    return keys


def pack_tokens(tokens: Iterable[int]) -> bytes:
    """Prompts travel packed, so that a long one costs a copy and not an object per token."""
    return array("I", tokens).tobytes()
