"""The stored format. An object is one page of one pool, behind a header.

Its name and its checksum both cover the page's key, whose chain begins with the weights, the dtype, the page
size and the salt.
"""

import struct

from xxhash import xxh3_128

from transom.kv.layout import POOLS, PoolName
from transom.transport.store.backend import Bytes

FORMAT_VERSION = 1
_MAGIC = b"TRKV"
_FIELDS = struct.Struct("<4sHH16sQ16x")  # magic, version, pool, key, the page's size; the checksum follows
HEADER_BYTES = _FIELDS.size + 16


def object_name(pool: PoolName, key: bytes) -> str:
    return f"{key.hex()}.{pool}.v{FORMAT_VERSION}"


def object_header(pool: PoolName, key: bytes, page: Bytes) -> bytes:
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, POOLS.index(pool), key, page.nbytes)
    checksum = xxh3_128(fields)
    checksum.update(page.data)
    return fields + checksum.digest()
