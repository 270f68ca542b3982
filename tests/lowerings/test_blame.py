"""An error is laid at the door of the model, of a user's rule or of Legato, whichever made it."""

from collections import defaultdict

import onnx
import pytest

import legato
from legato.autodiff import registry as gradients
from legato.cli.program import main
from legato.errors import ModelError, RuleError, about, about_node
from legato.lowerings import registry


def model(nodes):
    header = '<ir_version: 9, opset_import: ["": 18, "acme": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[2,3] x) => (float[2,3] y) {{ {nodes} }}")


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    rules = defaultdict(list, {op: list(found) for op, found in registry._all_rules().items()})
    monkeypatch.setattr(registry, "_rules", rules)
    monkeypatch.setattr(registry, "_all_rules", lambda: rules)
    monkeypatch.setattr(gradients, "_users", {})


@pytest.mark.parametrize("body", ["g.sine(x)", "3"])
def test_a_broken_lowering_is_named_by_file_and_line(tmp_path, body):
    path = tmp_path / "mine.py"
    path.write_text(f"import legato\nlegato.lowering('Op', domain='acme')(lambda g, x: {body})")
    registry.load_rules(path)
    with pytest.raises(RuleError, match=r"mine\.py: line 2: (Attribute|Type)Error"):
        legato.load(model("y = acme.Op (x)")).legalize()


def test_a_broken_gradient_rule_is_named_by_file_and_line():
    legato.gradient("Sin")(lambda g, node, dy: node.attrs["absent"])
    with pytest.raises(RuleError, match=r"test_blame\.py: line \d+: KeyError"):
        legato.load(model("y = Sin (x)")).grad(wrt=["x"])


def test_a_bug_of_ours_is_not_blamed_on_a_valid_model(tmp_path, monkeypatch, capsys):
    def broken(g, x):
        return x.absent

    monkeypatch.setattr(broken, "__module__", "legato.rules")
    legato.lowering("Softsign", first=True)(broken)
    onnx.save(model("y = Softsign (x)"), tmp_path / "m.onnx")
    with pytest.raises(SystemExit, match="2"):
        main(["legalize", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "out.onnx")])
    message = capsys.readouterr().err
    assert "internal error (AttributeError" in message
    assert "bug in Legato" in message


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = Add (x)", "does not take 1 inputs"),
        ("y = Concat (x, x)", "'axis' of Concat is missing"),
        ('y = Elu <alpha = "big"> (x)', "'alpha' of Elu must be of type FLOAT"),
    ],
)
def test_a_node_is_held_to_its_schema(node, cause):
    with pytest.raises(ModelError, match=cause):
        legato.load(model(node)).legalize()


def test_the_innermost_node_and_the_file_are_named_once():
    with pytest.raises(ModelError) as caught, about("m"), about("m"), about_node("a"):  # noqa: SIM117
        with about_node("b"):
            raise ModelError("node 'c' is no prefix")
    assert str(caught.value) == "m: node 'b': node 'c' is no prefix"
