"""Checkpoints: a broken run ends with the very weights of an unbroken one."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import legato
from legato.training.loop import Observer
from tests import language, oracles
from tests.classifier import classifier, samples, stored
from tests.commandline import legato_command


def with_dropout():
    model = classifier()
    model.graph.node[-1].input[0] = "kept"
    model.graph.node.insert(3, onnx.helper.make_node("Dropout", ["a"], ["kept"]))
    return model


def test_resume_after_a_kill(tmp_path):
    onnx.save(with_dropout(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **samples(50))
    common = ["train", tmp_path / "model.onnx", "--data", tmp_path / "data.npz", "--resume"]
    common += ["--epochs=100", "--batch-size=8", "--schedule=cosine"]
    broken = [*common, "-o", tmp_path / "broken.onnx"]
    command = [sys.executable, "-m", "legato", *map(str, broken), "--checkpoint-seconds=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2/"))
        process.kill()
    assert not (tmp_path / "broken.onnx").exists()
    assert "resuming after step" in legato_command(*broken).err
    assert "from the beginning" in legato_command(*common, "-o", tmp_path / "whole.onnx").err
    assert (tmp_path / "broken.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()


class Interrupter(Observer):
    def __init__(self, after):
        self.after = after

    def step(self, done, steps, samples, loss):
        if done == self.after:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("after", "accumulate"), [(1, 1), (3, 1), (2, 2)])
def test_resume_after_ctrl_c_loses_no_step(tmp_path, after, accumulate):
    flags = {"epochs": 2, "batch_size": 4, "accumulate": accumulate, "validate": samples(3)}
    arguments = with_dropout(), samples(14)
    with pytest.raises(KeyboardInterrupt):
        legato.train(*arguments, checkpoint=tmp_path, observer=Interrupter(after), **flags)
    assert len(header(tmp_path)["history"]["losses"]) == after + 1
    resumed, history = legato.train(*arguments, checkpoint=tmp_path, resume=True, **flags)
    whole, expected = legato.train(*arguments, **flags)
    assert (resumed.to_onnx(), history) == (whole.to_onnx(), expected)


def header(folder):
    with np.load(folder / "checkpoint.npz", allow_pickle=False) as archive:
        return json.loads(archive["header"].tobytes())


@pytest.fixture
def folder(tmp_path):
    legato.train(classifier(), samples(8), seed=np.int64(0), checkpoint=tmp_path)
    return tmp_path


def test_a_finished_run_can_be_given_more_epochs(folder):
    longer, _ = legato.train(classifier(), samples(8), epochs=3, checkpoint=folder, resume=True)
    assert longer.to_onnx() == legato.train(classifier(), samples(8), epochs=3)[0].to_onnx()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": with_dropout()}, "another model"),
        ({"data": samples(8, seed=1)}, "other data"),
        ({"lr": 0.5}, "--lr 0.001, not 0.5"),
        ({"batch_size": 4}, "--batch-size 32, not 4"),
        ({"freeze": "w1"}, "--freeze"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(folder, change, message):
    arguments = {"model": classifier(), "data": samples(8)} | change
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(**arguments, checkpoint=folder, resume=True)


class StepCounter(Observer):
    def __init__(self):
        self.done = []

    def step(self, done, steps, samples, loss):
        self.done.append(done)


RELEASED = Path(__file__).parent / "version_1"
WITH_HEAD = {
    "head": "classify", "lora": 2, "class_weights": [1, 2, 5], "label_smoothing": 0.1,
    "keep_best": True,
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "steps", "flags"),
    [("checkpoint.npz", 6, {}), ("within_an_epoch.npz", 5, WITH_HEAD)],
    ids=["first release", "second release"],
)
def test_a_released_checkpoint_goes_on_as_an_unbroken_run_does(tmp_path, name, steps, flags):
    """Each was written after so many steps with these flags."""
    shutil.copy(RELEASED / name, tmp_path / "checkpoint.npz")
    model, data = RELEASED / "model.onnx", RELEASED / "data.npz"
    flags = flags | {"epochs": 3, "batch_size": 4, "lr": 0.05, "validate": data}
    released, counter = header(tmp_path), StepCounter()
    resumed, history = legato.train(
        model, data, checkpoint=tmp_path, resume=True, observer=counter, **flags
    )
    assert (released["version"], counter.done) == (1, list(range(steps + 1, 10)))
    assert history.losses[:steps] == released["history"]["losses"]
    assert history.to_json()["epochs"][: steps // 3] == released["history"]["epochs"]
    whole, unbroken = legato.train(model, data, **flags)
    got, expected = stored(resumed.to_onnx()), stored(whole.to_onnx())
    oracles.assert_close([got[name] for name in expected], list(expected.values()))
    means = [epoch.loss for epoch in unbroken.epochs]
    assert [epoch.loss for epoch in history.epochs] == pytest.approx(means, rel=1e-5)


def test_a_released_checkpoint_of_other_weights_goes_on_from_all_that_it_learned(tmp_path):
    """The release trained `mean`, two equal biases as one, a tied matrix as two, and no scalar.

    `tuned.onnx` is what it wrote after the checkpoint's three steps.
    """
    folder = RELEASED / "other_choice"
    shutil.copy(folder / "checkpoint.npz", tmp_path)
    data, released = dict(np.load(folder / "data.npz")), onnx.load(folder / "tuned.onnx")
    flags = {"batch_size": 8, "lr": 0.05, "checkpoint": tmp_path, "resume": True}

    def resumed(epochs):
        with pytest.warns(legato.LegatoWarning, match="has trained mean, which now stay"):
            return legato.train(folder / "model.onnx", folder / "data.npz", epochs=epochs, **flags)

    (expected,) = oracles.on_onnxruntime(released, {"x": data["x"]})
    oracles.assert_close(
        oracles.on_onnxruntime(resumed(3)[0].to_onnx(), {"x": data["x"]}), [expected]
    )
    resumed(4)
    tuned, history = resumed(6)  # from a checkpoint of this version
    assert history.losses[3] == pytest.approx(np.square(expected - data["labels"]).mean(), 1e-5)
    assert history.losses[3:] == sorted(history.losses[3:], reverse=True)
    before, after = stored(released), stored(tuned.to_onnx())
    np.testing.assert_array_equal(after["mean"], before["mean"])
    assert after["out.temperature"] != before["out.temperature"]
    assert (after["first.bias"] != after["second.bias"]).all()


# The data, the flags, and the losses of the release's three epochs and of its `eval` after them.
# It wrote the checkpoint after the first. Today the pictures would go through MobileViT's processor
# and be laid on white or scaled. The texts would be cut and padded on the left, have their
# positions counted from 2, and fall into two classes.
PREPARED_OTHERWISE = {
    "pictures": ("images", {}, [0.59661436, 0.61954081, 0.26487437, 0.16138878]),
    "texts": ("texts.csv", {"head": "classify"}, [1.61170173, 1.08792448, 0.84671545, 0.80340773]),
}


@pytest.fixture(params=PREPARED_OTHERWISE)
def older_run(request, tmp_path):
    if request.param == "texts":
        language.require_tokenizers()
    folder = shutil.copytree(RELEASED / request.param, tmp_path / "run")
    name, flags, losses = PREPARED_OTHERWISE[request.param]

    def train(epochs, resume=True):
        how = flags | {"lr": 0.05, "epochs": epochs, "checkpoint": folder, "resume": resume}
        return legato.train(folder / "model.onnx", folder / name, **how)

    return train, folder / name, losses


def test_a_released_run_goes_on_with_its_own_preparation_and_stores_that(older_run):
    train, data, losses = older_run
    train(2)
    tuned, history = train(3)  # from a checkpoint of this version
    assert [*history.losses, legato.evaluate(tuned, data).loss] == pytest.approx(losses, rel=1e-4)
    language.require_image_processors()
    with pytest.warns(legato.LegatoWarning):
        assert train(1, resume=False)[1].losses != pytest.approx(losses[:1], rel=1e-2)


def test_a_released_run_is_refused_once_its_data_is_edited(older_run):
    train, data, _ = older_run
    if data.is_dir():
        shutil.copy(data / "cold/0.png", data / "warm/0.png")
    else:
        data.write_text(data.read_text().replace("cat dog,", "cat owl,"))
    with pytest.raises(legato.LegatoError, match="from a run with other data"):
        train(2)


def test_a_setting_that_a_released_checkpoint_lacks_is_still_compared(tmp_path):
    shutil.copy(RELEASED / "checkpoint.npz", tmp_path)
    job = RELEASED / "model.onnx", RELEASED / "data.npz"
    flags = {"batch_size": 4, "lr": 0.05, "label_smoothing": 0.1}
    with pytest.raises(legato.LegatoError, match=r"--label-smoothing 0, not 0\.1"):
        legato.train(*job, checkpoint=tmp_path, resume=True, **flags)


def test_steps_that_a_checkpoint_did_not_count_weigh_as_full_batches(tmp_path):
    """As in one that the first release wrote within an epoch."""
    job, flags = (classifier(), samples(14)), {"batch_size": 4, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        legato.train(*job, observer=Interrupter(1), **flags)
    old, entries = header(tmp_path), dict(np.load(tmp_path / "checkpoint.npz"))
    del old["history"]["counts"]
    entries["header"] = np.frombuffer(json.dumps(old).encode(), np.uint8)
    np.savez(tmp_path / "checkpoint.npz", **entries)
    history = legato.train(*job, resume=True, **flags)[1]
    assert history.epochs[0].loss == pytest.approx(np.dot(history.losses, [4, 4, 4, 2]) / 14)


def test_a_damaged_or_newer_checkpoint_is_refused(folder):
    file, newer = folder / "checkpoint.npz", json.dumps(header(folder) | {"version": 2})
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(legato.LegatoError, match="damaged"):
        legato.train(classifier(), samples(8), checkpoint=folder, resume=True)
    np.savez(file, header=np.frombuffer(newer.encode(), np.uint8))
    with pytest.raises(legato.LegatoError, match="version 2"):
        legato.train(classifier(), samples(8), checkpoint=folder, resume=True)


@pytest.mark.parametrize("offset, value", [(6, 255), (8, 1), (8, 64), (10, 99), (10, 8)])
def test_a_checkpoint_with_a_damaged_zip_entry_is_refused(folder, offset, value):
    """The entry's version, its flags of encryption and its method of compression."""
    file = folder / "checkpoint.npz"
    content = bytearray(file.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = value
    file.write_bytes(content)
    with pytest.raises(legato.LegatoError, match="damaged"):
        legato.train(classifier(), samples(8), checkpoint=folder, resume=True)


def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path):
    data = samples(12)
    data["x"][8:] = 3e38  # whose sums overflow
    flags = {"batch_size": 4, "shuffle": False, "checkpoint_seconds": 0}
    with pytest.raises(legato.LegatoError, match=r"NaN at step 3.*holds step 2"):
        legato.train(classifier(), data, checkpoint=tmp_path, **flags)
    assert len(header(tmp_path)["history"]["losses"]) == 2


@pytest.mark.parametrize("form", ["arrays", "columns", "batches"])
@pytest.mark.parametrize("edited", ["labels", "x"])
def test_an_edit_to_any_one_sample_is_other_data(tmp_path, form, edited):
    def given(data):
        if form == "columns":
            return dict(zip("abcd", data["x"].T)) | {"label": data["labels"]}
        return [data] if form == "batches" else data

    data = samples(200)
    legato.train(classifier(), given(data), checkpoint=tmp_path)
    data[edited][1] = (data["labels"][1] + 1) % 3 if edited == "labels" else data["x"][1, ::-1]
    with pytest.raises(legato.LegatoError, match="other data"):
        legato.train(classifier(), given(data), checkpoint=tmp_path, resume=True)
