from pathlib import Path

import numpy as np
import pytest

import legato
from legato.runtime.codegen import compiler

SAMPLES = Path(__file__).parents[3] / "samples"


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["attention", "decoder", "segmenter"])
def test_a_new_shape_needs_no_new_kernel(name, backward, monkeypatch):
    monkeypatch.setattr(compiler, "_loaded", {})
    model = legato.load(SAMPLES / f"{name}.onnx")
    session = legato.Session(model.grad(loss="mean", suffix="_d") if backward else model, threads=2)

    def run(size):
        feeds = {
            x.name: np.ones(
                [size if isinstance(n, str) else n for n in x.shape],
                np.float32 if "float" in x.type else np.int64,
            )
            for x in session.get_inputs()
        }
        session.run(None, feeds)
        return set(compiler._loaded)

    first = run(29)
    assert first
    assert run(23) == run(37) == first
