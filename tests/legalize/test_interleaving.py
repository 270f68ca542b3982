"""For onnxruntime, a filter's gradient is a Conv of one sample."""

import pytest

import legato
from tests import oracles
from tests.textual import noise, parsed


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(
    ("op", "attributes", "image", "kernel"),
    [
        ("Conv", "pads = [1, 1, 1, 1]", (9, 10), (3, 3)),
        ("Conv", "pads = [2, 0, 1, 3], strides = [3, 2], dilations = [2, 1]", (12, 13), (2, 4)),
        ("Conv", 'auto_pad = "SAME_UPPER", strides = [2]', (20,), (5,)),
        ("Conv", "strides = [1, 1, 2]", (3, 4, 12), (2, 1, 3)),
        ("ConvTranspose", "strides = [2, 2], pads = [1, 1, 0, 1]", (5, 6), (3, 3)),
    ],
)
def test_the_gradient_of_a_filter_is_the_same(op, attributes, image, kernel, is_free):
    sizes = ", ".join(f"d{axis}" if is_free else str(n) for axis, n in enumerate(image))
    text = f"(float[n, 4, {sizes}] x) => (y) {{ y = {op}<{attributes}>(x, w) }}"
    model, feeds = legato.load(parsed(text, w=noise(4, 4, *kernel))), {"x": noise(3, 4, *image)}
    plain, quick = (
        model.grad("w", loss="mse", target=t).to_onnx() for t in ("onnx", "onnxruntime")
    )
    feeds["labels"] = noise(*legato.Session(model).run(None, feeds)[0].shape, seed=1)
    oracles.assert_close(oracles.on_onnxruntime(quick, feeds), oracles.on_onnxruntime(plain, feeds))
    dilations = (a.ints[-1] for n in quick.graph.node for a in n.attribute if a.name == "dilations")
    assert max(dilations) >= 4
