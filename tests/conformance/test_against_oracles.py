"""Legato against onnxruntime. Its faults are simulated by wrong rules or a wrong engine."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from legato.comparing import runners
from tests import oracles
from tests.commandline import in_subprocess, legato_command
from tests.textual import noise, parsed

SAMPLES = Path(__file__).parents[2] / "samples"
CHAIN = "(float[n, 6] x) => (float[n, 6] y) { a = Sin(x)  b = Softsign(a)  c = Exp(b)  y = Neg(c) }"


def saved(path, model):
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("name", ["decoder", "attention", "segmenter"])
def test_the_samples_and_their_gradients_conform(name):
    outcome = legato_command("conform", SAMPLES / f"{name}.onnx", "--grad")
    assert outcome.status == 0 and outcome.out.count("ok: generated") == 3
    assert "ok: the backward graph" in outcome.out and "ok: float64 finite diff" in outcome.out
    assert ("org.pytorch.aten::adaptive_avg_pool" in outcome.out) == (name != "attention")


def test_a_wrong_lowering_is_found_reduced_and_outvoted(tmp_path):
    rules = tmp_path / "rules.py"
    rules.write_text("import legato\nlegato.lowering('Softsign')(lambda g, x: x / (1 + x * x))")
    model, bug = saved(tmp_path / "m.onnx", parsed(CHAIN)), tmp_path / "bug.onnx"
    outcome = in_subprocess("conform", model, "--rules", rules, "--reduce", bug)
    assert outcome.status == 1 and "first wrong node: 'n1' (Softsign)" in outcome.out
    assert "onnx.reference agrees with onnxruntime" in outcome.out
    assert [node.op_type for node in onnx.load(bug).graph.node] == ["Softsign"]
    assert np.load(tmp_path / "bug.inputs.npz")["a"].size == 1


def test_a_wrong_gradient_is_traced_to_the_tensors_before_it(tmp_path):
    rules = tmp_path / "rules.py"
    rules.write_text("import legato\nlegato.gradient('Sin')(lambda g, node, dy: dy)")
    text = "(float[n, 6] x) => (float[n, 6] y) { s = Sin(v)  t = Mul(x, s)  y = Add(t, w) }"
    model = saved(tmp_path / "m.onnx", parsed(text, v=noise(6), w=noise(6)))
    outcome = in_subprocess("conform", model, "--grad", "--rules", rules, "--json")
    outputs = outcome.json["models"][0]["trials"][-1]["outputs"]
    assert outcome.status == 1
    assert [found["name"] for found in outputs if found["share_off"]] == ["gradient by v"]


def test_nodes_that_are_only_wrong_together_are_not_taken_for_rounding(monkeypatch):
    honest = runners.Runtime.run

    def badly_fused(self, module, feeds):
        nodes = module.graph.nodes
        is_fused = any(n.op == "Exp" and n.inputs[0].made_by("Softsign") for n in nodes)
        return {name: y + 0.01 * is_fused for name, y in honest(self, module, feeds).items()}

    monkeypatch.setattr(runners.Runtime, "run", badly_fused)
    fault = legato.conform(parsed(CHAIN)).fault
    assert fault.is_joint and fault.nodes == ["n1", "n2"]


def test_one_wrong_element_among_many_is_not_taken_for_rounding(monkeypatch):
    honest = runners.Runtime.run

    def off_at_a_border(self, module, feeds):
        results = honest(self, module, feeds)
        results["y"].flat[-1] += 1e-3
        return results

    monkeypatch.setattr(runners.Runtime, "run", off_at_a_border)
    report = legato.conform(parsed("(float[300, 300] x) => (float[300, 300] y) { y = Sin(x) }"))
    assert not report and report.fault.difference.index == (299, 299)


def test_rounding_that_a_model_amplifies_passes_unless_a_tolerance_is_given():
    text = "(float[n, 64] x) => (float[n, 64] y) { t = MatMul(x, w)  u = Mul(t, k)  y = Sin(u) }"
    order = np.random.default_rng(0).permutation(64)
    before = parsed(text, w=noise(64, 64), k=np.float32(1e3))
    shuffled = text.replace("t = MatMul(x,", "s = Gather<axis = 1>(x, order)  t = MatMul(s,")
    after = parsed(shuffled, w=noise(64, 64)[order], k=np.float32(1e3), order=order)
    report = legato.conform(after, against=before)
    assert report and report.trials[0].is_rounding and "only accumulated" in str(report)
    strict = legato.conform(after, against=before, rtol=1e-4)
    assert not strict and strict.trials[0].is_rounding and strict.fault is None


def test_random_nodes_take_the_oracles_values_and_the_others_are_still_checked():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        t = Mul(x, k)  d = Dropout(t, half, on)  r = RandomNormalLike(d)  y = Add(d, r) }"""
    first, second = (
        parsed(text, k=np.float32(k), half=np.float32(0.5), on=np.True_) for k in (2, 3)
    )
    report = legato.conform(first)
    assert report and report.trials[0].random_nodes == ["n1", "n2"]
    assert legato.conform(first, against=second).fault.node == "n0"
    with pytest.raises(legato.LegatoError, match="node 'n1' is random"):
        legato.conform(first, grad=True)
    with pytest.raises(legato.LegatoError, match="nothing can be compared"):
        legato.conform(parsed("(float[4] x) => (float[4] y) { y = RandomNormalLike(x) }"))


