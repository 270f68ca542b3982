"""What a target asks of a whole file."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

import legato
from tests.textual import parsed


def test_an_input_that_does_not_fit_is_refused_though_no_node_reads_it(legalize_for):
    model = parsed("(float[2] x, float[9] unread) => (float[2] y) { y = Relu(x) }")
    with pytest.raises(legato.LegatoError, match="input 'unread' has an axis longer than 4"):
        legalize_for("max_dim = 4", model)


@pytest.mark.parametrize("kind", ["float", "string"])
def test_integers_stand_neither_for_floats_nor_for_strings(legalize_for, kind):
    model = parsed(f"({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}")
    with pytest.raises(legato.LegatoError, match="none of the target's io_dtypes can stand for"):
        legalize_for('io_dtypes = ["int32"]', model)


def test_a_dtype_that_the_ir_version_lacks_is_refused(legalize_for):
    model = parsed("(float[2] x) => (float8e5m2[2] y) { y = Cast<to = 19>(x) }", 19)
    with pytest.raises(legato.LegatoError, match="needs IR version 9; the target has 8"):
        legalize_for("ir_version = 8", model)


def test_an_old_ir_version_drops_the_configurations_of_devices(legalize_for):
    model = parsed("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.ir_version = 11
    model.configuration.add(name="pair", num_devices=2)
    with pytest.warns(legato.LegatoWarning, match="dropped"):
        assert not legalize_for("ir_version = 10", model).configuration


@pytest.mark.parametrize(("size", "stays"), [("3", True), ("n", False)])
def test_symbolic_value_info_is_dropped_for_a_target_that_says_so(legalize_for, size, stays):
    model = parsed(f"(float[{size}] x) => (float[{size}] y) {{ a = Relu(x)  y = Neg(a) }}")
    declared = onnx.shape_inference.infer_shapes(model)
    assert bool(legalize_for("symbolic_value_info = false", declared).graph.value_info) == stays


@pytest.mark.parametrize("name", ["batch size", "a*b", "$n"])
def test_a_suggested_size_is_one_word_of_a_shell(legalize_for, name):
    model = parsed(f'(float["{name}"] x) => (float[?] y) {{ y = Relu(x) }}')
    with pytest.raises(legato.LegatoError) as refusal:
        legalize_for("static_shapes = true", model)
    quote = '"' if os.name == "nt" else "'"
    assert str(refusal.value).endswith(f"--dim {quote}{name}=N{quote}")


def test_a_shape_that_is_listed_as_an_input_is_stored_if_the_target_needs_that(legalize_for):
    model = parsed("""(float[2, 3] x, int64[2] shape, float w) => (float[3, 2] y)
        <int64[2] shape = {3, 2}, float w = {2}> { a = Mul(x, w) y = Reshape(a, shape) }""")
    with pytest.warns(legato.LegatoWarning, match="now only stored: 'shape'$"):
        legal = legalize_for("operands.Reshape.constant = [1]", model)
    assert [x.name for x in legal.graph.input] == ["x", "w"]
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    [y] = onnxruntime.InferenceSession(legal.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(y, 2 * x.reshape(3, 2))


def test_a_list_of_a_denied_dtype_is_narrowed_piece_by_piece(legalize_for):
    model = parsed("""(double[3, 2] x, int64 i) => (double[1, 2] y)
        { s = SplitToSequence(x) y = SequenceAt(s, i) }""")
    with pytest.warns(legato.LegatoWarning, match="precision drops"):
        legal = legalize_for('deny_dtypes = ["float64"]\ndeny = ["SequenceAt"]', model)
    x = np.arange(6.0).reshape(3, 2)
    session = onnxruntime.InferenceSession(legal.SerializeToString())
    np.testing.assert_array_equal(session.run(None, {"x": x, "i": np.array(2)})[0], x[2:])


def test_a_stale_size_of_an_output_is_corrected(legalize_for):
    model = parsed("(float[n, 3] x) => (float[n, 2] y) { y = Relu(x) }")
    onnx.checker.check_model(legalize_for("common_spelling = true", model), full_check=True)
