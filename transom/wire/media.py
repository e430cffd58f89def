"""What services say to each other about images, video and sound."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from transom.checkpoint.spec import MediaKind
from transom.kv.images import WholeImages
from transom.kv.layout import KVLayout

# Embeddings travel in pages of float32 rows, so an encoder and a worker need not agree on a dtype.
PAGE_ROWS = 16
WORKER_PAGES = 1536  # three of the largest pieces, or of a GPU's chunks
_SLOWEST_PAGES_PER_SECOND = 32

INSPECT_PATH, SOURCE_PATH = "/internal/v{version}/inspect", "/internal/v{version}/sources/{key}"


def pages_for(rows: int) -> int:
    return -(-rows // PAGE_ROWS)


def lease_seconds(link_timeout: float, pages: int) -> float:
    """A worker reads a piece as soon as it is leased, so the lease is never renewed."""
    return 3 * link_timeout + pages / _SLOWEST_PAGES_PER_SECOND


@dataclass(frozen=True, slots=True)
class MediaOptions:
    """What a request may set for one item."""

    fps: float | None = None
    low_detail: bool = False


@dataclass(frozen=True, slots=True)
class MediaUse:
    """With its bytes and the encoder's identity, this is all that names an item's embeddings."""

    kind: MediaKind
    options: MediaOptions = MediaOptions()
    salt: str = ""


@dataclass(frozen=True, slots=True)
class Inspect:
    """Router to encoder: take these bytes, or fetch the URL, and say what tokens they make."""

    use: MediaUse
    claim: str  # the encoder keeps the file until an `Abort` names this as its request
    url: str = ""
    content: bytes = b""


class Pads(NamedTuple):
    """Tokens whose embeddings are the item's next rows."""

    token: int
    rows: int


@dataclass(frozen=True, slots=True)
class Inspected:
    use: MediaUse
    digest: bytes  # of the bytes alone
    key: bytes
    layout: list[str | int | Pads]  # text, in which special tokens are spelled out; token ids; embeddings
    placeholder: str  # what the chat template writes for such a part, if it must see the part
    pieces: list[int]  # the rows in each part that can be asked for alone
    audio_rows: int


@dataclass(frozen=True, slots=True)
class Media:
    """An item in a prompt."""

    name: str  # where the request has it
    key: bytes
    runs: list[tuple[int, int]]  # the position and length of each run of its rows
    pieces: list[int]
    use: MediaUse
    encoder: str = ""  # a `peer_address`
    holder: str = ""  # the URL of the encoder that has its bytes

    def __post_init__(self) -> None:
        lengths = [length for _, length in self.runs]
        if min([*lengths, *self.pieces], default=0) < 1 or sum(lengths) != sum(self.pieces):
            raise ValueError("an item's runs and pieces must hold the same rows")


def whole_images(media: Iterable[Media], layout: KVLayout) -> WholeImages:
    """Each run of an image or a video, if the model sees them whole. Sound is always causal."""
    seen = [item for item in media if item.use.kind != "audio"] if layout.whole_images else []
    return WholeImages((run for item in seen for run in item.runs), layout.page_size)


def media_marks(media: Iterable[Media], page_size: int) -> dict[int, bytes]:
    """What tells one item's pad tokens from another's, for each page on which a run of them begins."""
    marks: dict[int, bytes] = {}
    for item in media:
        for position, length in item.runs:
            page = position // page_size
            marks[page] = marks.get(page, b"") + item.key + position.to_bytes(4) + length.to_bytes(4)
    return marks
