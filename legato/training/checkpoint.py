"""Checkpoints: one .npz in a folder, replaced atomically. `docs/training.md` gives the format."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from legato.errors import LegatoError, warn
from legato.frontends.arrays import Arrays
from legato.frontends.atomic import atomic_write
from legato.progress import Progress
from legato.training.history import History
from legato.training.settings import Settings, difference

FORMAT, VERSION = "legato-checkpoint", 1
NAME = "checkpoint.npz"
# What a run did whose checkpoint does not have the setting. Any other that it lacks was None.
_IMPLIED = {
    "precision": "float32",
    "label_smoothing": 0,
    "freeze_statistics": False,
    "pool": "mean",
    "keep_best": False,
}


class Checkpoint:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.path, self.settings = folder / NAME, settings
        self.step, self.saved_at = 0, time.monotonic()  # of what the file holds of this run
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
        self.step, self.saved_at = history.steps, time.monotonic()

    def begin(self, state: Arrays, fresh: History, resume: bool, progress: Progress) -> History:
        """The history to go on from. To resume, it fills `state` in place."""
        if resume and self.path.exists():
            history = self._restore(state)
            self.step, self.saved_at = history.steps, time.monotonic()
            return history
        if resume:
            folder = self.path.parent
            progress.note(f"there is no checkpoint in {folder}; starting from the beginning")
        elif self.path.exists():
            warn(f"{self.path} will be replaced; --resume would continue from it")
        return fresh

    def _restore(self, state: Arrays) -> History:
        try:
            with self.path.open("rb") as file, np.load(file) as archive:
                header = self._migrated(json.loads(archive["header"].tobytes()), state)
                if other := difference(self.settings, header["settings"]):
                    remedy = "repeat the first command, or leave out --resume to start again"
                    raise LegatoError(f"{self.path} is from a run with {other}; {remedy}")
                for name, (entry, dtype) in header["tensors"].items():
                    state[name][...] = archive[entry].view(dtype).reshape(state[name].shape)
                return History.from_json(header["history"])
        except (LegatoError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy raise many kinds on damaged bytes
            raise LegatoError(f"{self.path} is damaged; delete it to start again") from error

    def _migrated(self, header: dict[str, Any], state: Arrays) -> dict[str, Any]:
        """The header of any release, with all that this one expects. Nothing else knows of them.

        The first release recorded fewer settings, and weighed the steps of an epoch alike. It
        also trained other tensors, and halves as they are. So `tensors` gives the entry and the
        stored dtype of those that `state` has, and the rest of `state` stays as it starts.
        """
        if (header["format"], header["version"]) != (FORMAT, VERSION):
            found = f"{self.path} has format version {header['version']}"
            raise LegatoError(f"{found}, and this Legato reads version {VERSION}")
        settings, history = _IMPLIED | header["settings"], header["history"]
        counts = history.get("counts", [])
        in_past_epochs = history["epochs"][-1]["steps"] if history["epochs"] else 0
        uncounted = len(history["losses"]) - in_past_epochs - len(counts)
        counts = [settings["batch_size"] * settings["accumulate"]] * uncounted + counts
        tensors = {
            name: (f"tensor_{index}", dtype)
            for index, (name, dtype, _) in enumerate(header["tensors"])
            if name in state
        }
        return {"settings": settings, "history": history | {"counts": counts}, "tensors": tensors}


def _bytes(array: np.ndarray) -> np.ndarray:
    """A view. NumPy's format has no bfloat16."""
    return array.reshape(-1).view(np.uint8)
