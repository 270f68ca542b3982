"""A file whose weights go to a spool reads as protocol buffers read it, however it is spelled."""

import tempfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import legato
from legato.errors import ModelError
from legato.frontends import files, spooling, writer
from legato.ir.dtypes import BFLOAT16
from tests.textual import noise

SIZE = spooling.SMALLEST_WEIGHT


@pytest.fixture(autouse=True)
def small_files_too(monkeypatch):
    monkeypatch.setattr(spooling, "SMALLEST_TOTAL", 0)


def model_of(*tensors):
    nodes = [helper.make_node("Identity", [x.name], [f"{x.name}_out"]) for x in tensors]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    graph = helper.make_graph(nodes, "g", [], outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def delimited(number, content):
    """A field, whose length has more bytes than it needs."""
    length = [len(content) >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)]
    return bytes([number << 3 | 2, *length, 0]) + content


def mapped_names(path):
    """Of the weights in the spool. The model must be the one that is read without it."""
    module = files.load_module(path, tempfile.TemporaryFile)
    assert writer.write_model(module) == writer.write_model(files.load_module(path))
    assert not module.weight_files
    return [x.name for x in module.graph.initializers if is_mapped(x.numpy())]


def is_mapped(array):
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)


def test_only_large_plain_weights_are_mapped(tmp_path):
    noted = numpy_helper.from_array(noise(3, 2**17 + 1), "noted")
    noted.doc_string = "follows the bytes"
    codes = np.random.default_rng(0).bytes(SIZE + 1)
    model = model_of(
        numpy_helper.from_array(noise(5), "small"),
        helper.make_tensor("odd", TensorProto.INT8, [SIZE + 1], codes, raw=True),
        helper.make_tensor("listed", TensorProto.FLOAT, [SIZE], noise(SIZE)),
        noted,
        TensorProto(name="packed", data_type=TensorProto.INT4, dims=[2, SIZE + 1], raw_data=codes),
        numpy_helper.from_array(noise(SIZE).astype(BFLOAT16), "halves"),
    )
    onnx.save(model, path := tmp_path / "m.onnx")
    assert mapped_names(path) == ["odd", "noted", "halves"]


def test_a_graph_in_two_pieces_and_fields_that_come_twice(tmp_path):
    first, second = (numpy_helper.from_array(noise(SIZE) + i, f"w{i}") for i in range(2))
    model = model_of(first, second)
    del model.graph.initializer[1]
    twice = delimited(9, bytes(4 * SIZE)) + second.SerializeToString()
    unknown = b"\xf9\x07" + bytes(8) + b"\xfd\x07" + bytes(4)
    path = tmp_path / "m.onnx"
    path.write_bytes(model.SerializeToString() + unknown + delimited(7, delimited(5, twice)))
    assert mapped_names(path) == ["w0"]


@pytest.mark.parametrize("damage", ["cut short", "too many bytes", "too few bytes", "no model"])
def test_a_damaged_file_gets_the_usual_error(tmp_path, damage):
    weight = numpy_helper.from_array(noise(SIZE), "w")
    weight.dims[0] += {"too many bytes": -1, "too few bytes": 1}.get(damage, 0)
    data = model_of(weight).SerializeToString()
    path = tmp_path / "m.onnx"
    path.write_bytes({"cut short": data[:SIZE], "no model": b"PK\3\4" + data}.get(damage, data))
    with pytest.raises(ModelError) as usual:
        legato.load(path)
    with pytest.raises(ModelError) as spooled:
        legato.Session(path)
    assert str(spooled.value) == str(usual.value)


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_session_outlives_its_file(tmp_path, monkeypatch, has_cache):
    weight, path = noise(SIZE), tmp_path / "m.onnx"
    onnx.save(model_of(numpy_helper.from_array(weight, "w")), path)
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path if has_cache else path / "no folder"))
    session = legato.Session(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert is_mapped(session.module.graph.initializers[0].numpy()) == has_cache
    np.testing.assert_array_equal(session.run(None, {})[0], weight)
