"""Training under `mpiexec`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import legato
from tests import language
from tests.classifier import classifier, model_of, normal, samples, stored
from tests.commandline import MPIEXEC

needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="there is no mpiexec")
TRAIN = [sys.executable, "-m", "legato", "train", "model.onnx", "--data=data.npz", "-o", "out.onnx"]


def launch(folder, model, data, *arguments):
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", **data)
    command = [MPIEXEC, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)


@needs_mpi
def test_two_ranks_give_the_weights_of_one_also_when_resumed(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        h = MatMul (x, w1)  a = Tanh (h)  kept = Dropout (a)  y = MatMul (kept, w2)
    }"""
    model, data = model_of(text, w1=normal(4, 6), w2=normal(6, 3)), samples(15)
    data["labels"][3] = -100
    flags = ["--batch-size=7", "--lr=0.05", "--validate=data.npz", "--checkpoint=kept", "--resume"]
    for epochs in (1, 3):  # the last batch has one sample, so the second rank has none
        done = launch(
            tmp_path, model, data, "-n", "2", *TRAIN, *flags, f"--epochs={epochs}", "--json"
        )
        assert done.returncode == 0, done.stderr
    assert done.stderr.count("resuming after step 3") == 1
    alone, history = legato.train(model, data, batch_size=7, lr=0.05, epochs=3, validate=data)
    for name, weight in stored(onnx.load(tmp_path / "out.onnx")).items():
        np.testing.assert_allclose(weight, stored(alone.to_onnx())[name], atol=1e-5)
    last = json.loads(done.stdout)["epochs"][-1]
    assert last == pytest.approx(history.to_json()["epochs"][-1], rel=1e-5)


@needs_mpi
def test_running_statistics_are_averaged_over_the_ranks(tmp_path):
    data = samples(8)
    assert launch(tmp_path, classifier(), data, "-n", "2", *TRAIN).returncode == 0
    before, after = stored(classifier()), stored(onnx.load(tmp_path / "out.onnx"))
    expected = 0.9 * before["mean"] + 0.1 * (data["x"] @ before["w1"]).mean(0)
    np.testing.assert_allclose(after["mean"], expected, atol=1e-6)


@needs_mpi
def test_the_failure_of_one_rank_ends_the_job(tmp_path):
    ranks = ["-n", "1", *TRAIN, ":", "-n", "1", *TRAIN, "--data=missing.npz"]
    done = launch(tmp_path, classifier(), samples(8), *ranks)
    assert done.returncode != 0
    assert "rank 1: missing.npz" in done.stderr
    assert not (tmp_path / "out.onnx").exists()


def test_a_launcher_without_mpi4py_is_told_what_to_install(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(legato.LegatoError, match="pip install mpi4py"):
        legato.train(classifier(), samples(8))


@needs_mpi
@pytest.mark.parametrize(
    ("model", "flags"),
    [(language.decoder, {"lora": 2}), (language.encoder, {"head": "embed", "accumulate": 2})],
)
def test_two_ranks_equal_one_on_texts_also_when_started_through_a_port(tmp_path, model, flags):
    source, table = language.save(tmp_path, model()), tmp_path / "data.csv"
    rows = ["red cat,owl", "blue dog green owl red,cat", "owl owl red,dog red", "green,blue"]
    table.write_text("\n".join(["text,positive", *rows, "cat dog cat dog,green"]))
    flags = flags | {"optimizer": "sgd", "lr": 0.1, "batch-size": 3, "epochs": 2}
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    port = ["-pmi-port"] if "MPICH" in mpi_library() else []
    done = launch(tmp_path, model(), {}, *port, "-n", "2", *TRAIN, "--data=data.csv", *words)
    assert done.returncode == 0 and "ranks: 2" in done.stderr, done.stderr
    alone, _ = legato.train(source, table, **{k.replace("-", "_"): v for k, v in flags.items()})
    for name, weight in stored(onnx.load(tmp_path / "out.onnx")).items():
        np.testing.assert_allclose(weight, stored(alone.to_onnx())[name], atol=1e-5)


def mpi_library():
    version = subprocess.run([MPIEXEC, "--version"], capture_output=True, text=True).stdout
    return version.replace("HYDRA", "MPICH")


def test_tasks_of_srun_that_cannot_join_stop_but_a_batch_script_runs(monkeypatch):
    alone = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    monkeypatch.setitem(sys.modules, "mpi4py", alone)
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert len(legato.train(classifier(), samples(8))[1].losses) == 1
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    with pytest.raises(legato.LegatoError, match="--mpi=pmi2"):
        legato.train(classifier(), samples(8))
