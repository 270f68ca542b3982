"""Checkpoints: one .npz in a folder, replaced atomically. `docs/training.md` gives the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from legato.errors import LegatoError
from legato.frontends.arrays import Arrays
from legato.frontends.atomic import atomic_write
from legato.training.history import History

FORMAT, VERSION = "legato-checkpoint", 1
NAME = "checkpoint.npz"
_DIGESTS = {
    "model": "another model",
    "data": "other data",
    "teacher": "another teacher",
    "validate": "other validation data",
}


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """The first setting that differs, in words."""
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            if key in _DIGESTS:
                return _DIGESTS[key]
            return f"--{key.replace('_', '-')} {theirs.get(key)}, not {ours.get(key)}"
    return None


class Checkpoint:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = folder / NAME, settings
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for draft in folder.glob(f".{NAME}.*.tmp"):  # left by a kill during a write
                draft.unlink()
        except OSError as error:
            raise LegatoError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None

    def save(self, state: Arrays, history: History) -> None:
        header = {
            "format": FORMAT,
            "version": VERSION,
            "settings": self.settings,
            "tensors": [[name, array.dtype.name, array.shape] for name, array in state.items()],
            "history": history.to_json() | {"counts": history.counts},
        }
        arrays: dict[str, Any] = {f"tensor_{i}": _bytes(a) for i, a in enumerate(state.values())}
        with atomic_write(self.path) as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)

    def restore(self, state: Arrays) -> History:
        """Fill `state` in place. What an earlier release did not train stays as it starts."""
        try:
            with self.path.open("rb") as file, np.load(file) as archive:
                header = json.loads(archive["header"].tobytes())
                self._check(header)
                for index, (name, dtype, shape) in enumerate(header["tensors"]):
                    if name in state:  # it may be a half of which this run trains a float32 copy
                        stored = archive[f"tensor_{index}"].view(dtype).reshape(shape)
                        state[name][...] = stored.reshape(state[name].shape)
                return History.from_json(header["history"])
        except (LegatoError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy raise many kinds on damaged bytes
            raise LegatoError(f"{self.path} is damaged; delete it to start again") from error

    def _check(self, header: dict[str, Any]) -> None:
        if (header["format"], header["version"]) != (FORMAT, VERSION):
            found = f"{self.path} has format version {header['version']}"
            raise LegatoError(f"{found}, and this Legato reads version {VERSION}")
        if other := difference(self.settings, header["settings"]):
            remedy = "repeat the first command, or leave out --resume to start again"
            raise LegatoError(f"{self.path} is from a run with {other}; {remedy}")


def _bytes(array: np.ndarray) -> np.ndarray:
    """A view. NumPy's format has no bfloat16."""
    return array.reshape(-1).view(np.uint8)
