"""Errors that large values, a tie or dull results would hide, and right models that look alike."""

import numpy as np
import onnx
import pytest

import legato
from legato.api.conformance import check_written
from legato.comparing.case import Case
from legato.comparing.cutting import Piece
from legato.comparing.difference import Tolerance
from legato.comparing.oracle import Oracle
from legato.comparing.runners import Runtime
from tests.commandline import legato_command
from tests.conformance.test_verdicts import distort, model
from tests.textual import noise, parsed

F = np.float32
BOARD = """
import numpy as np, onnxruntime

def run(path, feeds):
    return [{} for y in onnxruntime.InferenceSession(path).run(None, feeds)]
"""
DETECTOR = """(float[1, 40, 8] x) => (float[1, 40, 6] y) {{
    h = MatMul(x, w)  s = Sigmoid(h)  t = Mul(s, side)  b = Sub(t, half)
    g = MatMul(x, v)  {0} = Mul(g, gain)  {0}p = Sigmoid({0})  y = Concat<axis = 2>(b, {0}p) }}"""


def board(folder, result):
    (folder / "board.py").write_text(BOARD.format(result))
    return folder / "board.py"


def detector(name, gain):
    weights = {"w": noise(8, 4) / 3, "v": noise(8, 2, seed=1) / 3, "side": F(640), "half": F(320)}
    return legato.load(parsed(DETECTOR.format(name), gain=F(gain), **weights))


@pytest.mark.parametrize(("dtype", "gain"), [("float32", 1.01), ("float16", 1.5)])
def test_scores_beside_pixel_coordinates(dtype, gain, tmp_path):
    right = detector("a", 1)
    assert not legato.conform(detector("z", gain).convert(dtype=dtype), against=right)
    right.convert(dtype=dtype).save(tmp_path / "out.onnx")
    assert check_written(tmp_path / "out.onnx", right)


def test_an_engine_that_is_wrong_in_the_scores_is_refused(tmp_path):
    engine = board(tmp_path, "np.where((0 < y) & (y < 1), y + 0.01, y)")
    with pytest.raises(legato.LegatoError, match="wrong"):
        detector("a", 1).legalize(engine=engine)


def test_a_difference_of_large_numbers_in_halves_is_no_fault(tmp_path):
    text = "(float[1, 5000] x) => (y) { s = Sigmoid(x)  t = Mul(s, side)  y = Sub(t, half) }"
    source = legato.load(parsed(text, side=F(640), half=F(320)))
    source.convert(dtype="float16").save(tmp_path / "out.onnx")
    assert check_written(tmp_path / "out.onnx", source)


@pytest.mark.parametrize("body", ["y = MatMul(p, k)", "t = Mul(p, row)  y = ReduceSum(t, last)"])
def test_pixels_that_cancel_in_halves_are_no_fault(body, tmp_path):
    k = F([[0.299], [-0.587], [0.314]])
    text = f"(uint8[500, 3] x) => (y) {{ p = Cast<to = 1>(x)  {body} }}"
    source = legato.load(parsed(text, k=k, row=k.T, last=[1]))
    source.convert(dtype="float16").save(tmp_path / "out.onnx")
    assert check_written(tmp_path / "out.onnx", source)


def test_a_mask_that_is_an_input_excuses_nothing(monkeypatch):
    text = """(float[2, 8] x, float[2, 8] keep) => (y) {
        a = Sub(one, keep)  b = Mul(a, low)  y = Add(x, b) }"""
    distort(monkeypatch, lambda _, name, y: y + F(0.01 * (name == "y")))
    feeds = {"x": noise(2, 8), "keep": F(noise(2, 8, seed=1) > 0)}
    assert not legato.conform(parsed(text, one=F(1), low=F(-1e9)), feeds)


def test_a_tie_excuses_its_own_label_and_no_other():
    labels = parsed("(float[n, 9] x) => (y) { h = Tanh(x)  y = ArgMax<axis = 1, keepdims = 0>(h) }")
    x = noise(20, 9) / 4
    x[0, [0, 8]] = x[1, 3] = 1.5
    piece = Piece(legato.load(labels).module, {"x": x})
    case = Case(piece, piece, Oracle(), Oracle(), Tolerance()).at_own_precision()
    expected = case.expected()
    for shift, is_excused in (([8, 0], True), ([0, 1], False)):
        got = {"y": expected["y"] + np.pad(shift, (0, 18))}
        assert case.is_rounding(got, expected) == is_excused


def test_a_single_label_is_not_left_to_chance():
    text = "(float[1, 6] x) => (y) {{ {0} = MatMul(x, w)  y = ArgMax<axis = 1>({0}) }}"
    right = parsed(text.format("a"), w=noise(6, 2))
    for seed in range(1, 7):
        assert not legato.conform(parsed(text.format("b"), w=noise(6, 2, seed=seed)), against=right)


@pytest.mark.parametrize(
    "body",
    [
        "a = Sub(x, c)  r = Log(a)",
        "m = Greater(x, c)  r = Compress(x, m)",
        "a = Sub(x, c)  r = Relu(a)",
    ],
    ids=["NaN", "empty", "constant"],
)
def test_inputs_are_sought_that_bring_a_dull_output_out(body):
    right, wrong = (
        model(f"{body}  y = {op}(r)  z = Sin(x)", "y, z", c=F(100)) for op in ("Abs", "Neg")
    )
    assert legato.conform(right, against=right) and not legato.conform(wrong, against=right)


