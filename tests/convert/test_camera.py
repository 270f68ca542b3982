"""`--channels-last` and `--normalize`."""

import json

import numpy as np
import onnx
import pytest

import legato
from legato.convert import normalizing
from tests import oracles
from tests.commandline import legato_command
from tests.textual import noise, op_types, parsed, shape_of

MEAN, STD = np.array([124, 116, 104.0]), np.array([58, 57, 50.0])
FLAGS = "--channels-last", "x", "--retype", "x=uint8", "--normalize", "x=124,116,104/58,57,50"
FRAME = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
PREPARED = np.float32((FRAME - MEAN) / STD).transpose(0, 3, 1, 2)
WEIGHTS = {"w": noise(6, 3, 3, 3), "b": noise(6), "grouped": noise(6, 1, 3, 3)}


def network(body="y = Conv<pads = [1, 1, 1, 1]>(x, w, b)", opset=18):
    used = {name: w for name, w in WEIGHTS.items() if f", {name}" in body}
    return parsed(f"(float[n,3,h,w] x) => (float[n,c,p,q] y) {{ {body} }}", opset, **used)


def converted(model, **how):
    result = legato.load(model).convert(**how).to_onnx()
    onnx.checker.check_model(result, full_check=True)
    return result


@pytest.fixture
def files(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx", "-o", tmp_path / "out.onnx"


@pytest.mark.parametrize(
    "body, steps",
    [
        ("y = Conv(x, w, b)", set()),
        ("y = Conv(x, w)", set()),
        ("y = Conv<group = 3>(x, grouped)", set()),
        ("y = Conv<pads = [1, 0, 0, 1]>(x, w)", {"Sub"}),  # whose zeros are normalized ones
        ('y = Conv<auto_pad = "SAME_UPPER">(x, w)', {"Sub"}),
        ("p = Conv(x, w)  r = Relu(x)  q = Conv(r, w)  y = Max(p, q)", {"Sub", "Div"}),
        ("y = Relu(x)", {"Sub", "Div"}),
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_a_frame_goes_in_as_it_is_and_only_what_is_exact_is_folded(body, steps, opset):
    model = network(body, opset)
    how = {"channels_last": "x", "retype": {"x": "uint8"}, "normalize": {"x": (MEAN, STD)}}
    result = converted(model, **how)
    assert shape_of(result.graph.input[0]) == ["n", "h", "w", 3]
    assert op_types(result) & {"Sub", "Div"} == steps
    expected = oracles.on_onnxruntime(model, {"x": PREPARED})
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": FRAME}), expected)


@pytest.mark.parametrize(
    "node", ["MatMul(x, w)", "Gemm<alpha = 0.5>(x, w)", "Gemm<transB = 1, beta = 2.0>(x, w, b)"]
)
@pytest.mark.parametrize("mean", [[1, -2, 3], 4, 1e6])
def test_features_are_normalized_in_a_dense_layer(node, mean):
    weights = {"w": noise(3, 3)} | ({"b": noise(3)} if "b)" in node else {})
    model = parsed(f"(float[n,3] x) => (float[n,3] y) {{ y = {node} }}", **weights)
    result, x = converted(model, normalize={"x": (mean, [2, 3, 4])}), np.float32(noise(4, 3) + mean)
    expected = oracles.on_onnxruntime(model, {"x": np.float32((x - mean) / [2, 3, 4])})
    oracles.assert_close(oracles.on_onnxruntime(result, {"x": x}), expected)
    assert "Div" not in op_types(result)


def test_an_output_gets_its_channels_last():
    result = converted(network(), channels_last=["y"])
    (expected,) = oracles.on_onnxruntime(network(), {"x": PREPARED})
    got = oracles.on_onnxruntime(result, {"x": PREPARED})
    oracles.assert_close(got, [expected.transpose(0, 2, 3, 1)])
    assert shape_of(result.graph.output[0]) == ["n", "p", "q", "c"]


def test_channels_that_are_last_already_stay_there():
    once = converted(network(), channels_last=["x", "y"])
    with pytest.warns(legato.LegatoWarning, match="has its channels last already"):
        twice = converted(once, channels_last=["x", "y"], normalize={"x": (MEAN, STD)})
    expected = oracles.on_onnxruntime(once, {"x": PREPARED.transpose(0, 2, 3, 1)})
    oracles.assert_close(oracles.on_onnxruntime(twice, {"x": np.float32(FRAME)}), expected)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--normalize x=1,2/3", "has no 2 channels"),
        ("--normalize x=1/0", "no deviation of 0"),
        ("--normalize x=0.5", "a mean and a deviation"),
        ("--normalize y=0/1", "no input 'y'"),
        ("--channels-last z", "no input or output 'z'"),
        ("--channels-last x --vmap x", "convert in two steps"),
    ],
)
def test_what_cannot_be_done_is_refused(files, flags, cause):
    status, _, err = legato_command("convert", *files, *flags.split())
    assert status == 2 and cause in err and not files[-1].exists()


@pytest.mark.parametrize("sample", [None, FRAME, PREPARED], ids=["none", "frame", "prepared"])
def test_the_check_takes_samples_for_either_model(files, sample):
    more = ["--rename", "x=frame", "--dtype", "float16", "--dim", "h=5", "--check"]
    if sample is not None:
        np.save(path := files[0].with_suffix(".npy"), sample)
        more += ["--input", path]
    status, out, err = legato_command("convert", *files, *FLAGS, *more)
    assert status == 0, out + err
    assert sample is None or "given frame uint8(2, 5, 6, 3)" in out


def test_the_check_finds_a_wrong_fold(files, monkeypatch):
    monkeypatch.setattr(normalizing, "_takes_mean", lambda layer: True)
    status, out, _ = legato_command("convert", *files, *FLAGS, "--check")
    assert status == 1 and "(Conv)" in out


@pytest.mark.parametrize("most", [1, 255])
def test_pictures_are_not_normalized_twice(tmp_path, most):
    image = pytest.importorskip("PIL.Image")
    image.fromarray(FRAME[0]).save(tmp_path / "a.png")
    text = "(float[n,3,4,4] x) => (float[n,3] y) { m = GlobalAveragePool(x)  y = Flatten(m) }"
    source = legato.load(parsed(text))
    mean, std = most * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    result = source.convert(normalize={"x": (mean, std)}, rename={"x": "frame"})
    record = {entry.key: entry.value for entry in result.to_onnx().metadata_props}
    assert json.loads(record["normalized_inputs"])["frame"]["std"] == list(std)
    got, expected = (legato.predict(m, tmp_path / "a.png")["y"] for m in (result, source))
    np.testing.assert_allclose(got, expected, atol=1e-5)
