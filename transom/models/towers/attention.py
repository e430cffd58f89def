"""Attention over sequences packed end to end as [tokens, heads, head size], in memory linear in tokens."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_BLOCK = 64
_ALIGN = 8  # fused kernels want head sizes that are a multiple of this
# Of PyTorch's other back ends, cuDNN's compiles for each new shape, and the plain one stores every score.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Rotation:
    """Half-split RoPE. Each column of `positions` [tokens, axes] turns an equal share of a head."""

    def __init__(self, positions: Tensor, head_size: int, theta: float) -> None:
        count = head_size // 2 // positions.shape[1]
        rates = 1.0 / theta ** (torch.arange(count, device=positions.device) / count)
        angles = (positions[:, :, None] * rates).flatten(1)[:, None]
        self._cos, self._sin = angles.cos(), angles.sin()

    def __call__(self, x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * self._cos - b * self._sin, b * self._cos + a * self._sin], dim=-1).to(x.dtype)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    size = q.shape[-1]
    if spare := -size % _ALIGN:
        q, k, v = (F.pad(x, (0, spare)) for x in (q, k, v))
    with sdpa_kernel(_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)[..., :size]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Each sequence sees all of itself. Neighbours of one length share a call."""
    if (group := q.shape[1] // k.shape[1]) > 1:  # not every fused kernel takes grouped queries
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    runs = [(len(list(same)), length) for length, same in groupby(lengths)]
    sizes = [count * length for count, length in runs]
    outputs = []
    for run, *parts in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        queries, keys, values = (part.unflatten(0, run).transpose(1, 2) for part in parts)
        output = _fused(queries, keys, values, scale or q.shape[2] ** -0.5, causal=causal)
        outputs.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
    return torch.cat(outputs)


class Band:
    """Each token sees `before` tokens of its own sequence to one side and `after` to the other.

    A block of queries meets only the keys in its reach, so all sequences share one call.
    """

    def __init__(self, lengths: Sequence[int], before: int, after: int, device: torch.device) -> None:
        counts = torch.tensor(lengths)
        self._tokens, self._before, self._after = sum(lengths), before, after
        self._spare = -self._tokens % _BLOCK
        self._firsts = (counts.cumsum(0) - counts).to(device)
        owners = torch.repeat_interleave(counts).to(device) + 1  # padding is sequence 0
        offsets = torch.arange(-before, _BLOCK + after, device=device)
        distances = offsets - torch.arange(_BLOCK, device=device)[:, None]
        same = F.pad(owners, (0, self._spare)).view(-1, _BLOCK, 1) == self._reach(owners)[:, None]
        self._visible = same & (distances >= -before) & (distances <= after)  # [blocks, queries, keys]

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, *, own_key: bool = False
    ) -> Tensor:
        """`sinks` [heads] add to the score of a sequence's first key, or of an empty key of their own."""
        (_, heads, size), kv_heads, visible = q.shape, k.shape[1], self._visible
        if sinks is not None:
            # One more feature carries the sinks, which spares a mask for each head.
            q, k, v = (F.pad(x, (0, _ALIGN)) for x in (q, k, v))
            q[:, :, size] = sinks * size**0.5
            if not own_key:
                k[self._firsts, :, size] = 1
        keys, values = (self._reach(x).transpose(2, 3) for x in (k, v))  # [blocks, KV heads, keys, size]
        if sinks is not None and own_key:
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            keys[:, :, -1, size] = 1
            visible = F.pad(visible, (0, 1), value=True)
        # The heads that share keys go in as more queries.
        blocks = F.pad(q, (0, 0, 0, 0, 0, self._spare)).unflatten(0, (-1, _BLOCK)).transpose(1, 2)
        queries = blocks.reshape(len(blocks), kv_heads, -1, q.shape[2])
        mask = visible.repeat(1, heads // kv_heads, 1)[:, None]
        output = _fused(queries, keys, values, size**-0.5, mask)
        output = output.reshape(blocks.shape)[..., :size].transpose(1, 2)
        return output.reshape(-1, heads * size)[: self._tokens]

    def _reach(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [blocks, ..., keys], as overlapping views."""
        padded = F.pad(x, (0, 0) * (x.ndim - 1) + (self._before, self._spare + self._after))
        return padded.unfold(0, self._before + _BLOCK + self._after, _BLOCK)
