"""What a decoder with a cache asks of its inputs, which only their names tell."""

from typing import NamedTuple

import numpy as np

from legato.frontends.arrays import Arrays

Axes = dict[str, list[int | str]]  # for each input, the size or the name of each axis


class Cache(NamedTuple):
    """The mask is as long as the past and the new tokens together."""

    mask: str  # the input's name
    total: int | str
    past: int | str
    new: int | str


def find_cache(axes: Axes) -> Cache | None:
    mask = next((name for name in axes if "attention_mask" in name and "encoder" not in name), None)
    tokens = (shape for name, shape in axes.items() if name.endswith(("_ids", "_embeds")))
    caches = (shape for name, shape in axes.items() if "past" in name and "encoder" not in name)
    new, past = next(tokens, []), next(caches, [])
    if mask is None or len(axes[mask]) != 2 or len(new) < 2 or len(past) < 3:
        return None
    lengths = [dim for dim in past[1:] if isinstance(dim, str) and "past" in dim]
    return Cache(mask, axes[mask][1], lengths[0] if lengths else past[-2], new[1])


def in_step(arrays: Arrays, cache: Cache | None) -> Arrays:
    """With a cache, nothing is masked. Positions count on from the past."""
    changed, past = dict(arrays), 0
    if cache is not None:
        changed[cache.mask] = np.ones_like(arrays[cache.mask])
    for name, x in arrays.items():
        if name.endswith("position_ids") and x.ndim:
            past = max(arrays[cache.mask].shape[1] - x.shape[-1], 0) if cache else 0
            changed[name] = np.broadcast_to(np.arange(x.shape[-1]) + past, x.shape).astype(x.dtype)
    return changed
