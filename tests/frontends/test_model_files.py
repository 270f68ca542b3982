"""Model files as users bring them, and writing without harm to what is there."""

import gc
import io
import os
import pickle
import stat
import zipfile

import numpy as np
import onnx
import pytest

import legato
from legato.frontends import files, formats
from tests.textual import assert_alike, noise, parsed

W = noise(32, 32)
posix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def dense(w=W):
    return parsed("(float[n,32] x) => (float[n,32] y) { m = MatMul(x, w)  y = Relu(m) }", w=w)


def weight_in(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def names_in(folder):
    gc.collect()  # on Windows, a replaced weights file lasts as long as its mapping
    return sorted(file.name for file in folder.iterdir())


def saved_apart(path, w=W):
    onnx.save(dense(w), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (POINTER, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({}), "PyTorch checkpoint"),
        (dense().SerializeToString()[:2000], "truncated"),
        (dense().SerializeToString()[:-6], "cut short"),
        (dense().SerializeToString().replace(b"n0", b"\xff0"), "not UTF-8"),
        (parsed("(float x) => (float y) { y = Neg(x) }", 99).SerializeToString(), "upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(tmp_path, data, message):
    (tmp_path / "my model.onnx").write_bytes(data)
    with pytest.raises(legato.LegatoError, match=f"my model.onnx: .*{message}"):
        legato.load(tmp_path / "my model.onnx")


@pytest.mark.parametrize(
    ("data", "message"), [(None, "missing"), (b"\0" * 99, "too short"), (POINTER, "git lfs pull")]
)
def test_a_bad_weights_file_is_named(tmp_path, data, message):
    path, weights = saved_apart(tmp_path / "m.onnx"), tmp_path / "m.onnx.data"
    weights.unlink() if data is None else weights.write_bytes(data)
    with pytest.raises(legato.LegatoError, match=f"'m.onnx.data' is .*{message}"):
        legato.load(path)


@posix
def test_links_into_a_hugging_face_cache_and_no_further(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    path = saved_apart(tmp_path / "snapshot" / "m.onnx")
    for index, file in enumerate(sorted(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(index))
        file.symlink_to(f"../blobs/{index}")
    assert legato.load(path).to_onnx() == dense()
    (tmp_path / "blobs" / "1").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs" / "1").symlink_to("../elsewhere")
    with pytest.raises(legato.LegatoError, match="links out"):
        legato.load(path)


def test_weights_outside_the_folder_are_refused(tmp_path):
    model = onnx.load(saved_apart(tmp_path / "m.onnx"), load_external_data=False)
    (tmp_path / "inner").mkdir()
    for location in ("../m.onnx.data", str(tmp_path / "m.onnx.data")):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(legato.LegatoError, match="not within the model's folder"):
            legato.load(tmp_path / "inner" / "m.onnx")


def test_an_untidy_graph_gives_the_same_result():
    model = dense()
    first, second = model.graph.node
    first.output[0] = second.input[0] = '/слой/"0" \''
    first.name = second.name = ""
    model.graph.node.reverse()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(second.input[0], 1, [9]))
    assert_alike(legato.load(model).legalize().to_onnx(), dense(), x=noise(3, 32))


@pytest.mark.parametrize("suffix", [".onnx", ".json", ".textproto"])
def test_formats_lose_nothing(tmp_path, suffix):
    model, helper = dense(), onnx.helper
    values, indices = (onnx.numpy_helper.from_array(a, "s") for a in (noise(2), np.int64([1, 5])))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 3]))
    kind = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    model.graph.input.append(helper.make_value_info("table", kind))
    model.training_info.add().algorithm.name = "step"
    helper.set_model_props(model, {"author": "someone"})
    legato.load(model).convert().save(tmp_path / f"m{suffix}")
    assert legato.load(tmp_path / f"m{suffix}").to_onnx() == model
    with pytest.warns(legato.LegatoWarning, match="training_info"):
        assert not legato.load(model).legalize().to_onnx().training_info


def test_the_textual_syntax_is_read_and_written(tmp_path):
    legato.load(dense()).save(tmp_path / "m.onnxtxt")
    assert_alike(legato.load(tmp_path / "m.onnxtxt").to_onnx(), dense(), x=noise(3, 32))


@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_may_come_from_windows(tmp_path, suffix, encoding):
    legato.load(dense()).save(path := tmp_path / f"m{suffix}")
    clean = legato.load(path).to_onnx()
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert legato.load(path).to_onnx() == clean


@pytest.mark.parametrize(
    ("suffix", "place"), [(".json", "line 3"), (".textproto", "3:1"), (".onnxtxt", "line: 3")]
)
def test_a_mistake_in_text_is_located(tmp_path, suffix, place):
    (path := tmp_path / f"m{suffix}").write_text("\n\n?")
    with pytest.raises(legato.LegatoError, match=place):
        legato.load(path)


def test_external_weights_stay_external_and_may_replace_themselves(tmp_path):
    path = saved_apart(tmp_path / "m.onnx")
    for dtype in ("float64", "float16"):
        legato.load(path).convert(dtype=dtype).save(path)
        assert names_in(tmp_path) == ["m.onnx", "m.onnx.data"]
        np.testing.assert_array_equal(weight_in(path), W.astype(dtype), strict=True)
    legato.load(path).save(path, external_data=False)
    assert names_in(tmp_path) == ["m.onnx"]


def test_the_sources_weights_are_not_overwritten(tmp_path):
    source = saved_apart(tmp_path / "m.onnx").rename(tmp_path / "old.onnx")
    for _ in range(2):
        legato.load(source).convert(dtype="float16").save(tmp_path / "m.onnx")
    assert (weight_in(source).dtype, weight_in(tmp_path / "m.onnx").dtype) == ("f4", "f2")
    assert len(names_in(tmp_path)) == 4


def test_weights_that_do_not_fit_go_outside(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "INLINE_LIMIT", 1000)
    legato.load(dense()).save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").read_bytes() == W.tobytes()


@pytest.mark.parametrize("successes", [0, 1])
def test_a_full_disk_leaves_a_whole_model(tmp_path, monkeypatch, successes):
    path, serialize, calls = saved_apart(tmp_path / "m.onnx"), formats.serialize, []

    def failing(*arguments):
        if len(calls) == successes:
            raise OSError(28, "No space left on device")
        calls.append(arguments)
        return serialize(*arguments)

    monkeypatch.setattr(formats, "serialize", failing)
    with pytest.raises(legato.LegatoError, match="No space left"):
        legato.load(dense(2 * W)).save(path, external_data=True)
    np.testing.assert_array_equal(weight_in(path), 2 * W if successes else W)
    assert successes or names_in(tmp_path) == ["m.onnx", "m.onnx.data"]


@posix
def test_a_link_stays_a_link_and_the_mode_stays(tmp_path):
    real, link = tmp_path / "real.onnx", tmp_path / "link.onnx"
    real.touch(0o600)
    link.symlink_to(real)
    legato.load(dense()).save(link)
    assert link.is_symlink() and onnx.load(real) == dense()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


@posix
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        legato.load(dense()).save(pipe)
        assert onnx.load_from_string(reader.read()) == dense()
    assert pipe.is_fifo()
