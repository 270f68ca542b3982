"""Each condition holds of a node that has what docs/targets.md says, and not of its near miss."""

import numpy as np
import pytest

import legato
from legato.legalize.targets.conditions import (
    Condition,
    OfAttribute,
    OfNode,
    OfOperand,
    parse_condition,
)
from legato.legalize.targets.forms import form_of, is_condition
from legato.legalize.targets.peculiarities import PECULIARITIES
from legato.lowerings.typed import typed_tensors
from tests.textual import parsed

INPUTS = """float[n, 4] x, float[3, 4] fixed, float[4, m] wide, float16[n, 4] half, float[0] none,
    int64[3] i, int64[3, 4] picks, int64[3, 2] few, int64[5, 4] many, float[n, 4, 6] line,
    float[n, 4, 6, 6] image, float[n, 4, 6, 6, 6] volume, float[f, 4, 3] filters,
    float[2, 4, 3, 8] q, float[2, 2, 3, 8] pairs, float[2, 4, 5, 8] keys, int64[2, 3] places,
    int64[1, 3] row, float[1, 4, 4] one, uint8[3, 3] bytes, float[n, 4, h, w] plane,
    float[1, 4, 20000] audio, float[1, 8, 1] mono, float[1, 8, 2] duo, bool going"""
SHAPES = {
    "square": (4, 4), "vector": (4,), "scalar": (), "k": (2, 4, 3), "k1": (1, 4, 3),
    "k3": (2, 4, 3, 3, 3), "depth": (4, 1, 3), "even": (4, 4, 3), "mask": (3, 3), "short": (3, 2),
    "spread": (1, 3), "angles": (9, 4), "slopes": (4, 1, 1), "gates": (1, 4, 6),
    "echo": (1, 4, 1), "column": (4, 1),
}  # fmt: skip
WEIGHTS = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()} | {
    "zero": [0], "first": [1], "last": [-1], "two": [0, 1], "ends": [2, 2], "nought": 0,
    "inner_pads": [0, 0, 1, 0, 0, 1], "outer_pads": [0, 1, 0, 0, 0, 0], "sizes": [2, 4, 3, 12],
    "corner": [0, 0, 0, 0, 1, 1], "back": [4, 4], "forth": [1, 4, 4],
    "odd_sizes": [2, 4, 3, 16], "deep_sizes": [2, 8, 3, 8], "u0": np.uint8(0), "u1": np.uint8(1),
    "i0": np.int8(0), "double": np.float32([1, 1, 2]), "halve": np.float32([1, 1, 0.5]),
    "deeper": np.float32([1, 2, 1]), "lots": [3840], "minus": np.float32(-1), "kept": [0, 4],
    "hop": 2, "one_each": [1, 1, 1, 1], "third": np.float32(1 / 3), "vast": np.float32(1e6),
    "heads": [0, 0, -1, 3], "cropped": [-1, 0, 0, 1, 0, 0],
}  # fmt: skip
SIZE = "s = Shape<end = 1>(x)"
DECODED = "a = DequantizeLinear(bytes, scalar)"
POOL = "MaxPool<kernel_shape = [2]"
QLINEAR = "QLinearMatMul(bytes, scalar, u0, bytes, scalar, u0, scalar"
WRAP = "up = Add(i, first)  low = Less(i, {})  j = Where(low, up, i); Gather(x, j)"
NMS = "NonMaxSuppression(one, one, first, {})"
SCAN = "Scan<num_scan_inputs = 1, body = step "
LOOP = "Loop<body = step (int64 t, bool c) => (d, r) {{ d = Not(c) r = Neg(x) }}>({}, going)"
# A condition, a node of which it holds and one of which it does not; others before a semicolon.
MISH = "a = Exp(x) b = Add(a, scalar) c = Log(b) d = Tanh(c)"
GELU = "a = Div(x, third) b = Erf(a) c = Add(b, scalar)"
NORM = "a = ReduceMean(one, last) b = Add(a, third) c = Sqrt(b) d = Div(one, c)"
SIDES = "a = Relu(one) b = Neg(one) c = Relu(b)"
CHOICE = """If(going) <then_branch = t () => (float[n, 4] p{1}) {{ p{1} = {0} }},
    else_branch = e () => (float[n, 4] r{1}) {{ r{1} = Neg(x) }}>"""
