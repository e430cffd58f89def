"""One inspected file: its plan, its pieces, and how to decode each of its units."""

import asyncio
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from transom.models.towers.plan import MOST_UNIT_ROWS, Plan, Slice, Towers, Unit
from transom.wire.media import Inspected, MediaUse, Pads
from transom_encoder.files.blob import Blob
from transom_encoder.files.findings import Outline, PictureFound, Samples
from transom_encoder.readers.pool import Readers

Decoded = NDArray[np.uint8] | NDArray[np.float32]


@dataclass(frozen=True)
class Item:
    blob: Blob
    visual: PictureFound | Outline | None
    sound: Samples | None
    plan: Plan
    pieces: list[list[Slice]]

    @classmethod
    async def open(cls, blob: Blob, use: MediaUse, towers: Towers, readers: Readers) -> "Item":
        visual: PictureFound | Outline | None = None
        sound = None
        if use.kind == "image":
            visual = await readers.open_picture(blob)
            plan = towers.plan_image(visual.height, visual.width, use.options)
        elif use.kind == "video":
            visual = await readers.open_video(blob)
            if visual.has_sound and "audio" in towers.kinds:
                sound = await readers.open_sound(blob, visual.start)
            plan = await asyncio.to_thread(towers.plan_video, visual, sound, use.options)
        else:
            sound = await readers.open_sound(blob)
            assert sound is not None
            plan = towers.plan_audio(sound)
        return cls(blob, visual, sound, plan, _cut(plan, by_sound=visual is None))

    @property
    def size(self) -> int:
        parts = (self.blob, self.sound, self.visual)
        return sum(part.size for part in parts if isinstance(part, Blob | Samples | Outline))

    def describe(self, use: MediaUse, digest: bytes, key: bytes) -> Inspected:
        layout = [
            Pads(part.token, _rows(part)) if isinstance(part, Slice) else part
            for part in self.plan.layout
            if not isinstance(part, Slice) or _rows(part)
        ]
        heard = (part for piece in self.pieces for part in piece if self.plan.units[part.unit].samples)
        pieces = [sum(map(_rows, piece)) for piece in self.pieces]
        return Inspected(use, digest, key, layout, self.plan.placeholder, pieces, sum(map(_rows, heard)))

    def decoded_bytes(self, unit: Unit) -> int:
        if unit.samples is not None:
            return 4 * len(unit.samples)
        assert self.visual is not None
        return 3 * self.visual.height * self.visual.width * len(unit.frames or [0])

    async def decode(self, unit: Unit, readers: Readers) -> Decoded:
        if unit.samples is not None and self.sound:
            return await asyncio.to_thread(self.sound.decode, unit.samples)
        if isinstance(self.visual, Outline):
            return await readers.decode_frames(self.blob, self.visual, unit.frames or ())
        assert self.visual is not None
        return await readers.decode_picture(self.blob, self.visual)


def _rows(part: Slice) -> int:
    return part.stop - part.start


def _cut(plan: Plan, *, by_sound: bool) -> list[list[Slice]]:
    """A piece for each unit, in the prompt's order. A video's sound goes with the frames before it."""
    pieces: list[list[Slice]] = []
    current, rows = None, 0
    for part in plan.layout:
        if isinstance(part, Slice) and _rows(part):
            leads = by_sound or plan.units[part.unit].samples is None
            if not pieces or (leads and part.unit != current) or rows + _rows(part) > MOST_UNIT_ROWS:
                pieces.append([])
                rows = 0
            pieces[-1].append(part)
            current, rows = part.unit if leads else current, rows + _rows(part)
    return pieces
