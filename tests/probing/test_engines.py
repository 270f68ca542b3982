"""`probe`, `legalize --engine` and `conform --engine`, on a flawed engine and on a real one."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from legato.engines.process import Engine
from legato.ir import primitives
from legato.legalize.targets.target_file import find_target
from tests import oracles
from tests.commandline import legato_command
from tests.probing import fickle, flawed, strict
from tests.textual import noise, op_types, opset_of, parsed

FLAWED = flawed.__file__
SAMPLES = Path(__file__).parents[2] / "samples"
FEEDS = {"x": noise(2, 2, 9, 9)}


def model_of(nodes, opset=18):
    text = f"(float[n, 2, h, w] x) => (float[n, 2, p, q] y) {{ {nodes} }}"
    model = parsed(text, opset, k=noise(2, 2, 3, 3))
    model.ir_version = 8 if opset <= 15 else 10
    return model


def assert_right_there(path, source):
    oracles.assert_close(flawed.run(str(path), FEEDS), oracles.on_onnxruntime(source, FEEDS))


def test_a_probe_finds_the_planted_flaws_and_its_file_avoids_them(tmp_path):
    file = tmp_path / "flawed.toml"
    outcome = legato_command("probe", FLAWED, "-o", file, "--only", "Softplus,Conv,Tanh")
    assert outcome.status == 0, outcome.err
    found = tomllib.loads(file.read_text())
    assert (found["max_opset"], found["ir_version"], found["deny"]) == (15, 8, ["Softplus"])
    assert "dilations>1" in found["faults"]["Conv"] and "Tanh" not in found["faults"]
    assert "no dilations" in file.read_text()

    source = model_of("a = Conv<dilations = [2, 1]>(x, k)  b = Softplus(a)  y = Conv(b, k)")
    legato.load(source).legalize(file).save(tmp_path / "legal.onnx")
    assert_right_there(tmp_path / "legal.onnx", source)


def test_a_probe_may_deny_what_its_base_allows(tmp_path):
    allowed = [*primitives.PRIMITIVES, "Softplus", "Relu"]
    (base := tmp_path / "base.toml").write_text(f"opset = 15\nallow = {allowed}")
    legato.probe(FLAWED, only="Softplus", extends=str(base)).save(file := tmp_path / "heir.toml")
    target = find_target(file)
    assert (target.opset, target.has("Relu"), target.has("Softplus")) == (15, True, False)


def test_a_probe_that_finds_no_fault_restates_nothing_of_its_base(tmp_path):
    base = tmp_path / "base.toml"
    base.write_text('opset = 15\ndeny = ["Erf"]\nfaults.Sin = ["empty"]')
    found = tomllib.loads(legato.probe(FLAWED, only="Tanh", extends=str(base)).text)
    assert found.keys() == {"version", "extends", "source", "ir_version"}


def test_legalize_goes_on_until_the_engine_agrees(tmp_path):
    nodes = """a = Conv<dilations = [2, 1]>(x, k)  b = Softplus(a)  s = Sign(a)  t = Tanh(b)
        d = Sub(t, s)  y = HardSwish(d)"""
    onnx.save(source := model_of(nodes), tmp_path / "in.onnx")
    outcome = legato_command(
        "legalize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", "--engine", FLAWED, "--json"
    )
    assert outcome.status == 0, outcome.err
    assert_right_there(tmp_path / "out.onnx", source)
    written = onnx.load(tmp_path / "out.onnx")
    assert opset_of(written) == 15 and {"Conv", "HardSwish"} <= op_types(written)
    assert any("crashed" in finding for finding in outcome.json["findings"])


def test_a_probe_does_not_trust_an_activation_that_is_right_by_luck(tmp_path):
    legato.probe(fickle.__file__, only=["Gelu"]).save(tmp_path / "fickle.toml")
    for shape in ("float", "float[1]", "float[n, 2, 1]"):
        source = legato.load(parsed(f"({shape} x) => ({shape} y) {{ y = Gelu(x) }}", 20))
        assert "Gelu" not in op_types(source.legalize(tmp_path / "fickle.toml").to_onnx())


def test_a_probed_target_avoids_a_wrong_default_epsilon(tmp_path):
    legato.probe(fickle.__file__, only=["InstanceNormalization"]).save(file := tmp_path / "t.toml")
    text = "(float[n, 2, 5] x) => (float[n, 2, 5] y) { y = InstanceNormalization(x, k, k) }"
    source, feeds = parsed(text, k=noise(2)), {"x": noise(3, 2, 5) / 300}
    legato.load(source).legalize(file).save(tmp_path / "out.onnx")
    got = fickle.run(str(tmp_path / "out.onnx"), feeds)
    oracles.assert_close(got, oracles.on_onnxruntime(source, feeds))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape<end = 1>(x)  c = Cast<to = 1>(s)  y = Div(x, c)",
        "c = Conv<pads = [1, 1]>(x, k)  y = Add(c, x)",
    ],
)
def test_a_fault_that_takes_two_nodes_is_avoided(nodes, tmp_path):
    text = f"(float[n, 1, 7] x) => (float[n, 1, 7] y) {{ {nodes} }}"
    source, feeds = parsed(text, 18, k=noise(1, 1, 3)), {"x": noise(3, 1, 7)}
    assert not legato.conform(source, feeds, engine=fickle.__file__)
    legato.load(source).legalize(engine=fickle.__file__, inputs=feeds).save(tmp_path / "out.onnx")
    got = fickle.run(str(tmp_path / "out.onnx"), feeds)
    oracles.assert_close(got, oracles.on_onnxruntime(source, feeds))


@pytest.mark.parametrize("way", ["probed", "fitted"])
def test_a_reshaped_output_that_is_read_too_keeps_its_shape(way, tmp_path):
    text = "(float[n, 4] x) => (float[m] y, float[m] z) { y = Reshape(x, flat)  z = Neg(y) }"
    source, x = legato.load(parsed(text, flat=[-1])), noise(3, 4)
    if way == "probed":
        legato.probe(fickle.__file__, only=["Relu"]).save(tmp_path / "fickle.toml")
        result = source.legalize(tmp_path / "fickle.toml")
    else:
        result = source.legalize(engine=fickle.__file__)
    result.save(tmp_path / "out.onnx")
    y, z = fickle.run(str(tmp_path / "out.onnx"), {"x": x})
    assert y.tolist() == x.ravel().tolist() == (-z).tolist()


def test_a_slight_error_is_traced_back_to_its_cause(tmp_path):
    """It hides beside the 40, and passes the tolerance only at the Sub, which is right."""
    nodes = "d = Div(x, k)  e = Erf(d)  a = Add(e, k)  t = Relu(a)  y = Sub(t, k)"
    source = parsed(f"(float[9] x) => (float[9] y) {{ {nodes} }}", 18, k=np.float32([1] * 8 + [40]))
    feeds = {"x": noise(9)}
    assert not legato.conform(source, feeds, engine=fickle.__file__)
    result, report = legato.load(source).legalize_with_report(engine=fickle.__file__, inputs=feeds)
    assert [rewrite.op for rewrite in report.rewritten] == ["Erf"]
    result.save(tmp_path / "out.onnx")
    got = fickle.run(str(tmp_path / "out.onnx"), feeds)
    np.testing.assert_allclose(got, oracles.on_onnxruntime(source, feeds), atol=1e-5)


def test_a_slight_error_that_must_stay_is_refused_with_the_tolerance_that_passes(tmp_path):
    onnx.save(parsed("(float[9] x) => (float[9] y) { y = Exp(x) }"), tmp_path / "in.onnx")
    command = ["legalize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", "--keep", "Exp"]
    command += ["--engine", fickle.__file__]
    refusal = legato_command(*command)
    assert refusal.status == 2 and "would pass with --rtol 0.0004" in refusal.err
    assert "try 1 fails" in refusal.err and not (tmp_path / "out.onnx").exists()
    assert legato_command(*command, "--rtol", "0.0005").status == 0


def test_a_where_that_may_not_broadcast_gets_whole_operands(tmp_path):
    (tmp_path / "t.toml").write_text('[faults]\nWhere = ["Y.broadcast"]')
    source = parsed(
        "(bool[n, 4] c, float[n, 4] a, float[4] b) => (float[n, 4] y) {y = Where(c, a, b)}"
    )
    result = legato.load(source).legalize(tmp_path / "t.toml").to_onnx()
    feeds = {"c": noise(3, 4) > 0, "a": noise(3, 4), "b": noise(4)}
    assert {"Expand", "Where"} <= op_types(result)
    oracles.assert_close(*(oracles.on_onnxruntime(model, feeds) for model in (result, source)))


def test_a_model_that_the_engine_gets_right_is_left_as_it_is():
    source = model_of("a = Conv(x, k)  y = Elu(a)", 15)
    result = legato.load(source).legalize(engine=FLAWED, inputs=FEEDS).to_onnx()
    assert list(result.graph.node) == list(source.graph.node)


@pytest.mark.parametrize("engine", ["onnxruntime", "tract"])
def test_an_engine_is_not_held_to_a_fault_of_onnxruntime(engine):
    pytest.importorskip(engine)
    node = 'y = Conv<auto_pad = "SAME_UPPER", strides = [4]>(x, w)'
    source = parsed(
        f"(float[1, 1, 12] x) => (float[1, 1, 3] y) {{ {node} }}", w=[[[np.float32(1)]]]
    )
    result, x = legato.load(source).legalize("onnx", engine=engine), noise(1, 1, 12)
    with Engine(engine, None, 60) as running:
        np.testing.assert_array_equal(running.run(result.module, {"x": x})["y"], x[..., ::4])


def test_an_op_whose_older_version_works_lowers_the_opset():
    source = model_of("a = Mul(x, x)  y = Elu(a)")
    result = legato.load(source).legalize(engine=strict.__file__).to_onnx()
    assert (opset_of(result), op_types(result)) == (13, {"Mul", "Elu"})


def test_an_engine_without_loops_is_given_up_after_a_few_tries(tmp_path):
    text = "(float[t, 1, 3] x) => (float[t, 1, 1, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    onnx.save(parsed(text, 13, w=noise(1, 16, 3), r=noise(1, 16, 4)), file := tmp_path / "m.onnx")
    outcome = legato_command("legalize", file, "--dry-run", "--engine", strict.__file__)
    assert outcome.status == 2 and "--dim t=" in outcome.err
    assert "try 1 fails" in outcome.err and "try 9 fails" not in outcome.err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--target", "openvino"], "not run on openvino; add --engine openvino"),
        (["--target", "onnx"], "not run on an engine"),
        (["--engine", FLAWED], "was run on"),
    ],
)
def test_the_summary_says_whether_the_file_was_run(flags, said, tmp_path):
    onnx.save(model_of("y = Elu(x)", 15), file := tmp_path / "m.onnx")
    assert said in legato_command("legalize", file, "--dry-run", *flags).out


def test_a_computed_shape_that_the_shipped_target_refuses_is_tried_on_the_engine():
    pytest.importorskip("tract")
    nodes = "s = Shape(z)  f = Cast<to = 1>(s)  r = Sqrt(f)  i = Cast<to = 7>(r)  y = Expand(x, i)"
    source = legato.load(parsed(f"(float[1] x, float[n, m] z) => (float[a, b] y) {{ {nodes} }}"))
    with pytest.raises(legato.LegatoError, match="Expand"):
        source.legalize("tract")
    result = source.legalize(engine="tract", inputs={"x": noise(1), "z": noise(4, 9)})
    assert "Expand" in op_types(result.to_onnx())


def test_a_flaw_that_must_stay_is_refused():
    source = legato.load(model_of("y = Softplus(x)", 15))
    with pytest.raises(legato.LegatoError, match=r"Softplus of node 'n0'.*no rewrite avoids"):
        source.legalize(engine=FLAWED, keep="Softplus")


@pytest.mark.parametrize(
    ("nodes", "wrong", "is_joint"),
    [
        ("a = Exp(x)  b = Softplus(a)  y = Neg(b)", "n1", False),
        ("a = Exp(x)  b = Neg(a)  y = Conv<dilations = [2, 2]>(b, k)", "n2", False),
        ("a = Sign(x)  y = Exp(a)", "n0", False),
        ("a = Exp(x)  t = Tanh(a)  d = Sub(t, x)  y = Neg(d)", "n2", True),
    ],
)
def test_conform_names_the_first_node_that_the_engine_gets_wrong(nodes, wrong, is_joint):
    report = legato.conform(model_of(nodes, 15), FEEDS, engine=FLAWED)
    assert not report and (report.fault.node, report.fault.is_joint) == (wrong, is_joint)
    assert "flawed.py 0.1 differs" in str(report)


def test_conform_passes_what_the_engine_gets_right():
    assert legato.conform(model_of("y = Conv(x, k)", 15), engine=FLAWED)


@pytest.mark.parametrize("target", ["onnx", "tract"])
@pytest.mark.parametrize("sample", ["attention", "segmenter"])
def test_the_samples_come_out_right_on_tract(sample, target):
    pytest.importorskip("tract")
    source = legato.load(SAMPLES / f"{sample}.onnx")
    result = source.legalize(target, engine="tract")
    assert legato.conform(result, engine="tract") and legato.conform(result, against=source)


def test_the_slope_of_gelu_far_from_zero_is_right_on_tract():
    pytest.importorskip("tract")
    source = parsed('(float[4] x) => (float[4] y) { y = Gelu<approximate = "tanh">(x) }', 20)
    step = legato.load(source).grad(wrt="x", of="y", target="tract")
    feeds = {"x": np.float32([-300, -40, 40, 300]), "y_grad": np.ones(4, np.float32)}
    with Engine("tract", None, 60) as engine:
        slope = engine.run(step.module, feeds)["x_grad"]
    np.testing.assert_allclose(slope, [0, 0, 1, 1], atol=3e-4)


@pytest.mark.parametrize("way", ["shipped", "probed", "fitted"])
def test_tract_gets_no_symbolic_value_info(way, tmp_path):
    pytest.importorskip("tract")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[n, m] x) => (float[n, m] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, float[n, 2] pair> {
            pair = Slice(x, zero, two, one)
            top = ReduceMax(pair, one)
            y = Sub(x, top)
        }""")
    source = legato.load(model)
    if way == "probed":
        legato.probe("tract", only=["Relu"]).save(tmp_path / "tract.toml")
        result = source.legalize(tmp_path / "tract.toml")
    else:
        result = (
            source.legalize("onnx", engine="tract") if way == "fitted" else source.legalize("tract")
        )
    x = noise(3, 5)
    with Engine("tract", None, 60) as engine:
        y = engine.run(result.module, {"x": x})["y"]
    np.testing.assert_allclose(y, x - x[:, :2].max(1, keepdims=True))
    assert [info.name for info in source.to_onnx().graph.value_info] == ["pair"]


