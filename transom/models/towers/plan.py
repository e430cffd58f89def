"""How a media item becomes tokens. A plan follows from the item's headers, before anything is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from transom.checkpoint.spec import MediaKind
from transom.wire.media import MediaOptions

MOST_UNIT_ROWS = 8192


class VideoFacts(Protocol):
    height: int  # as it is shown
    width: int
    times: NDArray[np.float64]  # of every frame, rising from 0
    duration: float

    def split(self, frames: Sequence[int], multiple: int, most: int) -> list[Sequence[int]]:
        """Cut sampled frames into runs that are cheap to decode apart, each a `multiple` of frames long."""


class SoundFacts(Protocol):
    rate: int
    samples: int


@dataclass(frozen=True)
class Unit:
    """A part of an item that is decoded and encoded apart from the others. A family adds what it needs.

    Its data is uint8 [frames, height, width, 3] for an image or `frames`, and float32 mono for `samples`.
    """

    rows: int  # of embeddings, at most MOST_UNIT_ROWS
    frames: Sequence[int] | None = None  # indices into `times`, in order; one may be repeated
    samples: range | None = None  # at the sound's own rate


Batch = Sequence[tuple[Unit, NDArray[np.uint8] | NDArray[np.float32]]]


class Slice(NamedTuple):
    """A run of one unit's rows, each of which takes the place of a `token`."""

    token: int
    unit: int
    start: int
    stop: int


@dataclass(frozen=True)
class Plan:
    layout: list[str | int | Slice]  # text, in which special tokens are spelled out; token ids; embeddings
    units: list[Unit]
    placeholder: str = ""  # what the chat template writes for such a part, if it must see the part


class Towers(Protocol):
    """A `plan_` method raises MediaError for an item that the model cannot take."""

    kinds: frozenset[MediaKind]
    identity: str  # a digest of the weights and of every setting that shapes an embedding
    batch_rows: int  # a forward pass over about this many rows keeps the device busy

    def plan_image(self, height: int, width: int, options: MediaOptions) -> Plan: ...

    def plan_video(self, video: VideoFacts, sound: SoundFacts | None, options: MediaOptions) -> Plan: ...

    def plan_audio(self, sound: SoundFacts) -> Plan: ...

    def embed(self, batch: Batch) -> list[Tensor]:
        """[rows, hidden size] for each unit, on the device. Units of any items and kinds may be mixed."""

    def worst_batch(self, most_pixels: int, most_rate: int) -> Batch:
        """It needs as much of the device's memory as any one unit does, or any units of `batch_rows` in all.

        `most_pixels` limits a picture or a frame, and `most_rate` a sound.
        """
