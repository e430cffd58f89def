"""The stored format. An object is one KV head of one page, behind a header, so ranks of any number share it.

Its name and its checksum both cover the page's key, whose chain begins with the weights, the dtype, the page
size and the salt.
"""

import struct

from xxhash import xxh3_128

from transom.kv.layout import POOLS, PoolName
from transom.transport.store.backend import Bytes

FORMAT_VERSION = 2
_MAGIC = b"TRKV"
_FIELDS = struct.Struct("<4sHH16sQH14x")  # magic, version, pool, key, size, head; the checksum follows
HEADER_BYTES = _FIELDS.size + 16
SIGNATURE = _MAGIC + FORMAT_VERSION.to_bytes(2, "little")
SPARE = slice(_FIELDS.size - 14, _FIELDS.size)  # a back end may keep notes there, and clears them on reading


def object_name(pool: PoolName, key: bytes, head: int) -> str:
    return f"{key.hex()}.{pool}.{head}.v{FORMAT_VERSION}"


def identify(header: bytes) -> tuple[str, int] | None:
    """The name and whole size of the object that would begin so."""
    _, _, pool, key, size, head = _FIELDS.unpack_from(header)
    return (object_name(POOLS[pool], key, head), HEADER_BYTES + size) if pool < len(POOLS) else None


def object_header(pool: PoolName, key: bytes, head: int, content: Bytes) -> bytes:
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, POOLS.index(pool), key, content.nbytes, head)
    checksum = xxh3_128(fields)
    checksum.update(content.data)
    return fields + checksum.digest()
