"""The benchmarks' models: where they are, inputs for them at any size, and sessions on them."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

MODELS = Path(os.environ.get("LEGATO_MODELS", Path.home() / ".cache" / "legato-models"))
DIGITS = Path(__file__).parents[1] / "samples" / "digits"
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = 2

Feeds = dict[str, np.ndarray]


def model_file(name: str) -> Path:
    return MODELS / name / "model.onnx"


@functools.cache
def _stored_inputs(name: str) -> Feeds:
    return dict(np.load(MODELS / name / "inputs.npz"))


def inputs(name: str, *sizes: int) -> Feeds:
    """The model's stored inputs, repeated or cut to the given leading sizes."""
    arrays = _stored_inputs(name).items()
    return {key: np.resize(array, sizes + array.shape[len(sizes) :]) for key, array in arrays}


def workload(spec: str) -> tuple[str, str, Feeds]:
    """The label, the model's name and the inputs that `MODEL[,BATCH[,LENGTH]]` stands for."""
    name, *sizes = spec.split(",")
    return f"{name} {'×'.join(sizes)}".strip(), name, inputs(name, *map(int, sizes))


def legato_session(model: Any, threads: int = THREADS) -> Any:
    import legato

    return legato.Session(model, threads)


def onnxruntime_session(model: Path | bytes) -> Any:
    """With all its optimizations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(model, options)
