"""The levels of each block of weights, searched for the least error."""

from typing import NamedTuple

import numpy as np

_SPANS = np.linspace(1.03, 0.82, 8).tolist()  # that are tried, as shares of a block's range
_AT_ONCE = 1 << 16  # weights, which stay in the cache while all spans are tried
_SMALLEST_SCALE = 1e-30


class BlockCodes(NamedTuple):
    """A matrix (rows, depth) whose weights are `(codes - zero) * scale`. All else is by block."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray

    @classmethod
    def joined(cls, parts: "list[BlockCodes]") -> "BlockCodes":
        return cls(*map(np.concatenate, zip(*parts)))


class BlockGrid(NamedTuple):
    """Scales and zero points are (blocks, rows), so that those of a column lie together."""

    scales: np.ndarray
    zeros: np.ndarray
    block_size: int
    top: int  # the highest code

    def nearest(self, k: int, column: np.ndarray) -> np.ndarray:
        scale, zero = self.scales[k // self.block_size], self.zeros[k // self.block_size]
        return np.minimum(np.maximum(np.rint(column / scale), -zero), self.top - zero) * scale

    def encoded(self, weights: np.ndarray) -> BlockCodes:
        rows, depth = weights.shape
        levels = np.rint(_blocks(weights, self.block_size) / self.scales[:, None])
        codes = (levels + self.zeros[:, None]).clip(0, self.top).astype(np.uint8)
        zeros = self.zeros.T.astype(np.uint8)
        return BlockCodes(codes.reshape(-1, rows)[:depth].T, self.scales.T, zeros)


class Levels(NamedTuple):
    """What a file can hold."""

    bits: int
    block_size: int
    is_symmetric: bool  # whether the zero point must be the middle code

    def grid(self, weights: np.ndarray, variances: np.ndarray | None = None) -> BlockGrid:
        """For weights (rows, depth). An error counts by the variance of the input that it meets."""
        depth = weights.shape[1]
        importance = np.ones(depth) if variances is None else variances / variances.max()
        importance = _blocks(importance[None], self.block_size).mT
        blocks = _blocks(weights, self.block_size)
        count = max(1, _AT_ONCE // blocks[0].size)
        parts = [
            self._searched(blocks[i : i + count], importance[i : i + count])
            for i in range(0, len(blocks), count)
        ]
        scales, zeros = (np.concatenate(each)[:, 0] for each in zip(*parts))
        return BlockGrid(scales, zeros, self.block_size, 2**self.bits - 1)

    def rounded(self, weights: np.ndarray) -> BlockCodes:
        """Each weight to its nearest level."""
        return self.grid(weights).encoded(weights)

    def _searched(self, blocks: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, ...]:
        top, middle = 2**self.bits - 1, 2 ** (self.bits - 1)
        low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
        if self.is_symmetric:
            widest = np.maximum(-low / middle, high / (middle - 1))
        else:
            widest = (high - low) / top
        widest = np.maximum(widest, _SMALLEST_SCALE)
        steps, centre = blocks / widest, (high + low) / 2 / widest
        least = np.full_like(widest, np.inf)
        spans, zeros = np.ones_like(widest), np.full_like(widest, middle)
        for span in _SPANS if self.bits < 8 else [1.0]:  # clipping gains nothing among 256 levels
            zero = zeros if self.is_symmetric else np.rint(top / 2 - centre / span).clip(0, top)
            wanted = steps * (1 / span)
            wrong = np.minimum(np.maximum(np.rint(wanted), -zero), top - zero) - wanted
            error = importance @ np.square(wrong, out=wrong) * span**2
            is_better = error < least
            least, spans = np.minimum(error, least), np.where(is_better, span, spans)
            zeros = np.where(is_better, zero, zeros)
        return widest * spans, zeros


def _blocks(weights: np.ndarray, size: int) -> np.ndarray:
    """As (blocks, size, rows). Zeros fill the last block, and every grid has a level for them."""
    rows, depth = weights.shape
    columns = np.zeros((depth + -depth % size, rows), np.float32)
    columns[:depth] = weights.T
    return columns.reshape(-1, size, rows)