CASES = [
    ("dtype=float16", "Abs(half)", "Abs(x)"),
    ("out.dtype=bool", "IsNaN(x)", "Abs(x)"),
    ("float", "Abs(half)", "Abs(i)"),
    ("integer", "Abs(bytes)", "Abs(x)"),
    ("rank=3", "Abs(line)", "Abs(image)"),
    ("rank>3", "Abs(image)", "Abs(line)"),
    ("rank<4", "Abs(line)", "Abs(image)"),
    ("static", "Abs(fixed)", "Abs(x)"),
    ("symbolic", "Abs(x)", "Abs(fixed)"),
    ("symbolic-channels", "Abs(wide)", "Abs(x)"),
    ("symbolic-last", "Abs(wide)", "Abs(x)"),
    ("B.single", "Add(x, scalar)", "Add(x, vector)"),
    ("empty", "Abs(none)", "Abs(scalar)"),
    ("B.square", "MatMul(x, square)", "MatMul(x, wide)"),
    ("B.broadcast", "Add(x, vector)", "Add(vector, x)"),
    ("min.given", "Clip(x, scalar)", "Clip(x, , scalar)"),
    ("min.absent", "Clip(x, , scalar)", "Clip(x, scalar)"),
    ("in2.constant", "Max(x, x, vector)", "Max(vector, vector, x)"),
    ("computed", "Abs(x)", "Abs(vector)"),
    ("from=Neg", "a = Neg(x); Abs(a)", "a = Exp(x); Abs(a)"),
    ("derived", "a = Neg(square); Abs(a)", "a = RandomNormalLike(square); Abs(a)"),
    ("fed", "Abs(i)", f"{SIZE}; Abs(s)"),
    ("intricate", f"{SIZE}  a = Div(s, ends); Neg(a)", f"{SIZE}  a = Mul(s, ends); Neg(a)"),
    ("indices.negative", "Gather(x, last)", "Gather(x, first)"),
    ("indices.negative", "Gather(x, i)", "a = ArgMax(x); Gather(x, a)"),
    ("indices.negative", WRAP.format("last"), WRAP.format("zero")),
    ("negative", "Div(i, first)", f"{SIZE}; Div(s, first)"),
    ("negative", "a = Max(i, last); Div(a, first)", "a = Max(i, zero); Div(a, first)"),
    ("negative", "Mod(i, first)", "Add(i, first)"),
    ("y_zero_point.nonzero", "QuantizeLinear(x, scalar, u1)", "QuantizeLinear(x, scalar, u0)"),
    ("extreme", "Abs(x)", "Abs(i)"),
    ("mode=edge", 'Pad<mode = "edge">(line, inner_pads)', "Pad(line, inner_pads)"),
    ("mode=constant", "Pad(line, inner_pads)", 'Pad<mode = "edge">(k, inner_pads)'),
    ("dtype=1", "EyeLike<dtype = 1>(fixed)", "EyeLike(fixed)"),
    ("strides=1", "Conv(line, k)", "Conv<strides = [2]>(line, k)"),
    ("kernel_shape>2", "Conv(line, k)", f"{POOL}>(line)"),
    ("axis<0", "Softmax(x)", "Softmax<axis = 1>(x)"),
    ("alpha:set", "Elu<alpha = 2.0>(x)", "Elu<alpha = 1.0>(x)"),
    ("perm:absent", "Transpose(x)", "Transpose<perm = [1, 0]>(x)"),
    ("pads:uneven", "Conv<pads = [0, 1]>(line, k)", "Conv<pads = [1, 1]>(line, k)"),
    ("pads:asymmetric", "Conv<pads = [0, 1]>(line, k)", "Conv<pads = [1, 1]>(line, k)"),
    ("axis:first", "Softmax<axis = -3>(line)", "Softmax<axis = 1>(line)"),
    ("axes:inner", "ReduceSum(line, first)", "ReduceSum(x, first)"),
    ("axes:last", "Slice(x, zero, first, first)", "Slice(x, zero, first, zero)"),
    ("inputs>2", "Max(x, x, x)", "Max(x, x)"),
    ("outputs>1", f"y, z = {POOL}>(line)", f"{POOL}>(line)"),
    ("any-symbolic", "Add(vector, x)", "Add(vector, fixed)"),
    ("all-constant", "Add(square, vector)", "Add(fixed, vector)"),
    ("crossed-bounds", "Clip(i, first, last)", "Clip(i, last, first)"),
    ("since=13", "Abs(x)", "Relu(x)"),
    ("one-input", "Max(x)", "Max(x, x)"),
    ("no-contraction", 'Einsum<equation = "ij,ij->ij">(x, x)',
     'Einsum<equation = "ij,kj->ik">(x, x)'),
    ("repeated-input", "Add(x, x)", "Add(x, vector)"),
    ("mixed-floats", "Pow(x, half)", "Pow(x, first)"),
    ("short-mask", "Attention(q, q, q, short)", "Attention(q, q, q, mask)"),
    ("spread-mask", "Attention(q, q, q, spread)", "Attention(q, q, q, mask)"),
    ("grouped-heads", "Attention(q, pairs, pairs)", "Attention(q, keys, keys)"),
    ("rectangular", "Attention(q, keys, keys)", "Attention(q, pairs, pairs)"),
    ("volumetric", "Conv(volume, k3)", "Conv(line, k)"),
    ("same-padding", 'Conv<auto_pad = "SAME_LOWER">(line, k)', 'Conv<auto_pad = "VALID">(line, k)'),
    ("stride-over-kernel", "Conv<strides = [4]>(line, k)", "Conv<strides = [3]>(line, k)"),
    (
        "negative-padding",
        'Conv<strides = [4], auto_pad = "SAME_LOWER">(line, k)',
        'Conv<strides = [3], auto_pad = "SAME_LOWER">(line, k)',
    ),
    ("depthwise", "Conv<group = 4>(line, depth)", "Conv(line, k)"),
    ("equal-channels", "Conv(line, even)", "Conv<group = 4>(line, depth)"),
    ("single-filter", "Conv(line, k1)", "Conv(line, k)"),
    ("symbolic-filters", "Conv(line, filters)", "Conv(line, k)"),
    ("implied-strides", f"{POOL}>(line)", f"{POOL}, strides = [1]>(line)"),
    ("pads-reach-kernel", f"{POOL}, pads = [0, 2]>(line)", f"{POOL}, pads = [1, 1]>(line)"),
    ("implied-axis", "Softmax(x)", "Softmax<axis = -1>(x)"),
    ("one-class", "Softmax<axis = 0>(one)", "Softmax(one)"),
    ("around-product", "a = Reshape(one, back)  b = MatMul(a, square); Reshape(b, forth)",
     "a = Neg(square)  b = MatMul(a, square); Reshape(b, forth)"),
    ("far-corner", "Pad(line, corner)", "Pad(line, inner_pads)"),
    ("bare-rim", "ConvTranspose<strides = [2], output_padding = [1]>(line, even)",
     "ConvTranspose<strides = [2], output_padding = [1], pads = [1, 1]>(line, even)"),
    ("implied-epsilon", "RMSNormalization(x, vector)",
     "RMSNormalization<epsilon = 0.1>(x, vector)"),
    ("by-sizes", f"{SIZE}  a = Cast<to = 1>(s); Div(x, a)", "a = Neg(vector); Div(x, a)"),
    ("ellipsis", 'Einsum<equation = "...j->...">(x)', 'Einsum<equation = "ij->i">(x)'),
    ("uneven-ellipses", 'Einsum<equation = "...j,...j">(one, square)',
     'Einsum<equation = "...j,...j">(x, x)'),
    ("partial-indices", "GatherElements(fixed, few)", "GatherElements(fixed, many)"),
    ("more-indices", "GatherElements(fixed, many)", "GatherElements(fixed, picks)"),
    ("even-size", "LRN<size = 2>(image)", "LRN<size = 3>(image)"),
    ("broadcast-batch", "MatMul(one, line)", "MatMul(square, line)"),
    ("leading-axes", "Pad(line, outer_pads)", "Pad(line, inner_pads)"),
    ("leading-axes", "Resize(line, , deeper)", "Resize(line, , double)"),
    ("leading-axes", "Resize(q, , , deep_sizes)", "Resize(q, , , sizes)"),
    ("shrinks", "Resize(line, , halve)", "Resize(line, , double)"),
    ("fractional-nearest", "Resize(line, , halve)", 'Resize<mode = "linear">(line, , halve)'),
    ("fractional-nearest", "Resize(q, , , sizes)", "Resize(q, , , odd_sizes)"),
    ("no-repetition", 'Resize<nearest_mode = "floor">(line, , double)', "Resize(line, , double)"),
    ("no-repetition", "Resize(line, , halve)", 'Resize<mode = "linear">(line, , halve)'),
    ("rounded-size", "Resize(filters, , halve)", "Resize(line, , halve)"),
    ("rounded-size", 'Resize<keep_aspect_ratio_policy = "not_larger">(q, , , sizes)',
     "Resize(q, , , odd_sizes)"),
    ("mixed-signs", f"{QLINEAR}, i0)", f"{QLINEAR}, u0)"),
    ("shared-angles", "RotaryEmbedding(q, angles, angles, row)",
     "RotaryEmbedding(q, angles, angles, places)"),
    ("capitals", 'Einsum<equation = "Ij->I">(x)', 'Einsum<equation = "ij->i">(x)'),
    ("complex", "STFT<onesided = 0>(duo, hop, vector)", "STFT(mono, hop, vector)"),
    ("long-axis", "Conv(audio, k)", "Conv(line, k)"),
    ("many-picks", "y, z = TopK(audio, lots)", "y, z = TopK(audio, first)"),
    ("nonpositive-scale", "QuantizeLinear(x, minus)", "QuantizeLinear(x, scalar)"),
    ("half-byte", "QuantizeLinear<output_dtype = 22>(mask, scalar)",
     "QuantizeLinear<output_dtype = 22>(short, scalar)"),
    ("short-block", "QuantizeLinear<block_size = 3>(fixed, short)",
     "QuantizeLinear<block_size = 2>(fixed, short)"),
    ("stateless", f"{SCAN}(float[4] a) => (b) {{ b = Neg(a) }}>(fixed)",
     f"{SCAN}(float[4] s, float[4] a) => (b) {{ b = Add(s, a) }}>(vector, fixed)"),
    ("uncounted-scan", LOOP.format(""), LOOP.format("nought")),
    ("uneven-slopes", "PRelu(fixed, vector)", "PRelu(image, slopes)"),
    ("zero-in-shape", "Reshape(fixed, kept)", "Reshape(fixed, last)"),
    ("after-channel-scale", "a = Mul(x, vector); QuantizeLinear(a, scalar)",
     "a = Mul(x, scalar); QuantizeLinear(a, scalar)"),
    ("repeated-operand", "a = Tile(vector, first); MatMul(x, a)", "MatMul(x, square)"),
    ("repeated-operand", "a = Tile(vector, first) b = Concat<axis = 0>(a); MatMul(x, b)",
     "b = Concat<axis = 0>(x, x); MatMul(b, square)"),
    ("beyond-a-table", f"{DECODED} b = Softmax(a) c = Log(b); QuantizeLinear(c, scalar)",
     f"{DECODED} b = Tanh(a); QuantizeLinear(b, scalar)"),
    ("dequantized", f"{DECODED} b = Transpose(a); Gemm(b, mask)", "Gemm(x, square)"),
    ("spread-residual", "a = Conv(line, k) b = GlobalMaxPool(a); Add(a, b)",
     "a = Conv(line, k) b = Abs(a); Add(a, b)"),
    ("vast-scale", "QuantizeLinear(x, vast)", "QuantizeLinear(x, scalar)"),
    ("inferred-heads", "a = Add(line, scalar); Reshape(a, heads)", "Reshape(line, heads)"),
    ("after-extreme", "a = ReduceMin(x); QuantizeLinear(a, scalar)", "QuantizeLinear(x, scalar)"),
    ("no-square", "Pow(x, first)", "Pow(x, hop)"),
    ("wraps-twice", 'Pad<mode = "wrap">(x, one_each)', 'Pad<mode = "wrap">(fixed, one_each)'),
    ("round-threshold", NMS.format("scalar"), NMS.format("third")),
    ("of-input", "a = Add(x, scalar); Cast<to = 2>(a)", "a = Abs(x); Cast<to = 2>(a)"),
    ("other-name", "RandomNormalLike(x)", "RandomNormalLike(x) # /noise/RandomNormalLike"),
    ("strides-reshaped", "a = Reshape(x, last); Slice(a, zero, lots, zero, last)",
     "a = Reshape(x, last); Slice(a, zero, lots, zero, first)"),
    ("equal-states", "y, h, c = LSTM<hidden_size = 1>(line, gates, echo)",
     "y, h = LSTM<hidden_size = 1>(line, gates, echo)"),
    ("wraps", "Cast<to = 2>(i)", "a = Clip(i, nought, hop); Cast<to = 2>(a)"),
    ("column-bias", "Gemm(square, square, column)", "Gemm(square, square, vector)"),
    ("reverses-part", "Slice(fixed, last, zero, first, last)", "Slice(fixed, zero, first)"),
    ("false-bias", "a = MatMul(one, square); Add(a, column)",
     "a = MatMul(one, square); Add(a, vector)"),
    ("convolution-second", "a = Conv(line, k); Sub(scalar, a)",
     "a = Conv(line, k); Sub(a, scalar)"),
    ("weight-led", "a = Sub(gates, line); GlobalMaxPool(a)",
     "a = Sub(line, gates); GlobalMaxPool(a)"),
    ("strides-normalized", "a = Softmax(x); Slice(a, zero, lots, last, lots)",
     "a = Softmax(x); Slice(a, zero, lots, last, first)"),
    ("near-softplus", "a = Exp(x) b = Add(a, third); Log(b)",
     "a = Exp(x) b = Add(a, scalar); Log(b)"),
    ("near-layout", "a = LRN<size = 3>(plane); Transpose<perm = [0, 3, 1, 2]>(a)",
     "a = LRN<size = 3>(image); Transpose<perm = [0, 3, 1, 2]>(a)"),
    ("near-layout", "a = Transpose<perm = [0, 2, 3, 1]>(plane); LRN<size = 3>(a)",
     "a = Transpose<perm = [0, 3, 1, 2]>(plane); LRN<size = 3>(a)"),
    ("near-mish", f"{MISH}; Mul(vector, d)", f"{MISH}; Mul(x, d)"),
    ("near-gelu", f"{GELU} d = Mul(vector, c); Mul(d, third)",
     f"{GELU} d = Mul(x, c); Mul(d, third)"),
    ("near-norm", f"{NORM}; Mul(d, column)", f"{NORM}; Mul(d, vector)"),
    ("near-prelu", f"{SIDES} d = Mul(c, vector); Sub(a, d)",
     f"{SIDES} d = Mul(c, third); Sub(a, d)"),
    ("reads-symbolic", CHOICE.format("Abs(x)", 0),
     CHOICE.format("Abs(x)", 0).replace("(x)", "(fixed)").replace("[n,", "[3,")),
    ("of-truncated", "a = Cast<to = 6>(x); Cast<to = 9>(a)",
     "a = Cast<to = 6>(i); Cast<to = 9>(a)"),
    ("crops-all", "Pad(one, cropped)", "Pad(one, outer_pads)"),
    ("strides-reshaped",
     "a = Reshape(x, last) b = Concat<axis = 0>(vector, a); Slice(b, last, zero, zero, last)",
     "a = Reshape(x, last) b = Abs(a); Slice(b, last, zero, zero, last)"),
    ("nested", CHOICE.format(CHOICE.format("Abs(x)", 1), 0), CHOICE.format("Abs(x)", 0)),
    ("several-axes", "Slice(x, two, ends)", "Slice(x, zero, first)"),
]  # fmt: skip


