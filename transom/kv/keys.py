"""Names for pages. A key covers its page's tokens and, through its parent, everything before them."""

from hashlib import sha256

from transom.wire.messages import TOKEN_BYTES

_KEY_BYTES = 16


def root_key(kv_format: str, salt: str) -> bytes:
    """The parent of a prompt's first page. `kv_format` names the weights, the dtype and the page size."""
    return sha256(sha256(kv_format.encode()).digest() + salt.encode()).digest()[:_KEY_BYTES]


def page_keys(parent: bytes, tokens: bytes, page_size: int) -> list[bytes]:
    """The keys of the whole pages in the packed `tokens`."""
    page_bytes = page_size * TOKEN_BYTES
    keys = []
    for end in range(page_bytes, len(tokens) + 1, page_bytes):
        parent = sha256(parent + tokens[end - page_bytes : end]).digest()[:_KEY_BYTES]
        keys.append(parent)
    return keys
