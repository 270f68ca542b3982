"""Moves that add If, Loop and lists: inline, as a local function, or within a branch."""

import re

import numpy as np
import onnx

from tests.random_graphs.draft import Rejected

_STEP = "b (int64{0} _i, bool{0} _c, _s) => (bool{0} _d, _t{1})"


def _iterated(x, y, steps):
    states = [x]
    for _ in range(steps):
        states.append(np.tanh(states[-1] + y))
    return states


# Each reads two float tensors of one shape, a count and a flag. Its own names begin with "_".
SNIPPETS = [
    ("_m = Mul(_x, _y)  _z = Sub(_m, _x)", lambda x, y, k, flag: x * y - x),
    (
        """_z = If(_flag) <then_branch = t () => (_p) { _p = Tanh(_x) },
            else_branch = e () => (_q) { _q = Mul(_x, _y) }>""",
        lambda x, y, k, flag: np.tanh(x) if flag else x * y,
    ),
    *(
        (
            f"""_z = Loop(_k, , _x) <body = {_STEP.format(shape, "")} {{
                _d = Identity(_c)  _a = Add(_s, _y)  _t = Tanh(_a) }}>""",
            lambda x, y, k, flag: _iterated(x, y, k)[-1],
        )
        for shape in ("", "[1]")
    ),
    (
        f"""_e, _z = Loop(_k, , _x) <body = {_STEP.format("", ", _r")} {{
            _d = Identity(_c)  _a = Add(_s, _y)  _t = Tanh(_a)  _r = Identity(_s) }}>""",
        lambda x, y, k, flag: np.stack(_iterated(x, y, k)[:-1]),
    ),
    (
        """_l = SequenceConstruct(_x)  _n = Neg(_y)  _m = SequenceInsert(_l, _n)
        _z = ConcatFromSequence<axis = -1>(_m)""",
        lambda x, y, k, flag: np.concatenate([x, -y], -1),
    ),
    (
        f"""_l = SequenceConstruct(_x)  _m = Loop(_k, , _l) <body = {_STEP.format("", "")} {{
            _d = Identity(_c)  _f = CastLike(_i, _y)  _a = Mul(_y, _f)
            _t = SequenceInsert(_s, _a) }}>
        _z = ConcatFromSequence<axis = 0, new_axis = 1>(_m)""",
        lambda x, y, k, flag: np.stack([x, *(y * np.float32(i) for i in range(k))]),
    ),
    (
        """_l = SplitToSequence<keepdims = 0>(_x)  _n = Constant<value = int64 {-1}>()
        _r = SequenceAt(_l, _n)  _z = Mul(_r, _y)""",
        lambda x, y, k, flag: x[-1] * y,
    ),
    (
        """_l = SequenceConstruct(_x, _y)  _n = Constant<value = int64 {1}>()
        _z = If(_flag) <then_branch = t () => (_p) { _p = SequenceAt(_l, _n) },
            else_branch = e () => (_q) { _q = Neg(_x) }>""",
        lambda x, y, k, flag: y if flag else -x,
    ),
]
_FORMAL = ["_x", "_y", "_k", "_flag"]


def _nodes(text):
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node)
    for node in nodes:
        for body in (attribute.g for attribute in node.attribute):
            for info in (*body.input, *body.output):
                if not info.type.WhichOneof("value"):
                    info.ClearField("type")
    return nodes


def structure(g):
    x = g.operand(range(1, 5))
    if not x.array.size:
        raise Rejected
    index = g.between(0, len(SNIPPETS) - 1)
    (text, formula), y = SNIPPETS[index], g.pick([v for v in g.pool if v.shape == x.shape])
    count, flag = (g.leaf(np.array(v), g.chance(0.3)) for v in (g.between(1, 3), g.chance(0.5)))
    name = f"Snippet{index}"
    z = g.add(name, x, y, count, flag, domain="local", oracle=lambda arrays: [formula(*arrays)])
    if g.chance(0.4):
        g.functions[name] = onnx.helper.make_function(
            "local", name, _FORMAL, ["_z"], _nodes(text), []
        )
        for number, node in enumerate(g.functions[name].node):
            node.name = f"n{number}"
        return
    if g.chance(0.3):
        text = f"""_z = If(_true) <then_branch = t () => (_w) {{ {text.replace("_z", "_w")} }},
            else_branch = e () => (_v) {{ {text.replace("_z", "_v")} }}>"""
    names = dict(zip(_FORMAL, g.nodes.pop().input), _z=z.name)
    names["_true"] = g.leaf(np.array(True), False).name if "_true" in text else None
    g.nodes += _nodes(re.sub(r"\b_\w+", lambda m: names.get(m[0], z.name + m[0]), text))