@pytest.mark.parametrize(
    ("body", "state"),
    [("a = Sub(x, c)  y = Sqrt(a)", "all NaN"), ("m = Greater(x, c)  y = Compress(x, m)", "empty")],
)
def test_an_output_that_stays_blank_is_refused(body, state):
    blank = legato.load(model(body, c=F(1e6)))
    for attempt in (
        lambda: legato.conform(blank),
        lambda: legato.conform(blank, {"x": noise(3)}),
        lambda: blank.legalize(engine="onnxruntime"),
    ):
        with pytest.raises(legato.LegatoError, match=f"output 'y' \\({state}\\).*--input"):
            attempt()
    assert legato.conform(blank, {"x": F([2e6, 3e6])})


def test_an_output_that_stays_constant_is_said_to_be_unchecked():
    report = legato.conform(model("y = Less(x, x)"))
    assert "not checked: output 'y' (always False)" in report.headline


@pytest.mark.parametrize("body", ["y = Slice(x, zero, zero)", "y = Shape(x)", "y = Sin(x)"])
def test_what_sizes_or_given_values_make_blank_is_compared(body):
    for feeds in (None, {"x": F([np.nan])}, {"x": F([])}):
        report = legato.conform(model(body, zero=[0]), feeds)
        assert report and not report.unchecked


def test_a_length_is_excused_only_if_rounding_decides_it(monkeypatch):
    body = (
        """t = Mul(x, k)  r = Round(t)  s = ReduceSum<keepdims = 0>(r)  y = Range(zero, s, one)"""
    )
    counted = model(body, k=F(1), zero=F(0), one=F(1))
    honest = Runtime.run

    def run(self, module, feeds):
        results = honest(self, module, feeds)
        return {"y": results["y"][:-1]} if list(results) == ["y"] and "x" in feeds else results

    monkeypatch.setattr(Runtime, "run", run)
    assert legato.conform(counted, {"x": F([1.5, 2.5, 3.5, 4.5])})
    assert not legato.conform(counted, {"x": F([1.1, 2.1, 3.1, 4.1])})


CHAIN = """(float[n, 3] x) => (float[n, 3] y) {{ {0}1 = {first}(x)  {0}2 = MatMul({0}1, w)
    {0}3 = MatMul({0}1, v)  {0}4 = {middle}({0}3)  {0}5 = Add({0}2, {0}4)  y = Softmax({0}5) }}"""


@pytest.mark.parametrize("is_lowered", [False, True])
@pytest.mark.parametrize(("middle", "scale", "culprit"), [("Tanh", 2, "n2"), ("Sin", 1, "n3")])
def test_the_wrong_node_is_found_under_other_names(middle, scale, culprit, is_lowered):
    w, v = noise(3, 3), noise(3, 3, seed=1)
    right = parsed(CHAIN.format("a", first="Softsign", middle="Tanh"), w=w, v=v)
    wrong = legato.load(
        parsed(CHAIN.format("b", first="Softsign", middle=middle), w=w, v=scale * v)
    )
    wrong = wrong.legalize(only="Softsign") if is_lowered else wrong
    assert legato.conform(wrong, against=right).fault.nodes == [culprit]


def test_a_file_that_onnxruntime_cannot_load_is_not_said_to_run_there():
    text = "(double[n] x) => (double[n] y) { y = Acosh(x) }"
    source = legato.load(parsed(text))
    headline = legato.conform(source, against=source.legalize("onnxruntime")).headline
    assert "the first runs on onnxruntime only once rewritten and the second on onnxr" in headline


def test_a_users_rule_on_both_sides_is_not_checked(tmp_path, monkeypatch):
    monkeypatch.setitem(legato.lowerings.registry._all_rules(), "acme::Snake", [])
    legato.lowering("Snake", domain="acme")(lambda g, x: g.sin(x) + x)
    text = '<ir_version: 8, opset_import: ["": 17, "acme": 1]> g (float[4] x) => (float[4] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = acme.Snake(x) }"), path := tmp_path / "m.onnx")
    said = "not checked: your rule for acme::Snake"
    assert said in legato.conform(path).headline
    assert said in legato_command("legalize", path, "-o", tmp_path / "o.onnx", "--check").out
    with pytest.warns(legato.LegatoWarning, match=said):
        legato.load(path).legalize(engine="onnxruntime")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = SplitToSequence(x)", "y = SequenceConstruct(x)"),
        tuple(f"y = ai.onnx.ml.ZipMap<classlabels_int64s = [1, {n}]>(x)" for n in (2, 3)),
    ],
)
def test_sequences_and_maps_are_more_than_their_elements(right, wrong):
    right, wrong = (
        parsed(f"(float[3, 2] x) => (y) {{ {body} }}", domains=["ai.onnx.ml"])
        for body in (right, wrong)
    )
    assert legato.conform(right, against=right) and not legato.conform(wrong, against=right)
