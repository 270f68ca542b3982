"""Samples that an engine takes for what they only resemble, or folds together without heed."""

import numpy as np

from legato.ir import dtypes
from legato.table.row import Row, Within, floats, given, ints

_RANDOM = np.random.default_rng(2)


def _stored(*shape: int) -> np.ndarray:
    return _RANDOM.uniform(0.5, 2, shape).astype(np.float32)


def _chain(tag: str, nodes: str, *inputs: object) -> Within:
    return Within("Identity", nodes, *inputs, tag=tag, opset=18)


# All sizes are equal, so that an engine finds a term to fit the wrong axis.
_CUBE, _IMAGE, _SQUARE = floats(4, 4, 4), floats(4, 4, 4, 4), floats(4, 4)
_FILTERS, _ROW, _COLUMN = _stored(4, 4, 1, 1), _stored(4), _stored(4, 1)
_MATRIX = _stored(4, 4)
_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mul", "Sub")
_NORM = """s = Mul(x0, x0) v = ReduceMean(s, x1) e = Add(v, x2) r = Sqrt(e) z = Div(x0, r)"""
_LAYER_NORM = """m = ReduceMean(x0, x1) d = Sub(x0, m) s = Pow(d, x5) v = ReduceMean(s, x1)
    e = Add(v, x2) r = Sqrt(e) z = Div(d, r) w = Mul(z, x3) y0 = Add(w, x4)"""
_BY_CHANNEL = {
    "BatchNormalization": "(d, x3, x3, x3, x3)", "GlobalAveragePool": "(d)", "GlobalMaxPool": "(d)"
}  # fmt: skip
_INNER = """If(x2) <then_branch = c () => (float[5, m] t) { t = Tanh(x0) },
    else_branch = d () => (float[5, m] u) { u = Mul(x0, x0) }>"""
_REGIONS = [[0.1, 0.2, 7.8, 2.1], [1.1, 1.3, 3.2, 6.1], [2.1, 2.2, 2.4, 2.9]]
_BEYOND = [[0, -1, 127, 128, -129, 255, 256, 32768, -40000, 70001]]

SINGLES = [
    Row("PRelu", _IMAGE, -_ROW, tag="along-the-last"),
    Row("Gemm", _SQUARE, _MATRIX, _COLUMN, opset=18, tag="column-bias"),
    *(Row("Slice", floats(5, 18), [start], [end], [1], [step], tag=f"part-reversed-{number}")
      for number, (start, end, step) in enumerate(((16, 5, -1), (21, -9, -2), (6, 5, -1)))),
    *(Row("Pad", floats(3, 4), [1, 0, 0, 2], np.float32(7), mode=mode, tag=f"idle-value-{mode}")
      for mode in ("edge", "reflect")),
    Row("Pad", ints(2, 9, low=-99, high=99, dtype="int8"), [0, 1, 0, 1], opset=19, tag="of-bytes"),
    *(Row("Concat", ints(3, 4, high=99, dtype=dtype), np.ones((3, 4), dtype), axis=0,
          tag=f"with-stored-{dtype}") for dtype in ("int8", "uint8")),
    Row("Pad", floats(1, 3), [-1, 1, 1, 1], tag="cropping-all"),
    Row("Tile", floats(2, 3, 4, 5), given([3, 2, 4, 2], np.int64), tag="fed-repeats"),
    Row("Mod", given([49.8, 1, 6]), given([0.1, 0.1, 0.2]), fmod=1, tag="near-multiples"),
    *(Row("RoiAlign", floats("n", 2, 7, 9), given(_REGIONS), ints(3, high=1), mode=mode,
          output_height=bins, output_width=bins + 1, sampling_ratio=ratio, spatial_scale=scale,
          coordinate_transformation_mode="output_half_pixel" if ratio else "half_pixel",
          opset=18, tag=f"{mode}-{bins}-{ratio}-{scale}")
      for mode in ("avg", "max") for bins in (2, 7) for ratio in (0, 2) for scale in (1.0, 0.6)),
    Row("Asinh", given([1e20, -1e20, 1, 2] * 8), tag="huge"),
    *(Row("ReduceMean", given([1, 2, 2], dtype), tag=f"of-integers-{dtype}")
      for dtype in ("int32", "int64")),
    Row("Pow", ints(5, high=9), np.int64(2), tag="square-of-int64"),
    *(Row(op, _IMAGE, _FILTERS, floats(4), tag="fed-bias") for op in ("Conv", "ConvTranspose")),
    Row("ConvTranspose", _IMAGE, floats(4, "n", "m", "m"), tag="symbolic-filters"),
]  # fmt: skip

