"""No comparison passes what it could not compare, or blames what is right."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

import legato
from legato.api.conformance import check_written
from legato.comparing.oracle import OracleError
from legato.comparing.runners import Runtime
from legato.conformance import gradients, suite, trial
from legato.conformance.reduce import reduced
from tests.commandline import legato_command
from tests.textual import noise, parsed

FRAGILE = """
import onnx, onnx.reference

def run(path, feeds):
    model = onnx.load(path)
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    if any(n.op_type == "Exp" and makers.get(n.input[0]) == "Sin" for n in model.graph.node):
        raise ValueError("cannot fuse these")
    return onnx.reference.ReferenceEvaluator(model).run(None, feeds)
"""


def model(body, outputs="y", **weights):
    return parsed(f"(float[n] x) => ({outputs}) {{ {body} }}", **weights)


def distort(monkeypatch, change):
    """Makes the runtime give `change(module, name, y)` for each output."""
    honest = Runtime.run

    def run(self, module, feeds):
        return {name: change(module, name, y) for name, y in honest(self, module, feeds).items()}

    monkeypatch.setattr(Runtime, "run", run)


def test_a_fault_that_only_some_sizes_show_is_found(monkeypatch):
    sizes = []
    distort(monkeypatch, lambda _, __, y: sizes.append(len(y)) or y + (len(y) != sizes[0]))
    assert not legato.conform(model("y = Neg(x)"))


def test_a_random_node_without_a_twin_is_refused():
    ours, theirs = (model(f"{r} = RandomNormalLike(x)  y = Add(x, {r})") for r in "ab")
    with pytest.raises(legato.LegatoError, match="is random, and has no twin"):
        legato.conform(ours, against=theirs)


def test_an_output_that_the_other_model_lacks_is_said_to_be_left_out():
    report = legato.conform(model("y = Neg(x)  z = Sin(x)", "y, z"), against=model("y = Neg(x)"))
    assert report and "not checked: z, of which the other model has no" in report.headline


def test_an_output_that_was_lost_is_said_to_be_unchecked():
    report = legato.conform(model("y = Neg(x)"), against=model("y = Neg(x)  z = Sin(x)", "y, z"))
    assert "not checked: z, which only the other model gives" in report.headline


def test_a_model_that_does_not_run_though_no_node_is_wrong_is_an_error(monkeypatch):
    """Its index is too large only with the rounding that it has gathered."""
    body = "t = Mul(x, k)  i = Cast<to = 7>(t)  y = Gather(table, i)"
    ours, theirs = (model(body, k=np.float32(k), table=noise(2)) for k in (2, 1.9999999))
    with pytest.raises(legato.LegatoError, match="no oracle can run it"):
        legato.conform(ours, {"x": np.float32([1])}, theirs)
    monkeypatch.setattr(trial, "inner_values", Mock(side_effect=OracleError("too large")))
    with pytest.raises(legato.LegatoError, match="no oracle can run it"):
        legato.conform(ours, {"x": np.float32([1])}, theirs)


def test_an_engine_is_not_blamed_for_refusing_what_the_oracle_refuses():
    impossible = model("y = Reshape(x, shape)", shape=[2])
    with pytest.raises(legato.LegatoError, match="no oracle can run it"):
        legato.conform(impossible, {"x": noise(3)}, engine="onnxruntime")


def test_nodes_that_an_engine_refuses_only_together_are_named(tmp_path):
    (engine := tmp_path / "fragile.py").write_text(FRAGILE)
    chain = model("a = Neg(x)  b = Sin(a)  c = Exp(b)  y = Abs(c)")
    fault = legato.conform(chain, engine=engine).fault
    assert fault.is_joint and fault.nodes == ["n1", "n2"]


def test_a_joint_fault_leaves_out_the_nodes_beside_it(monkeypatch):
    def badly_fused(module, name, y):
        is_fused = any(n.op == "Exp" and n.inputs[0].made_by("Sin") for n in module.graph.nodes)
        return y + np.float32(is_fused and name == "y")

    distort(monkeypatch, badly_fused)
    report = legato.conform(model("a = Sin(x)  z = Cos(x)  y = Exp(a)", "y, z"))
    assert report.fault.nodes == ["n0", "n2"]


def test_a_node_that_cancels_is_not_blamed_for_its_rounding(monkeypatch):
    distort(monkeypatch, lambda _, __, y: y + np.float32(1e-8))
    report = legato.conform(model("y = Sub(x, w)", w=noise(100)), {"x": noise(100)})
    assert report and report.trials[0].nodes[0].status == "rounding"


def test_a_grossly_wrong_tensor_is_not_taken_for_a_reused_name():
    report = legato.conform(
        model("t = Neg(x)  y = Exp(t)"), against=model("t = Abs(x)  y = Exp(t)")
    )
    assert report.fault.node == "n0"


def test_another_dtype_is_not_taken_for_rounding(monkeypatch):
    distort(monkeypatch, lambda _, __, y: y.astype(np.float64))
    assert legato.conform(model("y = Neg(x)")).fault.case.first_difference()


def test_a_reduced_case_still_has_a_result(monkeypatch):
    distort(monkeypatch, lambda _, __, y: y.astype(np.float64))
    report = legato.conform(model("y = Slice(x, one, end)", one=[1], end=[99]), {"x": noise(8)})
    assert reduced(report.fault.case).ours.feeds["x"].size == 2


def test_a_random_rewrite_passes_its_check(tmp_path):
    source = legato.load(parsed("(float[b, n] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }"))
    source.convert(dtype="float16").save(tmp_path / "out.onnx")
    assert check_written(tmp_path / "out.onnx", source)


def test_rounding_does_not_excuse_a_conversion_to_halves(tmp_path):
    text = "(float[16] x) => (float[16] y) { a = Mul(x, w)  b = Mul(x, v)  y = Sub(a, b) }"
    w = np.full(16, 1000, np.float32)
    source = legato.load(parsed(text, w=w, v=w + 1))
    source.convert(dtype="float16").save(tmp_path / "out.onnx")
    report = check_written(tmp_path / "out.onnx", source)
    assert not report and "in real half arithmetic" in report.trials[-1].title


def test_the_new_nodes_of_a_model_in_memory_are_compared_too():
    lowered = legato.load(model("y = Softsign(x)")).legalize()
    assert len(legato.conform(lowered, every_node=True).trials[0].nodes) > 2


def test_a_mapped_model_is_held_to_its_source(tmp_path):
    legato.load(model("y = Neg(x)")).convert(vmap=["x"]).save(tmp_path / "out.onnx")
    assert not check_written(tmp_path / "out.onnx", legato.load(model("y = Abs(x)")), vmap=["x"])


@pytest.mark.parametrize(
    ("flags", "wrong"),
    [
        (["--mode", "forward", "--wrt", "x"], "y_tangent"),
        (["--mode", "jacobian", "--wrt", "x"], "y_wrt_x"),
        (["--per-sample", "--loss", "sum"], "w_grad"),
    ],
    ids=["tangent", "Jacobian", "per-sample"],
)
def test_other_modes_are_held_to_reverse_mode(flags, wrong, tmp_path, monkeypatch):
    source = parsed("(float[n, 3] x) => (float[n, 3] y) { y = Mul(x, w) }", w=noise(3))
    onnx.save(source, tmp_path / "m.onnx")
    distort(monkeypatch, lambda _, name, y: 2 * y if name == wrong else y)
    done = legato_command("grad", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx", "--check", *flags)
    assert "DIFFERS: against reverse mode" in done.out


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("q = QuantizeLinear(x, one)  y = DequantizeLinear(q, one)", "straight through"),
        ("y = Log(x)", "not finite"),
    ],
)
def test_finite_differences_are_refused_where_they_mean_nothing(body, cause):
    with pytest.raises(legato.LegatoError, match=cause):
        legato.conform(model(body, one=np.float32(1)), {"x": np.float32([-1, 1])}, grad=True)


def test_a_kink_nearby_does_not_fail_a_gradient():
    assert legato.conform(model("y = Relu(x)"), {"x": np.float32([5e-8, 5e-8, 1])}, grad=True)


def test_a_mask_does_not_set_the_step_of_finite_differences():
    assert legato.conform(model("y = Softmax(x)"), {"x": np.float32([0.5, 1, -1e30])}, grad=True)


def test_a_wrong_gradient_is_traced_within_a_group_of_tensors(monkeypatch):
    weights = {f"w{i}": noise(2, seed=i) for i in range(20)}
    slopes = gradients._Slopes
    honest = slopes.__init__

    def with_a_wrong_gradient(self, *arguments):
        honest(self, *arguments)
        self.gradients["w7"] = 2 * self.gradients["w7"]

    monkeypatch.setattr(slopes, "__init__", with_a_wrong_gradient)
    summed = model(f"y = Sum(x, {', '.join(weights)})", **weights)
    outputs = legato.conform(summed, {"x": noise(2)}, grad=True).trials[-1].outputs
    assert [found.name for found in outputs if not found.agrees] == ["gradient by w7"]


def test_a_zoo_folder_with_too_many_stored_outputs_is_refused(tmp_path):
    onnx.save(model("y = Neg(x)"), tmp_path / "model.onnx")
    (folder := tmp_path / "test_data_set_0").mkdir()
    for name in ("input_0", "output_0", "output_1"):
        onnx.save_tensor(onnx.numpy_helper.from_array(0 * noise(2)), folder / f"{name}.pb")
    with pytest.raises(legato.LegatoError, match="holds 2 outputs, and the model has 1"):
        legato.conform(tmp_path)


def test_the_suite_counts_a_wrong_result(monkeypatch):
    data = [([noise(2)], [noise(2)])]
    test = SimpleNamespace(name="t", model=model("y = Neg(x)"), data_sets=data, rtol=1e-3, atol=0)
    monkeypatch.setattr(suite, "_tests", lambda: {"Neg": [test]})
    assert [tally["wrong"] for tally in suite.run_suite()["Neg"].values()] == [["t"], ["t"]]


def test_a_changed_node_that_leaves_an_input_out_is_blamed():
    ours, theirs = (model('y = Clip(x, "", top)', top=np.float32(top)) for top in (0.1, 0.2))
    fault = legato.conform(ours, against=theirs).fault
    assert fault.remarks == ["its stored input 'top' has other values in the other model"]
