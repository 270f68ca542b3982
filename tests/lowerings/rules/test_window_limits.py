"""A convolution or pool that is illegal only for some attributes stays the op that it was."""

import pytest
from onnx import helper

import legato
from legato.table import ROWS
from tests import oracles

LIMITS = {
    "dilations": [1],
    "group": [1],
    "pads": [0],
    "auto_pad": ["NOTSET"],
    "ceil_mode": [0],
    "output_padding": [0],
    "output_shape": [0],
}
OPS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")


def cases():
    for row in ROWS:
        if row.op in OPS and row.outputs == 1:
            limits = LIMITS | ({"strides": [1]} if row.op == "Conv" else {})
            used = {name: limits[name] for name in limits if name in row.attributes}
            choices = {name: {name: allowed} for name, allowed in used.items()}
            for name, chosen in (choices | ({"all": used} if len(used) > 1 else {})).items():
                yield pytest.param(row, chosen, id=f"{row.id}-{name}")


@pytest.mark.parametrize(("row", "limits"), list(cases()))
def test_the_op_stays_within_the_limits(row, limits, tmp_path):
    target = tmp_path / "target.toml"
    lines = [f"{name} = {allowed}" for name, allowed in limits.items()]
    target.write_text("\n".join(['extends = "onnx"', f"[limits.{row.op}]", *lines]))
    model = legato.load(row.model()).legalize(target=str(target)).to_onnx()
    nodes = [node for node in model.graph.node if node.op_type in OPS]
    by_phase = row.op == "ConvTranspose" and "dilations" in limits  # which needs no zero weights
    assert {node.op_type for node in nodes} == {"Conv" if by_phase else row.op}
    assert len(nodes) == 1 or by_phase or "group" in limits
    for attribute in (each for node in nodes if not by_phase for each in node.attribute):
        if attribute.name in limits:
            value = helper.get_attribute_value(attribute)
            values = value if isinstance(value, list) else [value]
            assert {v.decode() if isinstance(v, bytes) else v for v in values} <= set(
                limits[attribute.name]
            )
    for sizes in row.sizes:
        feeds = row.feeds(sizes)
        oracles.assert_close(oracles.on_onnxruntime(model, feeds), oracles.truth(row, feeds))