def last_node(text):
    """Its name may follow a #."""
    text, _, name = text.partition(" # ")
    before, _, last = text.rpartition(";")
    nodes = f"{before} {last if last.startswith('y') else f'y = {last}'}"
    model = parsed(f"({INPUTS}) => (y) {{ {nodes} }}", 24, **WEIGHTS)
    model.graph.node[-1].name = name or "last"
    return typed_tensors(legato.load(model).module)["y"].node


@pytest.mark.parametrize(("word", "having", "lacking"), CASES)
def test_a_condition_holds_where_it_should(word, having, lacking):
    condition, node = parse_condition(word), last_node(having)
    assert str(condition) == word and is_condition(node.op, condition)
    assert condition in form_of(node)
    assert condition not in form_of(last_node(lacking))


def test_every_condition_has_a_case():
    tried = [parse_condition(word) for word, _, _ in CASES]
    assert {kind for kind, _, _ in tried} == {*OfOperand, *OfAttribute, *OfNode}
    assert set().union(*PECULIARITIES.values()) <= {value for _, _, value in tried}


@pytest.mark.parametrize(
    ("node", "word", "having", "lacking"),
    [("Abs(x)", "extreme", [1.0, -31.0], [1.0, -29.0]), ("Mod(i, first)", "negative", [-1], [0])],
)
def test_the_values_of_a_run_decide_what_any_may_otherwise_be(node, word, having, lacking):
    node = last_node(node)
    forms = (form_of(node, {node.inputs[0]: np.array(values)}) for values in (having, lacking))
    assert [parse_condition(word) in form for form in forms] == [True, False]


@pytest.mark.parametrize(
    ("word", "condition"),
    [
        ("constant", Condition(OfOperand.CONSTANT)),
        ("mode=constant", Condition(OfAttribute.EQUAL, "mode", "constant")),
        ("constant_value.rank<2", Condition(OfOperand.RANK_BELOW, "constant_value", 2)),
        ("from=com.microsoft::Gelu", Condition(OfOperand.FROM, "", "com.microsoft::Gelu")),
        ("outputs>1", Condition(OfNode.OUTPUTS_ABOVE, "", 1)),
        ("num_outputs>1", Condition(OfAttribute.ABOVE, "num_outputs", 1)),
    ],
)
def test_a_condition_is_parsed_by_what_it_is_about(word, condition):
    assert parse_condition(word) == condition and str(condition) == word


@pytest.mark.parametrize(
    "word", ["rank=high", "rank>", "V.constant", "W.group=1", "W.inputs>1", "group:odd", "shrinks"]
)
def test_what_conv_cannot_have_is_no_condition_of_it(word):
    assert not is_condition("Conv", parse_condition(word))
