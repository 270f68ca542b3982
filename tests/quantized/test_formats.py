"""The table of quantized ops, against the ops' schemas and what its readers make of it."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state

import legato
from legato.lowerings import registry
from legato.quantized.bits import packed_array, unpacked_array
from legato.quantized.formats import FORMATS
from tests.commandline import legato_command
from tests.textual import noise, parsed

MICROSOFT = ["com.microsoft"]
BYTES = np.random.default_rng(0).integers(0, 64, 999, np.uint8)


def test_every_quantized_op_with_a_lowering_is_in_the_table():
    marks = re.compile("uantize|::Q[A-Z]|^QLinear|Integer|NBits|Bnb")
    assert set(filter(marks.search, registry.lowered_ops())) == set(FORMATS)


def test_scales_and_zero_points_are_where_onnxruntimes_schemas_have_them():
    checked = set()
    for schema in onnxruntime_pybind11_state.get_all_operator_schema():
        op = f"{schema.domain}::{schema.name}".removeprefix("::")
        if (entry := FORMATS.get(op)) is None or entry.repeats:
            continue
        names = [x.name.lower() for x in schema.inputs][: 14 if "MoE" in op else None]
        zeros = {slot.zero for slot in entry.operands if slot.zero} | set(entry.result[1:])
        assert zeros == {i for i, name in enumerate(names) if "zero" in name}, op
        is_scale = re.compile("scale|absmax").search
        assert set(entry.scales) == {i for i, name in enumerate(names) if is_scale(name)}, op
        checked.add(op)
    assert len(checked) > 25


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_fields_are_packed_lowest_first_and_rows_are_filled_up(bits):
    fields = BYTES[:33].reshape(3, 11) % np.uint8(min(2**bits, 64))
    digits = np.unpackbits(fields[..., None], -1, bits, "little").reshape(3, -1)
    expected = np.packbits(digits, -1, "little")
    np.testing.assert_array_equal(packed_array(fields, bits), expected)
    np.testing.assert_array_equal(unpacked_array(expected, bits)[:, :11], fields)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("job", ["simplify", "static target"])
def test_folding_leaves_a_weight_quantized(tmp_path, job, domain):
    text = f"""(float[2, 32] x) => (float[2, 16] y) {{
        w = {domain}DequantizeLinear(q, scale, zero)  y = MatMul(x, w) }}"""
    weights = {"q": BYTES[:512].reshape(32, 16), "scale": np.float32(0.1), "zero": np.uint8(9)}
    model = legato.load(parsed(text, domains=MICROSOFT, **weights))
    target = tmp_path / "device.toml"
    allowed = ["DequantizeLinear", "com.microsoft::DequantizeLinear", "MatMul"]
    target.write_text(f"allow = {allowed}\nstatic_shapes = true")
    result = model.convert(simplify=True) if job == "simplify" else model.legalize(target)
    graph = result.to_onnx().graph
    assert [x.data_type for x in graph.initializer if len(x.dims) == 2] == [onnx.TensorProto.UINT8]


# Each makes `h` of (n, 4) from `x` of (n, 32), with so many weights.
LAYERS = {
    "4 bits, with a short last block": (
        """s = Slice(x, from, to)
        h = com.microsoft.MatMulNBits<K = 24, N = 4, block_size = 16>(s, w, scales, zeros)""",
        {"w": BYTES[:64].reshape(4, 2, 8), "scales": noise(4, 2), "zeros": BYTES[:4]}
        | {"from": [0, 0], "to": [99, 24]},
        24 * 4,
    ),
    "bitsandbytes": (
        "h = com.microsoft.MatMulBnb4<K = 32, N = 4, block_size = 16, quant_type = 1>(x, w, s)",
        {"w": BYTES[:64], "s": noise(8)},
        32 * 4,
    ),
    "gguf": (
        """d = DequantizePacked<format = "gguf:q4_0", shape = [4, 32]>(w)
        h = Gemm<transB = 1>(x, d)""",
        {"w": BYTES[:72]},
        32 * 4,
    ),
    "a table of 2 bits": (
        """t = com.microsoft.GatherBlockQuantized<bits = 2, block_size = 16>(w, rows, scales)
        h = Gemm<transB = 1>(x, t)""",
        {"w": BYTES[:40].reshape(5, 8), "rows": [0, 1, 2, 4], "scales": noise(5, 2)},
        5 * 32,
    ),
    "a pair with a scale for each channel": (
        "d = com.microsoft.DequantizeLinear<axis = 1>(w, scales, zeros)  h = MatMul(x, d)",
        {"w": BYTES[:128].reshape(32, 4), "scales": noise(4), "zeros": BYTES[:4]},
        32 * 4,
    ),
    "an integer product": (
        """q, step, zero = DynamicQuantizeLinear(x)  t = MatMulInteger(q, w, zero, zeros)
        f = Cast<to = 1>(t)  both = Mul(step, scales)  h = Mul(f, both)""",
        {"w": BYTES[:128].reshape(32, 4), "scales": noise(4), "zeros": BYTES[:4]},
        32 * 4,
    ),
}


@pytest.mark.parametrize("freeze", [None, "w"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.filterwarnings("ignore:.*cannot be written back")
def test_inspect_and_train_count_weights_and_not_bytes_or_scales(tmp_path, name, freeze):
    nodes, arrays, weights = LAYERS[name]
    text = f"(float[n, 32] x) => (float[n, 4] y) {{ {nodes}  y = Add(h, b) }}"
    opset = onnx.defs.onnx_opset_version() if name == "gguf" else 18
    onnx.save(parsed(text, opset, MICROSOFT, b=noise(4), **arrays), path := tmp_path / "m.onnx")
    assert legato_command("inspect", path, "--json").json["parameters"] == weights + 4
    plan = legato.train(path, {"x": noise(2, 32)}, loss="mean", freeze=freeze)[1].plan
    assert sum(w.elements for w in (plan.trained | plan.frozen).values()) == weights + 4


@pytest.mark.parametrize(
    ("layer", "arrays"),
    [
        (  # of which the rows are inputs
            """y = com.microsoft.MatMulBnb4<K = 4, N = 32, block_size = 16, quant_type = 1,
            transB = 0>(x, w, s)""",
            {"w": BYTES[:64], "s": noise(8)},
        ),
        (f"w = Constant<value = float[32, 4] {{{'1, ' * 127}2}}>()  y = MatMul(x, w)", {}),
    ],
    ids=["untransposed", "constant"],
)
@pytest.mark.filterwarnings("ignore:.*cannot be written back")
def test_lora_finds_the_sizes_of_a_layer(layer, arrays):
    model = parsed(f"(float[n, 32] x) => (float[n, 4] y) {{ {layer} }}", 18, MICROSOFT, **arrays)
    plan = legato.train(model, {"x": noise(2, 32)}, loss="mean", lora=2)[1].plan
    assert sorted(weight.shape for weight in plan.trained.values()) == [(2, 4), (32, 2)]


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, s)",
        "QLinearSigmoid(x, , , s)",
        "QLinearConcat(s, , x, s)",
        "QLinearConv(x, s, x, x, , x, s, x)",
    ],
)
def test_an_op_between_codes_that_lacks_an_operand_or_an_attribute_is_refused(node):
    text = f"(uint8[2] x) => (uint8[2] y) {{ y = com.microsoft.{node} }}"
    with pytest.raises(legato.LegatoError, match=r"is not a valid|takes 8 inputs"):
        legato.load(parsed(text, 18, MICROSOFT, s=np.float32(1))).legalize()
