"""One exported sample of each function that PyTorch tests itself on. It needs `expecttest`."""

import contextlib
import io
import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from catalog import MODELS

import legato
from legato.comparing.difference import PROBED, difference
from legato.comparing.oracle import on_onnxruntime
from legato.engines.process import PASSABLE
from legato.ir import Arrays, Module

SEED = 1


@dataclass(frozen=True)
class Exported:
    name: str
    model: onnx.ModelProto
    feeds: Arrays
    expected: Arrays  # by PyTorch
    is_static: bool = False

    @property
    def module(self) -> Module:
        axes = (
            (f"{name}:{n}", size)
            for name, x in self.feeds.items()
            for n, size in enumerate(x.shape)
        )
        model = legato.load(self.model)
        return (model.convert(dims=dict(axes)) if self.is_static else model).module


def _export(info, chance: random.Random) -> Exported:
    """The sample's first operand is the model's input, and the others are constants."""
    import torch

    sample = chance.choice(list(info.sample_inputs("cpu", torch.float32, set_seed=False)))

    class Function(torch.nn.Module):
        def forward(self, x):
            return info.op(x, *sample.args, **sample.kwargs)

    x, file = sample.input.contiguous(), io.BytesIO()
    results = [y.numpy() for y in torch.utils._pytree.tree_leaves(Function()(x.clone()))]
    expected = {f"y{n}": y for n, y in enumerate(results)}
    free = {"x": list(range(x.ndim))} if chance.random() < 0.5 else None
    torch.onnx.export(
        Function(), (x.clone(),), file, input_names=["x"], output_names=list(expected),
        dynamic_axes=free, opset_version=chance.choice([11, 13, 17, 20]), dynamo=False,
    )  # fmt: skip
    return Exported(
        info.full_name, onnx.load_from_string(file.getvalue()), {"x": x.numpy()}, expected
    )


def _is_usable(sample: Exported) -> bool:
    """Whether it has only ordinary, finite arrays, and the file computes what PyTorch does."""
    arrays = [*sample.feeds.values(), *sample.expected.values()]
    if not all(x.size and x.dtype in PASSABLE and np.isfinite(x).all() for x in arrays):
        return False
    got = on_onnxruntime(sample.module, sample.feeds)
    return all(difference(name, got[name], y, PROBED).agrees for name, y in sample.expected.items())


def _exports() -> Iterator[Exported]:
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        chance = random.Random(f"{SEED} {info.full_name}")
        torch.manual_seed(chance.getrandbits(32))
        with contextlib.suppress(Exception):  # many functions have no export
            if _is_usable(sample := _export(info, chance)):
                yield sample


def exported_samples() -> list[Exported]:
    path = MODELS / f"exported-ops-{SEED}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(list(_exports())))
    return pickle.loads(path.read_bytes())
