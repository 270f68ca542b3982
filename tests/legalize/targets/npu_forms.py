"""Single nodes, and what each NPU's toolchain made of them as they stand. To record that again:

python -m tests.legalize.targets.npu_forms ENGINE [INTERPRETER]
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

import legato
from legato.engines.process import Engine, EngineError
from tests import oracles
from tests.textual import noise, parsed

RECORDED = Path(__file__).with_name("recorded")
IMAGE = (1, 4, 8, 8)
WEIGHTS = {
    "w": noise(4, 4, 3, 3),
    "w3": noise(4, 4, 2, 2, 2),
    "depth": noise(4, 1, 3, 3),
    "m": noise(8, 8),
    "v": noise(8),
    "back": np.int64([-1, 2]),
    "twice": np.float32([1, 1, 2, 2]),
    "third": np.float32([1, 1, 0.3, 0.3]),
    "bias": noise(4),
    "corner": np.int64([0, 0, 0, 0, 0, 0, 1, 1]),
    "crop": np.int64([0, 0, -1, 1, 0, 0, 1, -1]),
}
FORMS = {
    **{op: (f"{op}(x)", IMAGE) for op in ("Relu", "Mish", "Softplus", "HardSigmoid", "Erf")},
    **{op: (f"{op}(x)", IMAGE) for op in ("Softsign", "Selu", "Neg", "Abs", "Ceil")},
    "Conv": ("Conv<pads = [1, 1, 1, 1]>(x, w)", IMAGE),
    "depthwise Conv": ("Conv<group = 4, strides = [2, 2], pads = [1, 1, 1, 1]>(x, depth)", IMAGE),
    "Conv in 3-D": ("Conv<pads = [1, 0, 1, 0, 1, 0], strides = [2, 1, 2]>(x, w3)", (1, 4, 4, 4, 4)),
    "dilated ConvTranspose": ("ConvTranspose<dilations = [2, 2], strides = [2, 2]>(x, w)", IMAGE),
    "output_shape": ("ConvTranspose<strides = [2, 2], output_shape = [16, 16]>(x, w)", IMAGE),
    "MaxPool": ("MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)", IMAGE),
    "dilated MaxPool": ("MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", IMAGE),
    "counted padding": (
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)",
        IMAGE,
    ),
    "counted padding and ceil_mode": (
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1,"
        " strides = [2, 2], ceil_mode = 1>(x)",
        IMAGE,
    ),
    "scaled Gemm": ("Gemm<alpha = 0.5, beta = 2.0>(x, m, v)", (3, 8)),
    "bare LayerNormalization": ("LayerNormalization(x, v, v)", (1, 3, 8)),
    "Gather from the back": ("Gather<axis = 1>(x, back)", IMAGE),
    "nearest Resize": (
        'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , twice)',
        IMAGE,
    ),
    "Resize that rounds up": ('Resize<nearest_mode = "ceil">(x, , twice)', IMAGE),
    "linear Resize": ('Resize<mode = "linear">(x, , twice)', IMAGE),
    "Resize to a rounded size": ('Resize<mode = "linear">(x, , third)', IMAGE),
    "cubic Resize": ('Resize<mode = "cubic">(x, , twice)', IMAGE),
    "Pad that crops": ("Pad(x, crop)", IMAGE),
    "Pad at the far corner": ("Pad(x, corner)", IMAGE),
    "output_padding": (
        "ConvTranspose<strides = [3, 3], output_padding = [2, 1]>(x, w, bias)",
        IMAGE,
    ),
    "Cast of bytes": ("Cast<to = 1>(x)", IMAGE, "uint8"),
    "Cast to bool": ("Cast<to = 9>(x)", IMAGE, "int32"),
    "Softmax": ("Softmax(x)", IMAGE),
    "LogSoftmax": ("LogSoftmax<axis = 1>(x)", IMAGE),
}


def sample(name):
    """The model and its feeds."""
    call, shape, *integer = FORMS[name]
    dtype, x = (*integer, "float")[0], 8 * noise(*shape, seed=1)
    model = parsed(f"({dtype}{list(shape)} x) => (y) {{ y = {call} }}", 19)
    read = (name for name in WEIGHTS if name in model.graph.node[0].input)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(WEIGHTS[n], n) for n in read)
    return onnx.shape_inference.infer_shapes(model), {
        "x": x.astype(int).astype(dtype) if integer else x
    }


def outcome(engine, model, feeds, expected):
    try:
        got = engine.run(model.module, feeds)
        oracles.assert_close(list(got.values()), expected, 1e-2)
    except EngineError:
        return "refused"
    except AssertionError:
        return "wrong"
    return "on the CPU" if engine.on_cpu else "right"


def record(name, python=None):
    """Each node's outcome as it stands. That after legalizing is only printed."""
    found = {}
    with Engine(name, python) as engine:
        for form in FORMS:
            model, feeds = sample(form)
            source, expected = legato.load(model), oracles.on_onnxruntime(model, feeds)
            found[form] = outcome(engine, source, feeds, expected)
            after = outcome(engine, source.legalize(name), feeds, expected)
            print(f"{form}: {found[form]}; legalized: {after}")
    (RECORDED / f"{name}.json").write_text(json.dumps(found, indent=4) + "\n", encoding="utf-8")


if __name__ == "__main__":
    record(*sys.argv[1:])
