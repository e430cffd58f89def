"""Log-mel frames of any stretch of a sound, equal to those that torchaudio makes from the whole of it."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

_ZERO_CROSSINGS, _ROLLOFF = 6, 0.99
_CHUNK = 1 << 22  # products at a time
_FFT_FRAMES = 256  # in every call, since cuFFT builds and keeps a plan for each new count
_LOUDEST = 32_768.0


def _half_width(rate: int, new_rate: int) -> int:
    return math.ceil(_ZERO_CROSSINGS * rate / (min(rate, new_rate) * _ROLLOFF))


@lru_cache(maxsize=8)
def _sinc_taps(rate: int, new_rate: int) -> Tensor:
    """[phases, taps]: only the band of the polyphase kernel, which for 44,101 Hz has 10^9 entries in all."""
    half, cutoff = _half_width(rate, new_rate), min(rate, new_rate) * _ROLLOFF / rate
    common = math.gcd(rate, new_rate)
    phases = torch.arange(new_rate // common)
    # torchaudio rounds this quotient to float32. Bands that upsampling leaves empty hold little else.
    fractions = (phases / len(phases)).double() * (rate // common) - phases * rate // new_rate
    t = ((torch.arange(-half, half + 1) - fractions[:, None]) * cutoff).clamp(
        -_ZERO_CROSSINGS, _ZERO_CROSSINGS
    )
    window = torch.cos(t * (math.pi / 2 / _ZERO_CROSSINGS)).square()
    return (torch.sinc(t) * window * cutoff).float()


def resample(sound: Tensor, start: int, rate: int, new_rate: int, wanted: range) -> Tensor:
    """The `wanted` samples at the new rate. `sound` begins at sample `start`, with silence around it."""
    if rate == new_rate:
        return sound[wanted.start - start : wanted.stop - start]
    taps, half = _sinc_taps(rate, new_rate).to(sound.device), _half_width(rate, new_rate)
    windows = F.pad(sound, (half, half)).unfold(0, 2 * half + 1, 1)
    places = torch.arange(wanted.start, wanted.stop, device=sound.device)
    return torch.cat(
        [
            (windows[chunk * rate // new_rate - start] * taps[chunk % len(taps)]).sum(dim=1)
            for chunk in places.split(max(_CHUNK // taps.shape[1], 1))
        ]
    )


@dataclass(frozen=True)
class Stretch:
    """Some mel frames of a sound of `samples` samples at `rate`."""

    frames: range
    rate: int
    samples: int


@dataclass(frozen=True)
class Mel:
    rate: int
    fft: int
    window: int
    hop: int
    bands: int
    lowest: float
    highest: float

    def count_frames(self, rate: int, samples: int) -> int:
        """0 for a sound too short to be mirrored at its ends."""
        length = self._resampled_length(rate, samples)
        return 1 + length // self.hop if length > self.fft // 2 else 0

    def source(self, stretch: Stretch) -> range:
        """The samples that it depends on, at the sound's own rate."""
        needed, half = self._needed(stretch), _half_width(stretch.rate, self.rate)
        first, last = (place * stretch.rate // self.rate for place in (needed[0], needed[-1]))
        return range(max(first - half, 0), min(last + half + 1, stretch.samples))

    def __call__(self, stretch: Stretch, sound: Tensor) -> Tensor:
        """[bands, frames], from the samples that `source` names."""
        # A float file may hold anything, and a NaN would reach the batch's other sounds through attention.
        sound = sound.nan_to_num().clamp(-_LOUDEST, _LOUDEST)
        needed, covered = self._needed(stretch), self._covered(stretch)
        sound = resample(sound, self.source(stretch).start, stretch.rate, self.rate, needed)
        last = self._resampled_length(stretch.rate, stretch.samples) - 1
        places = torch.arange(covered.start, covered.stop, device=sound.device).abs()
        mirrored = sound[torch.minimum(places, 2 * last - places) - needed.start]
        return torch.log((self._filters(sound.device) @ self._magnitudes(mirrored).T).clamp(min=1e-7))

    def _magnitudes(self, sound: Tensor) -> Tensor:
        """[frames, bins]"""
        frames, margin = sound.unfold(0, self.fft, self.hop), self.fft - self.window
        window = F.pad(torch.hann_window(self.window, device=sound.device), (margin // 2, -(-margin // 2)))
        padded = F.pad(frames * window, (0, 0, 0, -len(frames) % _FFT_FRAMES))
        spectrum = torch.cat([torch.fft.rfft(some) for some in padded.split(_FFT_FRAMES)])[: len(frames)]
        return torch.hypot(spectrum.real, spectrum.imag)  # on a GPU, a complex `abs` is compiled when used

    def _resampled_length(self, rate: int, samples: int) -> int:
        return -(-samples * self.rate // rate)

    def _covered(self, stretch: Stretch) -> range:
        """Frames are centred, so this may reach past the ends."""
        first, last = (frame * self.hop - self.fft // 2 for frame in (stretch.frames[0], stretch.frames[-1]))
        return range(first, last + self.fft)

    def _needed(self, stretch: Stretch) -> range:
        """A mirror at one end can reach one sample beyond the other end of what is covered."""
        covered, length = self._covered(stretch), self._resampled_length(stretch.rate, stretch.samples)
        return range(max(covered.start - 1, 0), min(covered.stop + 1, length))

    def _filters(self, device: torch.device) -> Tensor:
        """Triangles of height 1, evenly spaced on the HTK scale."""
        low, high = (math.log1p(hertz / 700) for hertz in (self.lowest, self.highest))
        corners = 700 * torch.linspace(low, high, self.bands + 2, dtype=torch.float64).expm1()[:, None]
        bins = torch.linspace(0, self.rate // 2, self.fft // 2 + 1, dtype=torch.float64)
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        heights = torch.minimum((bins - left) / (peak - left), (right - bins) / (right - peak))
        return heights.clamp(min=0).to(device, torch.float32)
