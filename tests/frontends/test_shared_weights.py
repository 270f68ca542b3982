"""A weights file stays as it is for as long as another model may name it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import legato
from legato.api.parts import Parts
from legato.frontends import sidecars
from tests.frontends.test_model_files import W, dense, names_in, weight_in


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(scale, name="m.onnx", external_data=True):
    legato.load(dense(scale * W)).save(name, external_data)


def assert_scale(name, scale):
    np.testing.assert_array_equal(weight_in(name), scale * W)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("name", ["v1.onnx", "m.onnx.bak"])
@pytest.mark.parametrize("external_data", [True, False])
def test_a_renamed_or_copied_model_keeps_its_weights(keep, name, external_data):
    save(1)
    keep("m.onnx", name)
    for scale in (2, 3):
        save(scale, external_data=external_data)
        assert_scale("m.onnx", scale)
        assert_scale(name, 1)
    assert len(os.listdir()) == 3 + external_data


def test_so_does_the_copy_of_a_model_that_is_large_without_its_weights(monkeypatch):
    monkeypatch.setattr(sidecars, "_SMALL", 1)
    save(1)
    shutil.copy("m.onnx", "v1.onnx")
    save(2)
    assert_scale("v1.onnx", 1)


def test_every_kept_version_has_its_own_weights():
    for scale in (1, 2, 3):
        save(scale, "m.json")
        shutil.copy("m.json", f"v{scale}.json")
    for scale in (1, 2, 3):
        assert_scale(f"v{scale}.json", scale)


def test_a_model_that_was_moved_away_finds_its_weights_again():
    save(1)
    os.renames("m.onnx", "old/m.onnx")
    with pytest.warns(legato.LegatoWarning, match="another model may need m.onnx.data"):
        save(2)
    save(3, external_data=False)
    os.rename("m.onnx.data", "old/m.onnx.data")
    assert_scale("old/m.onnx", 1)


def test_a_model_whose_weights_were_renamed_too_does_not_get_new_ones():
    save(1)
    for end in ("", ".data"):
        os.rename(f"m.onnx{end}", f"v1.onnx{end}")
    save(2)
    with pytest.raises(legato.LegatoError, match="is missing"):
        legato.load("v1.onnx")


@pytest.mark.filterwarnings("error")
def test_neighbours_with_weights_of_their_own_change_nothing():
    Path("notes.json").write_text('{"file": "m.onnx.data"}')
    for name in ("sum.onnx", "m.onnx", "m.onnx"):
        save(1, name)
    assert names_in(Path()) == ["m.onnx", "m.onnx.data", "notes.json", "sum.onnx", "sum.onnx.data"]


def test_a_loaded_model_outlives_the_weights_file_that_it_maps():
    save(1, name := "модель.onnx")
    loaded = legato.load(name)
    legato.load(dense(2 * W)).save(name, external_data=True)
    assert loaded.to_onnx() == dense()


def parts_of(source):
    return Parts({"00-device": legato.load(source)})


def test_parts_replace_older_parts_with_their_weights():
    os.mkdir("parts")
    for name in ("m.onnx", "parts/00-device.onnx", "parts/01-host.onnx"):
        save(2 if name == "m.onnx" else 1, name)
    parts_of("m.onnx").save("parts")
    assert names_in(Path("parts")) == ["00-device.onnx", "00-device.onnx.data"]
    assert_scale("parts/00-device.onnx", 2)


def test_parts_replace_neither_their_source_nor_the_weights_of_a_renamed_part():
    save(1, "01-host.onnx", external_data=False)
    with pytest.raises(legato.LegatoError, match=r"01-host\.onnx: it is one of the inputs"):
        parts_of("01-host.onnx").save(".")
    save(2, "00-device.onnx")
    os.rename("00-device.onnx", "kept.onnx")
    save(3)
    with pytest.raises(legato.LegatoError, match="another model may need"):
        parts_of("m.onnx").save(".")
    assert_scale("01-host.onnx", 1)
    assert_scale("kept.onnx", 2)
