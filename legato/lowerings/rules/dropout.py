"""The dropouts. All their randomness comes from `legato::Uniform`, which training replaces."""

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dtypes
from legato.lowerings.registry import lowering
from legato.lowerings.rules.arithmetic import widened
from legato.lowerings.rules.aten import ATEN

UNIFORM = "legato::Uniform"
_SELU_FLOOR = -1.7580993408473766  # what Selu tends to, and what alpha dropout drops to


@lowering(UNIFORM)
def uniform(g: Builder, like: Tensor, *, seed: int | None = None) -> Tensor:
    """float32 numbers in [0, 1), in the shape of `like`."""
    state = None if seed is None else float(seed)
    return g.op("RandomUniformLike", like, dtype=dtypes.to_onnx(dtypes.FLOAT32), seed=state)


def _drop(
    g: Builder,
    x: Tensor,
    ratio: Tensor | None,
    training: Tensor | None,
    *,
    seed: int | None = None,
    whole_channels: bool = False,
    alpha: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result, and where it was kept."""
    ratio = g.const(0.5) if ratio is None else ratio
    idle = training is None or (training.is_constant and not training.item())
    if training is None or idle or (ratio.is_constant and ratio.item() == 0):
        return x, g.full(x.shape, True, dtypes.BOOL)
    if ratio.value is not None and not 0 <= ratio.item() <= 1:
        raise ModelError(f"the dropout ratio must lie between 0 and 1, not {ratio.item()}")
    like = wide = widened(x)
    if whole_channels:
        if x.rank < 2:
            raise ModelError(f"feature dropout needs a rank of at least 2, not {x.rank}")
        like = g.full((*x.shape[:2], *(1,) * (x.rank - 2)), 0, dtypes.FLOAT32)
    p = g.where(training.reshape().astype(dtypes.BOOL), ratio.reshape().astype(wide.dtype), 0)
    kept = ~(g.op(UNIFORM, like, seed=seed) < p.astype(dtypes.FLOAT32))
    survival = g.where(p < 1, 1 - p, 1)  # at a ratio of 1 nothing is left to scale
    mask = kept.astype(wide.dtype)
    if not alpha:
        return (wide * (mask * (1 / survival))).astype(x.dtype), kept
    gain = 1 / g.sqrt((_SELU_FLOOR**2 * p + 1) * survival)  # restores a variance of 1
    y = wide * (mask * gain) + (1 - p - mask) * (_SELU_FLOOR * gain)
    return y.astype(x.dtype), kept


@lowering("Dropout")
@lowering("dropout", domain=ATEN)
def dropout(
    g: Builder,
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _drop(g, x, ratio, training, seed=seed)


@lowering("feature_dropout", "alpha_dropout", "feature_alpha_dropout", domain=ATEN)
def dropout_variant(g: Builder, x: Tensor, p: Tensor, train: Tensor, *, op_type: str) -> Tensor:
    return _drop(g, x, p, train, whole_channels="feature" in op_type, alpha="alpha" in op_type)[0]
