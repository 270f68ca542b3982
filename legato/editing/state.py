"""`convert --weights`: putting the state of a training step back into its model."""

import re
from dataclasses import replace

import numpy as np

from legato.editing import lora
from legato.editing.layers import Layers
from legato.editing.restoring.separating import separated
from legato.editing.restoring.ties import retied
from legato.editing.weights import with_weights
from legato.errors import InputError
from legato.ir import Arrays, Module, Tensor, dims, dtypes
from legato.messages import suggestion

_MOMENT = re.compile(r"_(exp_avg|exp_avg_sq|momentum)$")
_COUNTER = re.compile(r"lr|step")  # either may end in a `--suffix`


def with_state(module: Module, state: Arrays) -> Module:
    """Arrays replace the weights of their names, and LoRA's pairs are merged."""
    module = separated(module)
    if lora.ALPHA not in state:  # as `grad` has done
        module = retied(module, state)
    stored = _stored(module)
    pairs = _adapters(module, state)
    adapted = {str(x.name): x for pair in pairs for x in (pair.a, pair.b)}
    known = {name: np.asarray(x.stored) for name, x in (stored | adapted).items()}
    for name, array in state.items():
        if name in known:
            _require_like(name, array, known[name])
        elif not _is_the_optimizers(name, array, known) and not (pairs and name == lora.ALPHA):
            raise InputError(f"the model stores no '{name}'{suggestion(name, known)}")
    if not known.keys() & state.keys():
        raise InputError("it holds no weight; save every output of the step that ends in _next")
    module = with_weights(module, {name: state[name] for name in stored.keys() & state.keys()})
    if not pairs:
        return module
    wide = {name: state[name].astype(dtypes.accumulator(x.dtype)) for name, x in adapted.items()}
    return lora.with_updates(module, _adapters(module, state), wide)


def _stored(module: Module) -> dict[str, Tensor]:
    """By name, the array that is behind each tensor which a step may hold as its state."""
    named = module.graph.by_name() | module.graph.inner_weights()
    behind = {name: x.behind({"Identity", "Cast"}) for name, x in named.items()}
    return {name: x for name, x in behind.items() if x.stored is not None}


def _adapters(module: Module, state: Arrays) -> list[lora.Adapter]:
    """Those whose matrices the state holds, at their rank."""
    found = []
    for layers in Layers(module.graph).by_weight().values():
        (named,) = lora.make_adapters(module, [layers], 1, 1, 0)
        a, b = (str(x.name) for x in (named.a, named.b))
        if a not in state and b not in state:
            continue
        if missing := [name for name in (a, b, lora.ALPHA) if name not in state]:
            raise InputError(f"it lacks '{missing[0]}', without which LoRA cannot be merged")
        alpha, rank = state[lora.ALPHA], max(1, state[a].shape[-1] if state[a].ndim else 1)
        _require_like(lora.ALPHA, alpha, np.array(1.0))
        (adapter,) = lora.make_adapters(module, [layers], rank, 1, 0)
        found.append(replace(adapter, scale=float(alpha) / rank))
    return found


def _is_the_optimizers(name: str, array: np.ndarray, weights: Arrays) -> bool:
    is_moment = _MOMENT.sub("", name) in weights
    return is_moment or (array.ndim == 0 and _COUNTER.match(name) is not None)


def _require_like(name: str, array: np.ndarray, old: np.ndarray) -> None:
    if array.shape != old.shape:
        shapes = dims.show(array.shape), dims.show(old.shape)
        raise InputError("'{}' has the shape {}, where the model needs {}".format(name, *shapes))
    is_float = old.dtype in dtypes.FLOATS
    if not (array.dtype in dtypes.FLOATS if is_float else array.dtype == old.dtype):
        raise InputError(f"'{name}' holds {array.dtype}, where the model needs {old.dtype}")
    if is_float and not np.isfinite(array).all() and np.isfinite(old).all():
        raise InputError(f"'{name}' is not finite; the training has diverged, so lower its rate")
