"""Normalizations. Those that measure their input share one op, `legato::Standardize`."""

from collections.abc import Iterable, Sequence

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.ir.builder import axis_list
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.arithmetic import widened
from legato.lowerings.rules.reductions import unit_of

STANDARDIZE = "legato::Standardize"


@lowering(STANDARDIZE)
def standardize(
    g: Builder, x: Tensor, *, axes: Sequence[int], epsilon: float, center: int = 1, outputs: int
) -> list[Tensor]:
    """The standardized values, their mean, inverse deviation and, if asked for, variance.

    Without `center` the mean counts as 0. The variance is taken in a second pass, as the
    difference of two moments cancels when the mean dwarfs the deviation.
    """
    mean = g.mean(x, axes, keepdims=True) if center else g.const(0, x.dtype)
    centered = x - mean
    if g.in_halves and x.size != 0:  # where a square overflows from 256 on
        unit = unit_of(g, centered, axes, least=abs(epsilon) ** 0.5)
        scaled, floor = centered / unit, abs(epsilon) ** 0.5 / unit
        squares = g.mean(scaled * scaled, axes, keepdims=True)
        root = g.sqrt(squares + floor * floor)
        return [scaled / root, mean, 1 / root / unit, squares * unit * unit][:outputs]
    variance = g.mean(centered * centered, axes, keepdims=True)
    inverse = 1 / g.sqrt(variance + epsilon)
    return [centered * inverse, mean, inverse, variance][:outputs]


@lowering(STANDARDIZE, first=True)
def standardize_in_one_node(
    g: Lowerer, x: Tensor, *, axes: Sequence[int], epsilon: float, center: int = 1, outputs: int
) -> list[Tensor] | None:
    """Where the target has LayerNormalization, whose statistics are float32 at best."""
    shape = x.shape[x.rank - len(axes) :]
    fits = axes and axes[0] + len(axes) == x.rank and dims.is_static(shape) and 0 not in shape
    if not (fits and center and outputs <= 3 and x.dtype == dtypes.FLOAT32):
        return None
    ones, attrs = g.full(shape, 1, x.dtype), {"axis": -len(axes), "epsilon": epsilon}
    if g.refuses(g.draft("LayerNormalization", outputs, x, ones, **attrs)):
        return None
    return g.ops("LayerNormalization", outputs, x, ones, **attrs)


def _standardized(
    g: Builder, x: Tensor, axes: Iterable[int], epsilon: float, center: int = 1, outputs: int = 3
) -> list[Tensor]:
    return g.ops(STANDARDIZE, outputs, widened(x), axes=tuple(axes), epsilon=epsilon, center=center)


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """The parameters may broadcast to `x`, but not `x` to them."""
    y = x * scale.astype(x.dtype)
    return x.g.assume(y if bias is None else y + bias.astype(x.dtype), x.shape)


def _trailing(x: Tensor, axis: int) -> range:
    return range(dims.axis_index(axis, x.rank), x.rank)


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the channels of `x`, which has one at rank 1."""
    channels = x.shape[1] if x.rank > 1 else 1
    dims.same(parameter.size, channels, "the numbers of channels and of parameters")
    return parameter.reshape(channels, *(1,) * (x.rank - 2)).astype(dtypes.accumulator(x.dtype))


@lowering("BatchNormalization")
def batch_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    scale, bias = _per_channel(scale, x), _per_channel(bias, x)
    if not training_mode:
        # The mean goes first: folded into the bias it would cancel. It is added, not subtracted,
        # because runtimes fold an Add into the Conv before it.
        centered = widened(x) + -_per_channel(mean, x)
        gain = scale / g.sqrt(_per_channel(variance, x) + epsilon)
        return [_affine(centered, gain, bias).astype(x.dtype)]

    def running(old: Tensor, new: Tensor) -> Tensor:
        new = g.reshape(new, old.shape)
        return (old.astype(new.dtype) * momentum + new * (1 - momentum)).astype(old.dtype)

    axes = (0, *range(2, x.rank))
    unit, new_mean, _, new_variance = _standardized(g, x, axes, epsilon, outputs=4)
    y = _affine(unit, scale, bias).astype(x.dtype)
    return [y, running(mean, new_mean), running(variance, new_variance)]


@lowering("LayerNormalization")
def layer_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    """`stash_type` is the type of the saved statistics. It never lowers the precision."""
    unit, *saved = _standardized(g, x, _trailing(x, axis), epsilon)
    y = _affine(unit, scale, bias).astype(x.dtype)
    return [y, *(statistic.astype(dtypes.from_onnx(stash_type)) for statistic in saved)]


@lowering("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    """onnxruntime's spelling has the inverse deviation as a second output."""
    unit, _, inverse = _standardized(g, x, _trailing(x, axis), epsilon, center=0)
    return [_affine(unit, scale).astype(scale.dtype), inverse.astype(dtypes.from_onnx(stash_type))]


@lowering("InstanceNormalization")
def instance_normalization(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    unit = _standardized(g, x, range(2, x.rank), epsilon)[0]
    return _affine(unit, _per_channel(scale, x), _per_channel(bias, x)).astype(x.dtype)


@lowering("GroupNormalization")
def group_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    batch, channels, *spatial = x.shape
    if num_groups < 1 or (isinstance(channels, int) and channels % num_groups):
        raise ModelError(f"{num_groups} groups do not divide {channels} channels")
    grouped = x.reshape(batch, num_groups, channels // num_groups, *spatial)
    unit = g.reshape(_standardized(g, grouped, range(2, grouped.rank), epsilon)[0], x.shape)
    return _affine(unit, _per_channel(scale, x), _per_channel(bias, x)).astype(x.dtype)


@lowering("LpNormalization")
@in_float32
def lp_normalization(g: Builder, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    norm = g.op(f"ReduceL{p}", x, g.const([axis]))
    return x / g.where(g.equal(norm, 0), dtypes.highest(x.dtype), norm)


@lowering("MeanVarianceNormalization")
@in_float32
def mean_variance_normalization(
    g: Builder, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Unlike the others, it adds epsilon to the deviation."""
    chosen = axis_list(axes or None, x.rank)
    centered = x - g.mean(x, chosen, keepdims=True)
    count = g.tensor(dims.product(x.shape[axis] for axis in chosen), x.dtype)
    return centered / (g.op("ReduceL2", centered, g.const(chosen)) / g.sqrt(count) + epsilon)


@lowering("LRN")
@in_float32
def local_response_normalization(
    g: Builder, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    batch, channels, *spatial = x.shape
    scaled = x
    if g.in_halves and alpha > 0:  # where a square overflows from 256 on
        scaled, alpha = x * alpha**0.5, 1
    squares = (scaled * scaled).reshape(batch, 1, channels, dims.product(spatial))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    means = g.op("AveragePool", squares, kernel_shape=(size, 1), pads=pads, count_include_pad=1)
    return x * (g.reshape(means, x.shape) * alpha + bias) ** -beta
