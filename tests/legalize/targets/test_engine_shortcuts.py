"""Graphs that an engine fails on though it has each of their nodes, and what its target does."""

import contextlib
import importlib.util

import numpy as np
import pytest

import legato
from legato.engines.process import Engine, EngineError
from legato.legalize.targets.target import BUILT_IN
from legato.legalize.targets.target_file import find_target
from legato.probing import objections, patterns
from legato.probing.samples import Sample
from tests import oracles
from tests.textual import assert_alike, noise, parsed

PACKAGES = {"mnn": "MNN", "opencv": "cv2", "openvino": "openvino", "tract": "tract"}
X = np.float32([[41, 82, 3], [0, 123, 7]])
STORED = {
    "zero": np.float32(0), "one": np.float32(1), "prime": np.float32(41), "three": 3, "yes": True,
    "first": [0], "second": [1], "two": [2], "end": [3], "flat": [-1], "six": [6],
    "places": [[0, 1], [1, 0]], "w": noise(1, 8, 3), "r": noise(1, 8, 2), "state": noise(1, 2, 2),
    "leading": [0, 1], "boxes": np.arange(24, dtype=np.float32).reshape(1, 6, 4),
}  # fmt: skip
STEP = "(int64 i, bool c, float[2, 3] h) => (bool d, float[2, 3] k)"
RANGE = "m = ReduceMax<keepdims = 0>(x)  p = Range(zero, m, one)  s = Shape(p)"
# The engines that fail on each as it stands, and its nodes.
CASES = {
    "whole-quotient": ("mnn openvino tract", "q = Div(x, prime)  y = Floor(q)"),
    "decided-size-as-float": ("tract", f"{RANGE}  n = Cast<to = 1>(s)  y = Mul(x, n)"),
    "decided-size-of-ones": ("tract", f"{RANGE}  y = Expand(one, s)"),
    "decided-size-of-range": (
        "tract",
        """p = NonZero(x)  s = Shape(p)  l = Gather(s, second)  k = Squeeze(l)  n = Cast<to = 1>(k)
        y = Range(one, n, one)""",
    ),
    "stride-after-reshape": ("tract", "f = Reshape(x, flat)  y = Slice(f, first, six, first, two)"),
    "equal-states": (
        "tract",
        """u = Unsqueeze(x, first)  t = Concat<axis = 0>(u, u)  s = Sin(t)
        a, b, c = LSTM<hidden_size = 2>(s, w, r)  y = Add(a, c)""",
    ),
    "scalar-thresholds": (
        "tract",
        """f = Reshape(x, flat)  s = Unsqueeze(f, leading)
        i = NonMaxSuppression(boxes, s, three, zero, one)  y = Cast<to = 1>(i)""",
    ),
    "elements-of-slice": (
        "openvino",
        "s = Slice(x, first, two, second)  y = GatherElements(s, places)",
    ),
    "input-as-bytes": ("mnn", "b = Cast<to = 2>(x)  y = Cast<to = 1>(b)"),
    "largest-byte": (
        "mnn",
        "f = Floor(x)  b = Cast<to = 3>(f)  i = ArgMax<axis = 1>(b)  y = Cast<to = 1>(i)",
    ),
    "state-as-output": (
        "opencv",
        f"y = Loop(three, yes, x) <body = b {STEP} {{ d = Identity(c)  k = Sin(h) }}>",
    ),
    "state-read-again": (
        "opencv",
        f"""n = Neg(x)  l = Loop(three, yes, n) <body = b {STEP} {{ d = Identity(c)  k = Sin(h) }}>
        y = Add(l, n)""",
    ),
    "counter-as-index": (
        "opencv",
        f"""t = Transpose(x)  l = Loop(three, yes, x) <body = b {STEP} {{ d = Identity(c)
        g = Gather(t, i)  u = Unsqueeze(g, second)  v = Transpose<perm = [0, 1]>(u)
        k = Add(h, v) }}>  y = Neg(l)""",
    ),
}
FAILING = [(name, case) for case, (names, _) in CASES.items() for name in names.split()]
# By engine, samples of the probe that stand for a part of some published architecture.
PARTS = {
    "mnn": """Identity-filled-scalar Identity-GlobalAveragePool-of-a-weight
        Identity-MaxPool-of-a-negated-weight Identity-filled-halves""",
    "opencv": """Identity-conv-and-embedding Identity-quantized-gemm Identity-MaxPool-of-a-weight
        Identity-filled-halves Identity-attention-of-some-heads""",
    "openvino": """RNN-packed GRU-packed LSTM-packed Identity-quantized-conv-and-shape
        Identity-quantized-factor Identity-quantized-mask Identity-quantized-ReduceMean-of-tokens
        Identity-quantized-ReduceSum-of-tokens Identity-quantized-causal-pad
        Identity-quantized-padded-mean Identity-maximum-and-pair""",
    "tract": """Identity-between-pairs-Softmax Identity-between-pairs-Expand Identity-counting-down
        Identity-joined-into-Conv Identity-joined-into-MatMul""",
}
FAILING_PARTS = [(name, part) for name, parts in PARTS.items() for part in parts.split()]