@pytest.mark.parametrize("way", ["probed", "fitted"])
def test_tract_hands_out_integers_that_follow_from_sizes(way, tmp_path):
    pytest.importorskip("tract")
    text = "(float[n, m] x) => (int64[2] size, int64[n, m] y) { size = Shape(x) y = Cast<to=7>(x) }"
    source = legato.load(parsed(text, 13))
    if way == "probed":
        legato.probe("tract", only=["Relu"]).save(tmp_path / "tract.toml")
        result = source.legalize(tmp_path / "tract.toml")
        again = result.legalize(tmp_path / "tract.toml")
        assert len(again.to_onnx().graph.node) == len(result.to_onnx().graph.node)
    else:
        result = source.legalize("onnx", engine="tract")
    onnx.checker.check_model(result.to_onnx(), full_check=True)
    x = 9 * noise(3, 5)
    with Engine("tract", None, 60) as engine:
        got = engine.run(result.module, {"x": x})
    assert got["size"].tolist() == [3, 5] and got["y"].tolist() == np.trunc(x).tolist()


def test_tract_computes_with_integers_that_were_cast_from_data():
    pytest.importorskip("tract")
    nodes = "a = Cast<to = 7>(x)  b = Mul(a, a)  c = CumSum(b, zero)  y = Cast<to = 1>(c)"
    source = legato.load(parsed(f"(float[n] x) => (float[n] y) {{ {nodes} }}", 13, zero=0))
    with Engine("tract", None, 60) as engine:
        got = engine.run(source.legalize("tract").module, {"x": np.float32([1.5, -2, 3])})
    assert got["y"].tolist() == [1, 5, 14]


def test_a_probe_of_tract_gives_a_target_that_is_right_there(tmp_path):
    pytest.importorskip("tract")
    legato.probe("tract", only=["Mod", "Relu"]).save(tmp_path / "tract.toml")
    source = parsed("(int64[4] a, int64[4] b) => (int64[4] y) { y = Mod(a, b) }")
    feeds = {"a": np.array([-7, 7, -7, 7]), "b": np.array([3, -3, -3, 3])}
    assert legato.conform(
        legato.load(source).legalize(tmp_path / "tract.toml"), feeds, engine="tract"
    )


def test_tract_adds_up_integers_that_were_cast_from_positions():
    pytest.importorskip("tract")
    nodes = """a = Range(zero, five, one) b = Less(one, a) c = Cast<to = 7>(b)
        d = CumSum(c, zero) e = Cast<to = 1>(d) y = Add(x, e)"""
    source = parsed(f"(float[5] x) => (float[5] y) {{ {nodes} }}", 13, zero=0, one=1, five=5)
    with Engine("tract", None, 60) as engine:
        got = engine.run(legato.load(source).legalize("tract").module, {"x": np.ones(5, "f")})
    assert got["y"].tolist() == [1, 1, 2, 3, 4]
