"""The work that a scheduler hands to a device, and to the transport."""

from collections.abc import Sequence
from dataclasses import dataclass

from transom.kv.layout import PoolName
from transom.wire.messages import Sampling

FED_BACK = -1  # stands for the token that the slot's previous step samples, which only the device knows yet


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Row:
    """One request's share of a step. The device keeps a page table per slot, so only changes are listed."""

    slot: int
    start: int  # the position of tokens[0]
    tokens: Sequence[int]
    new_full_pages: tuple[int, Sequence[int]]  # the first page index, and the pages from there on
    new_window_pages: tuple[int, Sequence[int]]
    first_full_write: int  # earlier positions have their full KV already
    first_window_position: int  # earlier window KV must not be read
    sampling: Sampling | None  # set when the last token's successor is to be sampled
    prompt_length: int
    history: Sequence[int] | None  # all tokens so far, with the first sample after taking a slot


@dataclass(frozen=True, slots=True)
class Step:
    rows: list[Row]  # shortest first


# For each row, the tokens that it yielded.
StepResult = Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Read:
    """Copy pages from a peer's pool to ours. It cannot be cancelled."""

    id: int
    peer: str
    domain: int
    pool: PoolName
    remote_pages: list[int]
    local_pages: list[int]


@dataclass(frozen=True, slots=True)
class ReadEnded:
    id: int
    error: str | None = None
    stopped: bool = True  # no more bytes can arrive