# They end in a cast to floats, since an engine may wrap only as it hands out a result.
AMID_OTHERS = [
    *(Within("Cast", f"c = Cast <to = {dtypes.to_onnx(np.dtype(to))}> (x0) y0 = Cast <to = 1> (c)",
             given(_BEYOND, np.int32), opset=18, tag=f"wraps-{to}")
      for to in ("int8", "uint8", "int16", "uint16")),
    *(Within(op, f"c = {op}(x0, x1) y0 = Cast <to = 1> (c)", given([top, 3], dtype),
             given([100, 100], dtype), opset=18, tag=f"overflows-{dtype}")
      for op in ("Add", "Mul", "Sub")
      for dtype, top in (("int8", -128 if op == "Sub" else 127), ("uint8", 255), ("uint16", 65535),
                         ("int16", -32768 if op == "Sub" else 32767))),
]  # fmt: skip

CHAINS = [
    _chain("nested-ifs", f"""v = If(x1) <then_branch = a () => (float[5, m] p) {{ p = {_INNER} }},
           else_branch = b () => (float[5, m] q) {{ q = {_INNER} }}>
           n = Neg(v) c = Concat <axis = 1> (v, n) r = Reshape(c, x3) s = Mul(r, r)
           y0 = Sub(s, r)""",
           floats(5, "m"), given(True, bool), given(True, bool), [-1, 30]),
    *(_chain(f"number-with-axes-{op}", f"c = Conv(x0, x1) y0 = {op}(x2, c)", _IMAGE, _FILTERS,
             _stored(1, 1, 1, 1)) for op in (*_ARITHMETIC, "Greater")),
    _chain("number-with-axes-PRelu", "c = Conv(x0, x1) y0 = PRelu(c, x2)", _IMAGE,
           _stored(3, 4, 1, 1), _stored(1, 1, 1, 1)),
    *(_chain(f"number-adding-axes-{op}", f"t = Transpose(x0) y0 = {op}(t, x1)", floats(3, 4, low=1),
             _stored(1, 1, 1)) for op in (*_ARITHMETIC, "Pow")),
    *(_chain(f"product-and-more-axes-{op}", f"m = MatMul(x0, x1) y0 = {op}(m, x2)", _SQUARE,
             _MATRIX, _stored(1, 1, 1)) for op in ("Add", "Div", "Mul", "Sub")),
    *(_chain(f"convolution-and-more-axes-{op}", f"c = Conv(x0, x1) y0 = {op}(c, x2)", _IMAGE,
             _FILTERS, _stored(1, 1, 1, 1, 1)) for op in ("Add", "Div", "Mul", "Sub")),
    _chain("residual-of-one-pixel", "c = Conv <pads = [1, 1, 1, 1]> (x0, x1) y0 = Sub(x0, c)",
           floats(1, 4, 1, 1), _stored(4, 4, 3, 3)),
    _chain("width-first", "c = Conv(x0, x1) y0 = Transpose <perm = [0, 3, 1, 2]> (c)",
           floats(1, 4, 3, 4), _FILTERS),
    _chain("transposed-into-Conv", "t = Transpose <perm = [0, 2, 3, 1]> (x0) y0 = Conv(t, x1)",
           floats(1, 4, 4, 3), _FILTERS),
    _chain("false-bias-MatMul", "m = MatMul(x0, x1) y0 = Add(m, x2)", _CUBE, _MATRIX, _COLUMN),
    _chain("false-bias-Conv", "c = Conv(x0, x1) y0 = Add(c, x2)", _IMAGE, _FILTERS, _ROW),
    *(_chain(f"false-bias-{op}", f"c = Conv(x0, x1) r = Relu(c) y0 = {op}(r, x2)", _IMAGE, _FILTERS,
             -_stored(4, 1, 1)) for op in ("Add", "Sum")),
    *(_chain(f"convolution-second-{op}", f"c = Conv(x0, x1) y0 = {op}(x2, c)",
             floats(2, 4, 5, 5, low=1), _stored(4, 4, 3, 3), _stored(4, 1, 1))
      for op in ("Div", "Sub")),
    _chain("scaled-product-with-a-vector", "m = MatMul(x1, x0) y0 = Mul(m, x2)", floats(4), _MATRIX,
           _ROW),
    *(_chain(f"weight-first-{op}", f"c = Conv(x0, x1) d = Sub(x2, c) y0 = {op}{operands}", _IMAGE,
             _FILTERS, _stored(4, 4, 4, 4), _ROW) for op, operands in _BY_CHANNEL.items()),
    *(_chain(f"of-weights-{op}", f"d = Neg(x1) p = {op}(d, x2) y0 = Add(p, x0)", floats(1),
             _stored(2, 4, 4, 4), _FILTERS) for op in ("Conv", "ConvTranspose")),
    _chain("stride-after-Softmax-Slice", "s = Softmax(x0) y0 = Slice(s, x1, x2, x3, x3)", _CUBE,
           [0], [4], [2]),
    _chain("stride-after-Softmax-Conv", "s = Softmax(x0) y0 = Conv <strides = [2, 2]> (s, x1)",
           _IMAGE, _FILTERS),
    _chain("stride-after-a-sum", "r = Reshape(x0, x1) a = Add(r, r) y0 = Slice(a, x2, x3, x2, x4)",
           floats(4, 12), [6, -1], [0], [5], [3]),
    _chain("almost-a-softplus", "a = Exp(x0) b = Exp(x1) s = Add(a, b) y0 = Log(s)", _CUBE, _CUBE),
    _chain("mish-of-another", "e = Exp(x0) s = Add(e, x2) l = Log(s) t = Tanh(l) y0 = Mul(x1, t)",
           _CUBE, _CUBE, np.float32(1)),
    _chain("gelu-of-another", """a = Div(x0, x2) e = Erf(a) p = Add(e, x3) m = Mul(x1, p)
           y0 = Mul(m, x4)""", _CUBE, _CUBE, *np.array([2**0.5, 1, 0.5], np.float32)),
    _chain("norm-with-several-epsilons", f"{_NORM} y0 = Mul(z, x3)", _CUBE, [-1], _ROW, _ROW),
    _chain("norm-with-a-column-scale", f"{_NORM} y0 = Mul(z, x3)", _CUBE, [-1], np.float32(0.01),
           _COLUMN),
    _chain("norm-with-a-column-bias", _LAYER_NORM, _CUBE, [-1], np.float32(0.01), _ROW, _COLUMN,
           np.float32(2)),
    _chain("inverted-norm", _LAYER_NORM.replace("Div(d, r)", "Div(r, d)"), _CUBE, [-1],
           np.float32(0.01), _ROW, _ROW, np.float32(2)),
    _chain("truncated-to-bool", "i = Cast <to = 6> (x0) y0 = Cast <to = 9> (i)", _SQUARE),
    _chain("softmax-dropping-its-axis", """e = Exp(x0) s = ReduceSum <keepdims = 0> (e, x1)
           y0 = Div(e, s)""", _CUBE, [-1]),
    _chain("prelu-along-the-last-Sub", """r = Relu(x0) n = Neg(x0) q = Relu(n) m = Mul(q, x1)
           y0 = Sub(r, m)""", _CUBE, _ROW),
    _chain("prelu-along-the-last-Add", """r = Relu(x0) a = Abs(x0) d = Sub(x0, a) m = Mul(d, x1)
           h = Mul(m, x2) y0 = Add(r, h)""", _CUBE, _ROW, np.float32(0.5)),
]  # fmt: skip
