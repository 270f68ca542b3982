"""Fourier transforms as matrix products, and the windows and filters that go with them."""

import math
from collections.abc import Callable
from typing import Any

from legato.errors import ModelError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.registry import formulas, in_float32, lowering
from legato.lowerings.rules.movement import counts

# The real and the imaginary part, or the real part alone.
Complex = list[Tensor]

_LONGEST_DENSE = 512  # a longer transform of a fixed length is made of shorter ones


def _roots(g: Builder, powers: Tensor, n: Dim, sign: int, dtype: Any) -> Complex:
    """exp(sign 2πi powers / n). The powers are reduced as integers, where that is exact."""
    period = dims.maximum(n, 1)
    angles = (powers % period).astype(dtype) / period * (sign * math.tau)
    return [g.cos(angles), g.sin(angles)]


def _products(g: Builder, rows: Dim, columns: Dim) -> Tensor:
    return g.iota((rows, columns), 0) * g.arange(columns)


def _times(product: Callable[[Tensor, Tensor], Tensor], z: Complex, w: Complex) -> Complex:
    real, imaginary = product(z[0], w[0]), product(z[0], w[1])
    if len(z) == 1:
        return [real, imaginary]
    return [real - product(z[1], w[1]), imaginary + product(z[1], w[0])]


def _transform(g: Builder, z: Complex, n: Dim, bins: Dim, sign: int) -> Complex:
    """The first `bins` terms of a transform of length `n` along the last axis, padded to that."""
    if not isinstance(n, int) or n <= _LONGEST_DENSE:
        matrix = _roots(g, _products(g, z[0].shape[-1], bins), n, sign, z[0].dtype)
        return _times(Tensor.__matmul__, z, matrix)
    p = max(factor for factor in range(1, math.isqrt(n) + 1) if n % factor == 0)
    z = _bluestein(g, z, n, sign) if p == 1 else _cooley_tukey(g, z, p, n // p, sign)
    return [g.narrow(part, -1, 0, bins) for part in z]


def _cooley_tukey(g: Builder, z: Complex, p: int, q: int, sign: int) -> Complex:
    """A transform of length pq, as q of length p and then p of length q."""
    *batch, given = z[0].shape
    z = [g.pad(part, [0], [p * q - given]).reshape(*batch, p, q).mT for part in z]
    twiddles = _roots(g, _products(g, q, p), p * q, sign, z[0].dtype)
    z = _times(Tensor.__mul__, _transform(g, z, p, p, sign), twiddles)
    z = _transform(g, [part.mT for part in z], q, q, sign)
    return [part.mT.reshape(*batch, p * q) for part in z]


def _bluestein(g: Builder, z: Complex, n: int, sign: int) -> Complex:
    """A transform of a prime length as a convolution, since 2jk = j² + k² - (k - j)²."""
    m, dtype = 1 << (2 * n).bit_length(), z[0].dtype

    def chirp(j: Tensor, sign: int) -> Complex:
        return _roots(g, j * j, 2 * n, sign, dtype)

    j = g.arange(m)
    kernel = _transform(g, chirp(g.where(j < n, j, m - j), -sign), m, m, -1)
    z = _times(Tensor.__mul__, z, chirp(g.arange(z[0].shape[-1]), sign))
    z = _times(Tensor.__mul__, _transform(g, z, m, m, -1), [part / m for part in kernel])
    return _times(Tensor.__mul__, _transform(g, z, m, n, 1), chirp(g.arange(n), sign))


@lowering("DFT")
@in_float32
def dft(
    g: Builder,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = dims.axis_index(-2 if axis is None else axis.item(), x.rank)
    if along == x.rank - 1 or int(x.shape[-1]) not in (1, 2):
        raise ModelError("the last axis must hold a real part, or a real and an imaginary one")
    to_real, given = inverse and onesided, x.shape[along]
    whole = 2 * (given - 1) if to_real else given
    n = whole if length is None else counts(g, length.reshape())[0]
    n = dims.pinned(n)  # the runtime then has a plan, with constant roots, for each length
    half = n // 2 + 1
    used = dims.pinned(dims.minimum(given, half if to_real else n))
    x = g.narrow(x, along, 0, used)
    z = [g.moveaxis(g.gather(x, part, -1), along, -1) for part in range(x.shape[-1])]
    if to_real:  # a term also stands for its mirror image, unless it is its own
        is_single = g.equal(g.arange(used) * 2 % dims.maximum(n, 1), 0)
        z = [part * (2 - is_single.astype(x.dtype)) for part in z]
    z = _transform(g, z, n, half if onesided and not inverse else n, 1 if inverse else -1)
    y = g.stack([g.moveaxis(part, -1, along) for part in z[: 1 if to_real else 2]], -1)
    return y / n if inverse else y


@lowering("STFT")
@in_float32
def stft(
    g: Builder,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = g.unsqueeze(signal, 2) if signal.rank == 2 else signal  # as PyTorch exports it
    (step,), total = counts(g, frame_step.reshape()), signal.shape[1]
    length = total if frame_length is None else counts(g, frame_length.reshape())[0]
    if window is not None:
        if frame_length is not None:
            dims.same(length, window.size, "frame_length and the window's length")
        length = window.size
    count = dims.maximum(total - length + step, 0) // step
    frames = g.gather(signal, g.iota((count, length), 0) * step + g.arange(length), 1)
    return dft(g, frames if window is None else frames * g.unsqueeze(window, 1), onesided=onesided)


def _cosine_sum(
    g: Builder, size: Tensor, *weights: float, periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    (n,), result = counts(g, size.reshape()), dtypes.from_onnx(output_datatype)
    dtype = result if result == dtypes.FLOAT64 else dtypes.FLOAT32
    angles = g.arange(n, dtype) * math.tau / (n if periodic else n - 1)
    terms = (g.cos(angles * k) * weight for k, weight in enumerate(weights[1:], 1))
    return sum(terms, g.const(weights[0], dtype)).astype(result)


formulas(
    HannWindow=lambda g, size, **attrs: _cosine_sum(g, size, 0.5, -0.5, **attrs),
    BlackmanWindow=lambda g, size, **attrs: _cosine_sum(g, size, 0.42, -0.5, 0.08, **attrs),
)


@lowering("HammingWindow")
def hamming(
    g: Builder, size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, **attrs: int
) -> Tensor:
    return _cosine_sum(g, size, alpha, -beta, **attrs)


@lowering("MelWeightMatrix")
def mel_weight_matrix(
    g: Builder,
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge: Tensor,
    upper_edge: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are evenly spaced in log(1 + f / 700), rounded down to bins."""
    (bands,), (n,), dtype = counts(g, num_mel_bins), counts(g, dft_length), dtypes.FLOAT64
    scalars = (sample_rate, lower_edge, upper_edge)
    rate, lowest, highest = (x.reshape().astype(dtype) for x in scalars)
    growth = g.log((700 + highest) / (700 + lowest)) / (bands + 2)
    hertz = lowest + (700 + lowest) * (g.exp(g.arange(bands + 2, dtype) * growth) - 1)
    corners = g.floor(hertz * (n + 1) / rate)
    left, peak, right = (g.narrow(corners, 0, i, bands) for i in range(3))
    offsets = g.arange(n // 2 + 1, dtype)[:, None] - peak
    widths = g.maximum(g.where(offsets < 0, peak - left, right - peak), 1)
    return g.maximum(1 - abs(offsets) / widths, 0).astype(dtypes.from_onnx(output_datatype))
