from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from tests import oracles
from tests.commandline import legato_command
from tests.textual import parsed

SAMPLE = Path(__file__).parents[2] / "samples" / "segmenter.onnx"


@pytest.fixture
def described():
    model = parsed(
        """(float[n, 3] x, float[3] w) => (float[n, 3] sum, bool[n, 3] is_less) {
            sum = Add(x, w)
            is_less = Less(x, w) }""",
        w=np.float32([1, 2, 3]),
    )
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    onnx.helper.set_model_props(model, {"author": "nobody", "licence": "CC0"})
    return model


def fields(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def test_a_model_describes_itself_as_onnxruntime_does(described):
    model, stock = legato.load(described), oracles.onnxruntime_session(described)
    assert fields(model.inputs) == fields(stock.get_inputs())
    assert fields(model.outputs) == fields(stock.get_outputs())
    assert model.metadata == stock.get_modelmeta().custom_metadata_map


def test_a_list_has_onnxruntimes_type():
    model = parsed("(float[3] x) => (seq(float[3]) y) { y = SequenceConstruct(x, x) }")
    (expected,) = oracles.onnxruntime_session(model).get_outputs()
    assert legato.load(model).outputs[0].type == expected.type


def test_a_session_has_onnxruntimes_metadata(described):
    expected = oracles.onnxruntime_session(described).get_modelmeta()
    for name, value in vars(legato.Session(described).get_modelmeta()).items():
        assert value == getattr(expected, name)


def test_a_model_prints_its_signature(described):
    assert repr(legato.load(described)) == (
        "<Model: opset 18, 2 nodes; x: tensor(float)[n, 3] "
        "-> sum: tensor(float)[n, 3], is_less: tensor(bool)[n, 3]>"
    )
    assert "segmenter.onnx" in repr(legato.load(SAMPLE))


@pytest.mark.parametrize(
    "providers", [["CPUExecutionProvider"], ["CUDAExecutionProvider", ("CPUExecutionProvider", {})]]
)
def test_a_session_takes_providers_and_one_output_name(described, providers):
    session = legato.Session(described, providers=providers)
    (result,) = session.run("sum", {"x": np.ones((1, 3), np.float32)})
    assert result.tolist() == [[2, 3, 4]]


def test_providers_without_the_cpu_are_refused(described):
    with pytest.raises(legato.LegatoError, match="only on the CPU"):
        legato.Session(described, providers=["CUDAExecutionProvider"])


def test_inspect_returns_what_the_command_prints():
    found = legato.inspect(SAMPLE, target="primitives", dims={"batch": 2}, graph=True)
    flags = (SAMPLE, "--target", "primitives", "--dim", "batch=2", "--graph")
    assert f"{found}\n" == legato_command("inspect", *flags).out
    assert found["ops"]["Conv"] == sum(n.op_type == "Conv" for n in onnx.load(SAMPLE).graph.node)


def test_the_changelog_begins_with_this_version():
    changelog = (SAMPLE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert changelog.split("\n## ")[1].startswith(legato.__version__)
    assert legato.__version__ in legato_command("--version").out
