"""The work that a scheduler hands to a device, and to the transport."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from transom.kv.layout import PoolName, Tier
from transom.wire.messages import Sampling, Score, Ticket
from transom.wire.status import RankMemory, Region

FED_BACK = -1  # stands for the token that the slot's previous step samples, which only the device knows yet
MOST_GUESSES = 7  # in a row
NO_PAGES: tuple[int, Sequence[int]] = (0, ())
STORE_BATCH_BYTES, MOST_BATCH_PAGES = 32 << 20, 256
MOST_LOOKUPS, MOST_READS = 3, 4  # store calls at once
_SLOWEST_BYTES_PER_SECOND = 10e6


class Scoring(NamedTuple):
    """From place `first` in a row on, each position gives the probability of the prompt's next token."""

    first: int
    targets: Sequence[int]
    top: int


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Row:
    """One request's share of a step. The device keeps a page table per slot, so only changes are listed.

    A decoding request's steps between two pages are all the same, so they share one row. So a row must
    not change once it has been launched.
    """

    slot: int
    start: int  # the position of tokens[0]; for a fed-back one only roughly, as the device knows
    tokens: Sequence[int]
    new_full_pages: tuple[int, Sequence[int]]  # the first page index, and the pages from there on
    new_window_pages: tuple[int, Sequence[int]]
    first_full_write: int  # earlier positions have their full KV already
    first_window_position: int  # earlier window KV must not be read
    sampling: Sampling | None  # set when the last token's successor is to be sampled
    prompt_length: int
    history: Sequence[int] | None  # all tokens so far, with the first sample after taking a slot
    depth: int | None = None  # early in a replay, only this many window layers need the right KV
    drafts: int = 0  # follow `tokens`: the `guesses`, or else those that the slot's previous step made
    lookahead: Sequence[int] = ()  # the known tokens after `tokens`, for the draft layers
    first_provisional: int = 0  # from here on, the draft layers' KV depends on tokens yet to be sampled
    media_tokens: Sequence[int] = ()  # places in `tokens` whose embeddings come from an encoder
    media_rows: Sequence[int] = ()  # where the embedding pool has them
    grammar: str = ""  # sent with `history`
    scoring: Scoring | None = None
    images: Sequence[tuple[int, int]] = ()  # from and to which positions its tokens see each other
    guesses: Sequence[int] = ()
    numbers: bytes = field(default=b"", init=False, repr=False, compare=False)  # a rank's note of the above


@dataclass(frozen=True, eq=False, slots=True)
class Copy:
    """A save from the device to host memory, or a load `upward`. It runs beside the steps."""

    pool: PoolName
    device_pages: list[int]
    host_pages: list[int]
    upward: bool = False


@dataclass(frozen=True, slots=True)
class CopyEnded:
    copy: Copy
    seconds: float


@dataclass(frozen=True, slots=True)
class Step:
    rows: list[Row]  # shortest first, but that those with `images` come last
    drafting: bool = (
        False  # each row that samples also runs the draft layers for the tokens after its new one
    )

    def outline(self) -> "Outline":
        others = [row for row in self.rows if row.drafts or row.tokens[0] != FED_BACK]
        tokens = len(self.rows) + sum(len(row.tokens) + row.drafts - 1 for row in others)
        causal = [len(row.tokens) + row.drafts for row in others if not (row.images and row.media_rows)]
        longer, has_media = sorted(count for count in causal if count > 1), any(r.media_rows for r in others)
        return Outline(tokens, len(self.rows), longer, has_media, len(others) - len(causal))


class Outline(NamedTuple):
    """What ranks need to know of each other's steps, in order to exchange tensors of one shape."""

    tokens: int
    rows: int
    longer_rows: list[int]  # the tokens of each causal row that has several, in rising order
    has_media: bool
    image_rows: int = 0  # however short, they need the kernel for prompts


@dataclass(frozen=True, slots=True)
class Launch:
    step: Step
    outlines: Sequence[Outline]  # of all the worker's cache domains, which step together


class Note(NamedTuple):
    """What only some rows yield."""

    row: int
    scores: Sequence[Score]
    prompt_scores: Sequence[Score]
    error: str | None  # of its grammar; its tokens are then void


class StepResult(NamedTuple):
    tokens: Sequence[Sequence[int]]  # that each row yielded
    notes: Sequence[Note] = ()
    replayed: bool = False
    rows_beside: int = 0  # of the other cache domains, which step with it
    recorded: bool = False  # its shape was new, so its time says nothing of other steps


@dataclass(frozen=True, slots=True)
class Compile:
    """Get a grammar ready, so that no step waits for it. It also stands for its own end."""

    ticket: Ticket
    grammar: str


@dataclass(frozen=True, slots=True)
class Read:
    """Copy pages from a peer's pool to ours. It cannot be cancelled."""

    id: int
    peer: str
    domain: int
    pool: Region
    remote_pages: list[int]
    local_pages: list[int]
    tier: Tier = "device"


@dataclass(frozen=True, slots=True)
class ReadEnded:
    id: int
    error: str | None = None
    stopped: bool = True  # no more bytes can arrive


class Span(NamedTuple):
    """Consecutive pages of one prefix, in a store call."""

    pages: int
    depth: int  # of the first
    used_at: int  # microseconds since the epoch, when all that precedes them was touched
    anchor: bytes  # a stored full page that they should lie with, if there is one
    family: int  # where they go otherwise: successive families go to successive holders

    def stamps(self) -> range:
        """The lowest is evicted first."""
        return range(self.used_at - self.depth, self.used_at - self.depth - self.pages, -1)


@dataclass(eq=False, slots=True)
class StoreCall:
    """A touch with no spans only asks. An overdue get may still write to host pages, never to device pages.

    A store that keeps no stamps needs a `reorder` of each prefix. `vacate` moves what this worker holds for
    the store to other workers, within `seconds`.
    """

    op: Literal["touch", "get", "put", "reorder", "vacate"]
    pool: PoolName
    keys: list[bytes]
    tier: Tier = "host"
    pages: Sequence[int] = ()
    spans: Sequence[Span] = ()
    seconds: float = 0.0

    def stamps(self) -> list[int]:
        return [stamp for span in self.spans for stamp in span.stamps()]


@dataclass(frozen=True, slots=True)
class StoreEnded:
    call: StoreCall
    found: Sequence[bool] = ()  # for each key: it was there, and for a get, intact
    error: str | None = None
    stopped: bool = True  # otherwise the call is overdue, and reports again when it stops
    tainted: bool = False  # it was given up, not stopped: its host pages can never be trusted again
    refused: Sequence[int] = ()  # places of the keys that a full store would have had to evict first


@dataclass(frozen=True, slots=True)
class Introduce:
    """A peer whose pages may be read."""

    address: str
    ranks: list[RankMemory]


Work = Launch | Copy | Read | StoreCall | Compile  # each rank of a cache domain does it, for its own heads
Transfer = Copy | Read | StoreCall | Compile
Ended = ReadEnded | CopyEnded | StoreEnded | Compile


def batch_pages(page_bytes: int, pool_pages: int) -> int:
    """Pages in one store call: enough to be quick, and too few to matter to the pool if the call hangs."""
    return max(1, min(STORE_BATCH_BYTES // page_bytes, pool_pages // 16, MOST_BATCH_PAGES))


def read_seconds(lease_seconds: float, size: int) -> float:
    """The longest that reading `size` bytes from a peer may take."""
    return 3 * lease_seconds + size / _SLOWEST_BYTES_PER_SECOND