def sample_of(part, is_static=False):
    row = next(row for row in (*patterns.SINGLES, *patterns.CHAINS) if row.id == part)
    return Sample(row, is_static, stores=False)


def model_of(nodes):
    used = {name: x for name, x in STORED.items() if name in nodes}
    return legato.load(parsed(f"(float[2, 3] x) => (y) {{ {nodes} }}", **used)).legalize("onnx")


@pytest.fixture(scope="module")
def engines():
    running = {}

    def engine(name):
        if importlib.util.find_spec(PACKAGES[name]) is None:
            pytest.skip(f"{name} is not installed")
        if name not in running:
            running[name] = stack.enter_context(Engine(name, None, 60))
        return running[name]

    with contextlib.ExitStack() as stack:
        yield engine


def is_as_probed(engine):
    """Another release may be right."""
    return find_target(engine.name).source.endswith(engine.title)


@pytest.mark.parametrize(("name", "case"), FAILING)
def test_what_is_written_means_the_same(name, case):
    source = model_of(CASES[case][1])
    assert_alike(source.legalize(name).to_onnx(), source.to_onnx(), x=X)


@pytest.mark.parametrize(("name", "case"), FAILING)
def test_it_is_right_on_the_engine(engines, name, case):
    engine, source = engines(name), model_of(CASES[case][1])
    expected = oracles.on_onnxruntime(source.to_onnx(), {"x": X})

    def assert_right(model):
        oracles.assert_close(list(engine.run(model.module, {"x": X}).values()), expected, 1e-5)

    assert_right(source.legalize(name))
    if is_as_probed(engine):
        with pytest.raises((EngineError, AssertionError)):
            assert_right(source)


@pytest.mark.parametrize(("name", "part"), FAILING_PARTS)
def test_a_part_is_rewritten_and_means_the_same(name, part):
    sample = sample_of(part)
    legal, report = legato.Model(sample.module).legalize_with_report(name)
    assert report.rewritten
    assert_alike(legal.to_onnx(), legato.Model(sample.module).to_onnx(), **sample.feeds)


@pytest.mark.parametrize(("name", "part"), FAILING_PARTS)
@pytest.mark.parametrize("is_static", [False, True])
def test_a_part_is_right_on_the_engine(engines, name, part, is_static):
    sample = sample_of(part, is_static)
    tolerance = 1e-3 if "halves" in part else 1e-5
    got = engines(name).run(legato.Model(sample.module).legalize(name).module, sample.feeds)
    oracles.assert_close(list(got.values()), list(sample.expected.values()), tolerance)


def test_tract_takes_a_size_whose_sign_is_not_known(engines):
    """As PyTorch's exporter writes the size after a stride of 2."""
    nodes = """s = Shape<end = 1>(x)  m = Sub(s, second)  h = Div(m, two)  n = Add(h, second)
        t = Concat<axis = 0>(n, flat)  y = Reshape(x, t)"""
    stored = {name: STORED[name] for name in ("second", "two", "flat")}
    source = parsed(f"(float[n, 3] x) => (float[a, b] y) {{ {nodes} }}", **stored)
    legal, x = legato.load(source).legalize("tract"), noise(6, 3)
    np.testing.assert_array_equal(
        engines("tract").run(legal.module, {"x": x})["y"], x.reshape(3, 6)
    )


def test_openvino_keeps_a_pair_whose_zero_point_is_negative():
    nodes = "q = QuantizeLinear(x, prime, low)  y = DequantizeLinear(q, prime, low)"
    stored = {"prime": STORED["prime"], "low": np.int8(-128)}
    source = parsed(f"(float[n, 3] x) => (float[n, 3] y) {{ {nodes} }}", **stored)
    assert not legato.load(source).legalize_with_report("openvino")[1].rewritten


@pytest.mark.parametrize("name", PACKAGES)
def test_a_probe_finds_the_keys_of_the_shipped_target(engines, name):
    engine, shipped = engines(name), find_target(name)
    for key in objections.SHORTCUTS if is_as_probed(engine) else ():
        is_set = getattr(shipped, key) != getattr(BUILT_IN["onnx"], key)
        assert bool(objections.to_shortcut(engine, key)) == is_set, key


def test_tract_draws_independent_noise(engines):
    draws = "y = RandomNormalLike(x)  z = RandomNormalLike(x)  u = RandomUniformLike(x)"
    source = parsed(f"(float[n] x) => (float[n] y, float[n] z, float[n] u) {{ {draws} }}")
    legal = legato.load(source).legalize("tract")
    y, z, u = engines("tract").run(legal.module, {"x": np.zeros(10**5, np.float32)}).values()
    moments = y.mean(), y.std(), z.std(), (y * z).mean(), u.mean(), u.var()
    np.testing.assert_allclose(moments, (0, 1, 1, 0, 1 / 2, 1 / 12), atol=0.03)


@pytest.mark.parametrize("name", ["mnn", "openvino"])
def test_words_that_32_bits_cannot_hold_are_refused(name):
    packing = "y = Pack<radix = 3, group_size = 39>(x)"
    source = parsed(f"(uint8[2, 39] x) => (uint8[2, 8] y) {{ {packing} }}", 28)
    with pytest.raises(legato.LegatoError, match="does not fit int32"):
        legato.load(source).legalize(name)
