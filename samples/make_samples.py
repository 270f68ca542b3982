"""Writes spotter.onnx, decoder.onnx, attention.onnx and segmenter.onnx, with seeded random weights.

Usage: python samples/make_samples.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ATEN = "org.pytorch.aten"


class Net:
    """Collects nodes and weights. A node and its output have the same name."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], []

    def op(self, name, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def stored(self, name, value, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def normal(self, name, shape, deviation, mean=0):
        return self.stored(name, self.random.normal(mean, deviation, shape))

    def parameters(self, name, shape, fan_in, outputs):
        weight = self.normal(f"{name}.weight", shape, fan_in**-0.5)
        return weight, self.normal(f"{name}.bias", outputs, 0.1)

    def conv(self, name, x, inputs, outputs, size, stride=1):
        parameters = self.parameters(name, (outputs, inputs, size, size), inputs * size**2, outputs)
        return self.op(name, "Conv", x, *parameters, pads=[size // 2] * 4, strides=[stride] * 2)

    def upsample(self, name, x, inputs, outputs):
        """Doubles the height and width, in two groups and with dilated taps."""
        parameters = self.parameters(name, (inputs, outputs // 2, 3, 3), inputs, outputs)
        return self.op(
            name, "ConvTranspose", x, *parameters, group=2, strides=[2, 2], dilations=[3, 3],
            pads=[3] * 4, output_padding=[1, 1],
        )  # fmt: skip

    def pool(self, name, x, size):
        output_size = self.stored(f"{name}.size", [size, size], np.int64)
        return self.op(name, "adaptive_avg_pool2d", x, output_size, domain=ATEN)

    def norm(self, name, op, x, width, **attributes):
        scale = self.normal(f"{name}.weight", width, 0.1, mean=1)
        bias = self.normal(f"{name}.bias", width, 0.1)
        return self.op(name, op, x, scale, bias, epsilon=1e-5, **attributes)

    def linear(self, name, x, inputs, outputs, bias=True):
        weight = self.normal(f"{name}.weight", (inputs, outputs), inputs**-0.5)
        if not bias:
            return self.op(name, "MatMul", x, weight)
        product = self.op(f"{name}.product", "MatMul", x, weight)
        return self.op(name, "Add", product, self.normal(f"{name}.bias", outputs, 0.1))

    def attend(self, name, x, width, heads, **attributes):
        q, k, v = (self.linear(part, x, width, width, False) for part in ("query", "key", "value"))
        return self.op(
            name, "Attention", q, k, v, q_num_heads=heads, kv_num_heads=heads, **attributes
        )

    def model(self, name, inputs, outputs):
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 23)]
        opsets += [helper.make_opsetid(ATEN, 1)] * any(node.domain for node in self.nodes)
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def spotter(width=16, words=10):
    """A keyword spotter: one residual block that keeps every fifth frame, with SAME padding."""
    net = Net(seed=4)

    def strided(name, size):
        parameters = net.parameters(name, (width, 13, size), 13 * size, width)
        return net.op(name, "Conv", "frames", *parameters, strides=[5], auto_pad="SAME_UPPER")

    x = net.op("residual", "Add", strided("block", 9), strided("shortcut", 1))
    x = net.op("pool", "GlobalMaxPool", net.op("relu", "Relu", x))
    net.op("scores", "Softmax", net.linear("head", net.op("flat", "Flatten", x), width, words))
    return net.model("spotter", [floats("frames", 1, 13, 100)], [floats("scores", 1, words)])


def decoder():
    """Features of any height and width become an image of 12 by 12."""
    net = Net(seed=1)
    x = net.op("relu1", "Relu", net.upsample("up1", "x", 16, 16))
    x = net.op("relu2", "Relu", net.upsample("up2", x, 16, 8))
    x = net.conv("head", net.pool("pool", x, 12), 8, 3, size=3)
    net.op("image", "Tanh", x)
    inputs = [floats("x", "batch", 16, "height", "width")]
    return net.model("decoder", inputs, [floats("image", "batch", 3, 12, 12)])


def attention(width=32):
    """One causal transformer block."""
    net = Net(seed=2)
    x = net.norm("norm1", "LayerNormalization", "x", width)
    x = net.linear("project", net.attend("attention", x, width, 4, is_causal=1), width, width)
    residual = net.op("residual", "Add", "x", x)
    x = net.norm("norm2", "LayerNormalization", residual, width)
    x = net.op("gelu", "Gelu", net.linear("expand", x, width, 4 * width))
    net.op("y", "Add", residual, net.linear("contract", x, 4 * width, width))
    shape = ("batch", "sequence", width)
    return net.model("attention", [floats("x", *shape)], [floats("y", *shape)])


def segmenter(width=16, classes=5):
    """Classifies each pixel, with context from attention over a pooled grid, and scores itself."""
    net = Net(seed=3)
    x = net.conv("stem", "image", 3, width, size=3, stride=2)
    x = net.norm("stem.norm", "GroupNormalization", x, width, num_groups=2)
    x = net.conv("body", net.op("stem.relu", "Relu", x), width, width, size=3)
    x = net.norm("body.norm", "GroupNormalization", x, width, num_groups=4)
    features = net.op("features", "HardSwish", x)

    flat = net.stored("cells.shape", [0, width, 36], np.int64)
    x = net.op("cells", "Reshape", net.pool("pool", features, 6), flat)
    x = net.op("tokens", "Transpose", x, perm=[0, 2, 1])
    x = net.norm("tokens.norm", "LayerNormalization", x, width)
    x = net.op("channels", "Transpose", net.attend("attention", x, width, 2), perm=[0, 2, 1])
    x = net.op("grid", "Reshape", x, net.stored("grid.shape", [0, width, 6, 6], np.int64))
    size = net.stored("context.size", [16, 16], np.int64)
    context = net.op("context", "Resize", x, "", "", size, mode="linear", axes=[2, 3])

    x = net.op("joined", "Concat", features, context, axis=1)
    x = net.op("up.gelu", "Gelu", net.upsample("up", x, 2 * width, width))
    scores = net.op("scores", "LogSoftmax", net.conv("head", x, width, classes, size=1), axis=1)
    weight = net.stored("class_weight", np.linspace(0.5, 1.5, classes))
    net.op("loss", "NegativeLogLikelihoodLoss", scores, "labels", weight, ignore_index=255)
    labels = helper.make_tensor_value_info("labels", TensorProto.INT64, ("batch", 32, 32))
    outputs = [floats("loss"), floats("scores", "batch", classes, 32, 32)]
    return net.model("segmenter", [floats("image", "batch", 3, 32, 32), labels], outputs)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for make in (spotter, decoder, attention, segmenter):
        model = make()
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, folder / f"{make.__name__}.onnx")