def test_bodies_that_capture_outer_tensors_are_compared_node_by_node():
    model = parsed(
        """(float[n] x, bool c) => (float[n] y) { t = Exp(x)  y = If(c) <
            then_branch = a () => (float[n] p) { p = Neg(t) },
            else_branch = b () => (float[n] q) { q = Add(t, x) }> }"""
    )
    report = legato.conform(model, every_node=True)
    assert report and [row.status for row in report.trials[0].nodes] == ["right", "right"]


def test_a_model_in_memory_is_compared_on_given_inputs():
    lowered = legato.load(parsed(CHAIN)).legalize()
    assert legato.conform(lowered, {"x": noise(2, 6)}, against=parsed(CHAIN))
    with pytest.raises(legato.LegatoError, match="input 'x' must have rank 2"):
        legato.conform(lowered, {"x": noise(6)}, against=parsed(CHAIN))


def test_the_newest_opset_is_converted_down_for_onnxruntime():
    report = legato.conform(parsed(CHAIN, opset=29))
    assert report and "converted down from opset 29 to 28" in str(report)


def test_a_model_that_cannot_be_compared_is_never_a_pass(tmp_path):
    good = saved(tmp_path / "good.onnx", parsed(CHAIN))
    odd = parsed("(float[2] x) => (float[2] z) { z = my.Op(x) }", domains=["my"])
    outcome = legato_command("conform", saved(tmp_path / "odd.onnx", odd), good)
    assert (
        outcome.status == 2 and "my::Op" in outcome.err and "good.onnx: Legato agr" in outcome.out
    )
    outcome = legato_command("conform", good, "--against", tmp_path / "odd.onnx")
    assert outcome.status == 2 and "no tensor named as any output: y" in outcome.err


@pytest.mark.parametrize("error, status", [(0, 0), (0.1, 1)])
def test_a_model_zoo_folder_is_held_to_its_stored_outputs(tmp_path, error, status):
    model, x = parsed(CHAIN), noise(3, 6)
    (y,) = oracles.on_onnxruntime(model, {"x": x})
    onnx.save(model, tmp_path / "chain.onnx")
    (folder := tmp_path / "test_data_set_0").mkdir()
    for file, array in (("input_0.pb", x), ("output_0.pb", y + np.float32(error))):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / file)
    outcome = legato_command("conform", tmp_path)
    assert outcome.status == status and "the stored outputs of test_data_set_0" in outcome.out


def test_the_suite_counts_by_op():
    outcome = legato_command("conform", "--suite", "--only", "Relu,StringConcat", "--json")
    ops = outcome.json["ops"]
    assert outcome.status == 0 and "test_relu" in ops["Relu"]["legato"]["passed"]
    assert ops["StringConcat"]["legato"]["refused"] and ops["StringConcat"]["onnxruntime"]["passed"]


@pytest.mark.parametrize(
    "command",
    [
        ("legalize", "--target", "minimal"),
        ("convert", "--dtype", "float16", "--io-dtype"),
        ("convert", "--outputs", "gelu", "--dim", "batch=1"),
        ("grad", "--loss", "mse", "--optimizer", "sgd"),
    ],
    ids=" ".join,
)
def test_check_passes_what_the_commands_write(tmp_path, command):
    arguments = (SAMPLES / "attention.onnx", "-o", tmp_path / "out.onnx", "--check", "--json")
    outcome = legato_command(*command, *arguments)
    assert outcome.status == 0 and outcome.json["check"]["agrees"]


def test_check_passes_a_gradient_that_is_zero(tmp_path):
    model = parsed("(float[n] x, float[n] z) => (float[n] y) { y = Exp(x) }")
    arguments = (saved(tmp_path / "m.onnx", model), "-o", tmp_path / "out.onnx")
    assert legato_command("grad", *arguments, "--wrt", "z", "--check").status == 0


def test_check_fails_a_wrong_rewrite(tmp_path):
    rules = tmp_path / "rules.py"
    rules.write_text("import legato\nlegato.lowering('Softsign')(lambda g, x: x * 0.5)")
    model, out = saved(tmp_path / "m.onnx", parsed(CHAIN)), tmp_path / "out.onnx"
    outcome = in_subprocess("legalize", model, "-o", out, "--rules", rules, "--check")
    assert outcome.status == 1 and "first wrong node: 'n1" in outcome.out
