"""The layout pass keeps results, and leaves the fewest Transposes."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest

import legato
from legato.layout.driver import with_fewest_transposes
from legato.lowerings.typed import typed
from tests import oracles
from tests.random_graphs.draft import Draft
from tests.random_graphs.moves import MOVES
from tests.textual import noise, parsed

FIRST, LAST = "Transpose<perm = [0,3,1,2]>", "Transpose<perm = [0,2,3,1]>"


def laid_out(model, feeds, **options):
    """The pass's graph, once onnxruntime has confirmed its results and its tensors' shapes."""
    module = legato.load(model).module
    graph = with_fewest_transposes(typed(module), **options)
    inner = [y for node in graph.nodes for y in node.results() if y.known_shape is not None]
    extra = [legato.ir.Output(f"inner{index}", y) for index, y in enumerate(inner)]
    opened = replace(module, graph=replace(graph, outputs=graph.outputs + extra))
    written = legato.Model(opened).convert(opset=module.opset).to_onnx()
    got, expected = (oracles.on_onnxruntime(each, feeds) for each in (written, model))
    oracles.assert_close(got[: len(expected)], expected, 2e-4)
    for y, array in zip(inner, got[len(expected) :], strict=True):
        assert all(n == m for n, m in zip(y.shape, array.shape, strict=True) if isinstance(n, int))
    return graph


def ops(graph):
    return [node.op for node in graph.walk() if node.op != "Constant"]


def ints(*values):
    return np.array(values, np.int64)


CONSTANTS = {
    "c": noise(3, 1, 1), "row": noise(5), "full": noise(1, 3, 4, 5), "s": np.float32(0.1),
    "scales": np.float32([0.1, 0.2, 0.3]), "zeros": np.int8([0, 1, -1]), "zero": np.int8(0),
    "codes": np.int8([1, -5, 9]).reshape(3, 1, 1), "one": ints(1), "two": ints(2),
    "begin": ints(0, 1), "end": ints(9, 3), "pads": ints(0, 0, 1, 2, 0, 0, 2, 0),
    "repeats": ints(1, 2, 1, 3), "zoom": np.float32([1, 1, 2, 3]), "channel": np.int64(1),
    "hw": ints(2, -1), "picks": ints(2, 0), "flat": ints(0, 3, -1), "halves": ints(0, 3, 2, -1, 5),
    "sizes": ints(1, 2), "last": ints(-1), "count": np.int64(3), "yes": np.bool_(True),
}  # fmt: skip

# Each makes `b` from `a`, which has its channels first.
FOLLOWERS = [
    "b = Relu(a)",
    "b = Clip(a, s)",
    "b = PRelu(a, c)",
    "t = Add(a, row) b = Mul(full, t)",
    "t = Less(a, c) b = Where(t, a, row)",
    "t = ReduceMax<keepdims = 0>(a, begin) b = Add(a, t)",
    "t = ReduceMean(a, hw) b = Sub(a, t)",
    "t = ReduceSum<keepdims = 0>(a, one) b = Unsqueeze(t, one)",
    "t = ArgMax<axis = 1>(a) b = GatherElements<axis = 1>(a, t)",
    "t = ArgMin<axis = -1>(a) u = ReduceMax(a, last) b = ScatterElements<axis = 3>(a, t, u)",
    "b = Concat<axis = 1>(a, a)",
    "t, b = Split<axis = 1>(a, sizes)",
    "b = Slice(a, begin, end)",
    "b = Slice(a, begin, end, hw)",
    "b = Pad(a, pads)",
    'b = Pad<mode = "reflect">(a, pads)',
    "b = Pad(a, repeats, s, hw)",
    "b = Tile(a, repeats)",
    "b = Resize(a, , zoom)",
    "b = Softmax<axis = 1>(a)",
    "b = LogSoftmax(a)",
    "b = CumSum(a, channel)",
    "b, t = TopK<axis = 1>(a, two)",
    "b = Gather<axis = 1>(a, picks)",
    "t = Shape(a) u = ReduceMax(a, one) b = Expand(u, t)",
    "t = Shape(a) u = ConstantOfShape(t) b = Max(a, u)",
    "t = Reshape(a, flat) u = Softmax(t) v = Shape(a) b = Reshape(u, v)",
    "t = Reshape(a, halves) u = Softmax<axis = 2>(t) v = Shape(a) b = Reshape(u, v)",
    "t = QuantizeLinear(a, scales, zeros) b = DequantizeLinear(t, scales, zeros)",
    "t = DequantizeLinear<axis = 0>(codes, scales, zeros) b = Add(a, t)",
    """t = ReduceMax<keepdims = 0>(a) u = Less(s, t) b = If(u) <
        then_branch = g () => (p) { p = Add(a, c) }, else_branch = g () => (q) { q = Neg(a) }>""",
    """b = Loop(count, yes, a) <body = g (int64 i, bool go, state) => (bool on, next) {
        on = Identity(go) t = Mul(state, a) next = Add(t, c) }>""",
]


def between_transposes(body, shape, ending=f"y = {LAST}(b)"):
    text = f"(float[{shape}] x) => (y) {{ a = {FIRST}(x) {body} {ending} }}"
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    return parsed(text, 19, **{name: x for name, x in CONSTANTS.items() if name in words})


@pytest.mark.parametrize("shape", ["2,4,5,3", "n,4,5,3"])
@pytest.mark.parametrize("body", FOLLOWERS)
def test_an_op_follows_so_that_the_transposes_around_it_cancel(body, shape):
    graph = laid_out(between_transposes(body, shape), {"x": noise(2, 4, 5, 3)})
    assert "Transpose" not in ops(graph)


def test_a_reshape_follows_with_every_size_symbolic():
    body = "t = Reshape(a, flat) u = Softmax(t) v = Shape(a) b = Reshape(u, v)"
    graph = laid_out(between_transposes(body, "n,h,w,3"), {"x": noise(2, 4, 5, 3)})
    assert "Transpose" not in ops(graph)


def test_a_fixed_node_keeps_its_layout():
    model = between_transposes("t = Relu(a) b = Softmax(t)", "2,4,5,3")
    graph = laid_out(model, {"x": noise(2, 4, 5, 3)}, fixed=lambda node: node.op == "Softmax")
    assert ops(graph) == ["Relu", "Transpose", "Softmax", "Transpose"]


@pytest.mark.parametrize("shape", ["2,4,5,3", "n,h,w,3"])
def test_pooled_features_are_flattened_without_a_transpose(shape):
    model = between_transposes("b = ReduceMean(a, hw)", shape, "y = Flatten(b)")
    assert ops(laid_out(model, {"x": noise(2, 4, 5, 3)})) == ["ReduceMean", "Reshape"]


def test_axes_of_size_one_move_without_a_transpose():
    model = between_transposes("", "n,1,1,k", "y = Identity(a)")
    assert "Transpose" not in ops(laid_out(model, {"x": noise(2, 1, 1, 3)}))


def test_a_transpose_goes_on_the_integers_and_loses_its_pair():
    pair = "{0} = QuantizeLinear({1}, s, zero) {2} = DequantizeLinear({0}, s, zero)".format
    text = f"""(float[2,4,5,3] x) => (y) {{
        r = Relu(x) {pair("q", "r", "d")} t = {FIRST}(d) {pair("p", "t", "e")}
        y = MatMul(e, w) }}"""
    model = parsed(text, 19, s=np.float32(0.1), zero=np.int8(3), w=noise(5, 2))
    got = ops(laid_out(model, {"x": noise(2, 4, 5, 3)}))
    assert got == ["Relu", "QuantizeLinear", "Transpose", "DequantizeLinear", "MatMul"]


def test_a_pair_with_another_scale_stays():
    text = f"""(int8[2,4,5,3] x) => (y) {{
        d = DequantizeLinear(x, s, zero) t = {FIRST}(d) y = QuantizeLinear(t, other, zero) }}"""
    model = parsed(text, 19, s=np.float32(0.1), other=np.float32(0.3), zero=np.int8(3))
    assert "QuantizeLinear" in ops(laid_out(model, {"x": np.int8(20 * noise(2, 4, 5, 3))}))


@pytest.mark.parametrize("block, scale", [(0, (4,)), (2, (3, 2))])
def test_quantized_weights_are_permuted_as_codes(block, scale):
    text = f"""(float[2,4] x) => (y) {{
        d = DequantizeLinear<axis = -1, block_size = {block}>(w, s)
        t = Transpose(d) y = MatMul(x, t) }}"""
    model = parsed(text, 21, w=np.int8(20 * noise(3, 4)), s=abs(noise(*scale)))
    assert ops(laid_out(model, {"x": noise(2, 4)})) == ["DequantizeLinear", "MatMul"]


def test_a_captured_tensor_is_transposed_once_outside_the_loop():
    text = """(float[3,3] x) => (y) { y = Loop(count, , x) <
        body = g (int64 i, bool go, state) => (bool on, next) {
            on = Identity(go) t = Transpose(x) next = MatMul(state, t) }> }"""
    graph = laid_out(parsed(text, 19, count=np.int64(2)), {"x": noise(3, 3)})
    assert ops(graph) == ["Transpose", "Loop", "MatMul"]


def network(rng, count):
    """Nodes as (op, operands). A Trilu is fixed, and a flipped one works on the transpose."""
    nodes = []
    for index in range(1, count + 1):
        op = rng.choice(["Add", "Add", "Trilu", "flipped", "flipped"])
        nodes.append((op, rng.integers(max(index - 4, 0), index, 2 if op == "Add" else 1)))
    return nodes


def fewest_by_trying_all(nodes, outputs):
    adds = [index for index, (op, _) in enumerate(nodes, 1) if op == "Add"]
    counts = []
    for flips in itertools.product([False, True], repeat=len(adds)):
        held = {(0, False)} | {(y, False) for y in outputs}
        for index, (op, operands) in enumerate(nodes, 1):
            is_flipped = dict(zip(adds, flips)).get(index, op == "flipped")
            held |= {(x, is_flipped) for x in (index, *operands)}
        counts.append(len(held) - len(nodes) - 1)
    return min(counts)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_choice_leaves_fewer_transposes(seed):
    nodes, lines = network(np.random.default_rng(seed), 16), []
    for i, (op, operands) in enumerate(nodes, 1):
        read = ", ".join(f"v{x}" for x in operands)
        flipped = f"a{i} = Transpose({read}) b{i} = Trilu(a{i}) v{i} = Transpose(b{i})"
        lines.append(flipped if op == "flipped" else f"v{i} = {op}({read})")
    outputs = sorted(set(range(17)).difference(*(operands for _, operands in nodes)))
    text = f"(float[3,4] v0) => ({', '.join(f'v{y}' for y in outputs)}) {{ {' '.join(lines)} }}"
    graph = laid_out(parsed(text), {"v0": noise(3, 4)})
    assert ops(graph).count("Transpose") == fewest_by_trying_all(nodes, outputs)


def transpose(x, y, perm):
    return onnx.helper.make_node("Transpose", [x], [y], **({"perm": perm} if len(perm) else {}))


def permuted_ends(g):
    """The drafted model with its inputs and outputs in other orders, and feeds for that."""
    model, feeds = g.model(), {}
    orders = [g.rng.permutation(rank) for rank in range(16)]
    for x in model.graph.input:
        name, array = x.name, g.feeds[x.name]
        order = orders[array.ndim]
        shape = [g.dims[name][axis] for axis in order]
        kind = x.type.tensor_type.elem_type
        x.CopyFrom(onnx.helper.make_tensor_value_info(f"{name}_given", kind, shape))
        model.graph.node.insert(0, transpose(x.name, name, np.argsort(order)))
        feeds[x.name] = array.transpose(order).copy()
    for y, value in zip(model.graph.output, g.outputs):
        model.graph.node.append(transpose(y.name, f"{y.name}_taken", orders[value.rank]))
        y.name += "_taken"
    return model, feeds


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_results(seed):
    rng = np.random.default_rng(seed)
    g = Draft([1, 2, 3, 4, 6], symbolic={n for n in (1, 2, 3, 4, 6) if rng.random() < 0.3})
    for name in rng.choice(sorted(set(MOVES) - {"sample"}), 7):
        g.grow(MOVES[name], rng.integers(2**16))
    g.grow(Draft.finish, seed)
    model, feeds = permuted_ends(g)
    before = ops(typed(legato.load(model).module)).count("Transpose")
    assert ops(laid_out(model, feeds)).count("Transpose") <= before
