"""Small float models, and what onnxruntime makes of their quantized files."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime

from tests.classifier import model_of, normal


def residual_network():
    """Its channels differ in range by a factor of 30, as they do after a batch norm is folded."""
    text = """g (float[n, 3, 12, 12] x) => (float[n, 5] y) {
        [stem] c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        r1 = Relu (c1)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
        [inner] c2 = Conv <pads = [2, 1, 2, 1], dilations = [2, 1], group = 2> (p, w2)
        s = Add (c2, p)
        r2 = Relu (s)
        [depthwise] c3 = Conv <auto_pad = "SAME_UPPER", strides = [2, 2], group = 8> (r2, w3)
        h = HardSwish (c3)
        f = Flatten (h)
        [head] y = Gemm <transB = 1> (f, w4, b4)
    }"""
    gains = np.geomspace(1, 30, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    return model_of(
        text,
        w1=normal(8, 3, 3, 3) * gains / 5,
        b1=normal(8),
        w2=normal(8, 4, 3, 3) * gains / gains.reshape(2, 4, 1, 1).repeat(4, 0) / 6,
        w3=normal(8, 1, 3, 3) / gains / 3,
        w4=normal(5, 72),
        b4=normal(5),
    )


def tied_network():
    text = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 160] y) {
        e = Gather (table, input_ids)
        [up] m = MatMul (e, w)
        a = Add (m, b)
        h = Tanh (a)
        mask = Cast <to = 1> (attention_mask)
        column = Unsqueeze (mask, last)
        real = Mul (h, column)
        back = Transpose (table)
        [tied] y = MatMul (real, back)
    }"""
    weights = {"table": normal(160, 32), "w": normal(32, 32) / 6, "b": normal(32)}
    return model_of(text, **weights, last=np.array([-1]))


def tokens(count, seed=0):
    random = np.random.default_rng(seed)
    mask = np.arange(12) < random.integers(4, 13, (count, 1))
    return {"input_ids": random.integers(0, 160, (count, 12)), "attention_mask": np.int64(mask)}


def delicate_network():
    """The layer 'fine' reads a small signal on a large offset, which 256 levels cannot hold."""
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        [first] a = MatMul (x, w1)
        lifted = Add (a, offset)
        positive = Abs (lifted)
        [fine] b = MatMul (positive, w2)
        c = Tanh (b)
        [last] y = MatMul (c, w3)
    }"""
    w2 = normal(16, 16, seed=1) / 8
    weights = {"w1": normal(16, 16) / 4, "w2": w2 - w2.mean(0), "w3": normal(16, 16, seed=2)}
    return model_of(text, **weights, offset=np.full(16, 3000, np.float32))


def session_of(model, optimized=""):
    """With the fusions by which onnxruntime runs Q/DQ pairs in integers."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.intra_op_num_threads = str(optimized), 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def ops_run(model, folder):
    session_of(model, folder / "optimized.onnx")
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)


def error_of(quantized, source, feeds):
    got, expected = (session_of(model).run(None, feeds)[0] for model in (quantized, source))
    return np.linalg.norm(np.float64(got) - expected) / np.linalg.norm(np.float64(expected))
