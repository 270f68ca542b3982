"""Checkpoints: one .npz in a folder, replaced atomically. `docs/training.md` gives the format."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from legato.autodiff.options import listed
from legato.editing import weights
from legato.errors import LegatoError, warn
from legato.frontends.atomic import atomic_write
from legato.frontends.ledger import require_unread
from legato.ir import Arrays
from legato.progress import Progress
from legato.training.history import Epoch, History
from legato.training.job import Outset
from legato.training.run import Run
from legato.training.trainee import Trainee

FORMAT, VERSION = "legato-checkpoint", 1
NAME = "checkpoint.npz"
# What a run did whose checkpoint does not have the setting. Any other that it lacks was None.
_IMPLIED = {
    "precision": "float32",
    "label_smoothing": 0,
    "freeze_statistics": False,
    "pool": "mean",
    "keep_best": False,
    "preprocessing": 1,
}
# What a checkpoint that lacks it cannot be compared in.
_UNRECORDED = ("contents", "validate_contents", "began")
# The names of a weight's tensors in the state: a prefix, the weight's own name, and a suffix.
_OF_WEIGHT = re.compile(r"^(best:)?(.+?)((?:\.lora_[AB])?(?:_exp_avg|_exp_avg_sq|_momentum)?)$")
Settings = dict[str, Any]

_STEP = (
    "optimizer", "momentum", "weight_decay", "clip_norm", "training", "seed", "precision",
    "class_weights", "label_smoothing", "freeze_statistics",
)  # fmt: skip
_RUN = ("accumulate", "warmup", "schedule", "shuffle", "keep_best")
_DIGESTS = {
    "model": "another model",
    "data": "other data",
    "contents": "other data",
    "teacher": "another teacher",
    "validate": "other validation data",
    "validate_contents": "other validation data",
}


class Checkpoint:
    def __init__(self, folder: Path, settings: Settings, trainee: Trainee) -> None:
        self.path, self.settings, self.trainee = folder / NAME, settings, trainee
        self.step, self.saved_at = 0, time.monotonic()  # of what the file holds of this run
        require_unread(self.path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for draft in folder.glob(f".{NAME}.*.tmp"):  # left by a kill during a write
                draft.unlink()
        except OSError as error:
            raise LegatoError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None

    def save(self, state: Arrays, history: History) -> None:
        state = self.trainee.inherited | state
        header = {
            "format": FORMAT,
            "version": VERSION,
            "settings": self.settings,
            "tensors": [[name, array.dtype.name, array.shape] for name, array in state.items()],
            "inherited": list(self.trainee.inherited),
            "history": history.to_json() | {"counts": history.counts},
        }
        as_bytes = (a.reshape(-1).view(np.uint8) for a in state.values())  # .npy has no bfloat16
        arrays: dict[str, Any] = {f"tensor_{i}": array for i, array in enumerate(as_bytes)}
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
        with _opened(self.path) as (header, archive):
            header = self._migrated(header, state)
            if other := difference(self.settings, header["settings"]):
                remedy = "repeat the first command, or leave out --resume to start again"
                raise LegatoError(f"{self.path} is from a run with {other}; {remedy}")
            for name, (entry, dtype) in header["tensors"].items():
                state[name][...] = archive[entry].view(dtype).reshape(state[name].shape)
            return header["history"]

    def _migrated(self, header: dict[str, Any], state: Arrays) -> dict[str, Any]:
        """The header of any release, with all that this one expects. Nothing else knows of them.

        The first release recorded fewer settings, and weighed the steps of an epoch alike. It
        also trained other tensors, and halves as they are. So `tensors` gives the entry and the
        stored dtype of those that `state` has, and the rest of `state` stays as it starts.
        Weights that were trained as one array each go on from that array's state.
        """
        unknown = {key: self.settings.get(key) for key in _UNRECORDED}
        settings, history = _IMPLIED | unknown | header["settings"], header["history"]
        counts = history.get("counts", [])
        in_past_epochs = history["epochs"][-1]["steps"] if history["epochs"] else 0
        uncounted = len(history["losses"]) - in_past_epochs - len(counts)
        counts = [settings["batch_size"] * settings["accumulate"]] * uncounted + counts
        entries = {
            name: (f"tensor_{index}", dtype)
            for index, (name, dtype, _) in enumerate(header["tensors"])
        }
        merged = {name: _OF_WEIGHT.sub(self._for_original, name) for name in state}
        found = {name: entries.get(name, entries.get(merged[name])) for name in state}
        tensors = {name: entry for name, entry in found.items() if entry}
        epochs = [Epoch(**entry) for entry in history["epochs"]]
        history = History(history["objective"], history["losses"], epochs, counts)
        return {"settings": settings, "history": history, "tensors": tensors}

    def _for_original(self, name: re.Match[str]) -> str:
        best, weight, part = name.groups("")
        return best + self.trainee.originals.get(weight, weight) + part


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """The header and the archive."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            header = json.loads(archive["header"].tobytes())
            if (header["format"], header["version"]) != (FORMAT, VERSION):
                found = f"{path} has format version {header['version']}"
                raise LegatoError(f"{found}, and this Legato reads version {VERSION}")
            yield header, archive
    except (LegatoError, MemoryError):
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds on damaged bytes
        raise LegatoError(f"{path} is damaged; delete it to start again") from error


class Earlier(NamedTuple):
    """What a run must know of its checkpoint before it can be set up."""

    weights: Arrays  # that this version may not choose; releases did not mark them
    outset: Outset


def read_earlier(folder: Path | None) -> Earlier:
    if folder is None or not (folder / NAME).exists():
        return Earlier({}, Outset())
    with _opened(folder / NAME) as (header, archive):
        weights = [name for name, _, _ in header["tensors"] if _OF_WEIGHT.sub(r"\2", name) == name]
        wanted = set(header.get("inherited", weights))
        arrays = {
            name: archive[f"tensor_{index}"].view(dtype).reshape(shape)
            for index, (name, dtype, shape) in enumerate(header["tensors"])
            if name in wanted
        }
        settings = _IMPLIED | header["settings"]
        began = datetime.fromisoformat(settings["began"]) if "began" in settings else datetime.now()
        return Earlier(arrays, Outset(settings["preprocessing"], began))


def settings_of(run: Run) -> Settings:
    """What the weights depend on, but for the order of sums, in the types that JSON reads back."""
    job, step, options, rates = run.job, run.job.options, run.options, run.rates
    terms = [goal.term for goal in job.objective.goals]
    found = asdict(run.how)
    found |= {key: getattr(step, key) for key in _STEP}
    found |= {key: getattr(options, key) for key in _RUN}
    found |= {
        "model": weights.fingerprint(job.source),
        "data": job.data.fingerprint(),
        "contents": job.data.contents(),
        "preprocessing": job.outset.preprocessing_version,
        "began": job.outset.time.isoformat(),
        "wrt": listed(step.wrt),
        "freeze": listed(step.freeze),
        "of": [name for term in terms for name in term.of or listed(step.of)],
        "loss": " + ".join(term.fingerprint() for term in terms),
        "class_axis": terms[0].axis if len(terms) == 1 else [term.axis for term in terms],
        "lr": [rates.values["lr"], *rates.by_glob] if rates.by_glob else rates.values["lr"],
        "batch_size": run.batch,
    }
    if options.schedule != "constant":
        found["epochs"] = options.epochs
    if job.teacher_module is not None:
        found["teacher"] = weights.fingerprint(job.teacher_module)
    if run.held_out is not None and options.keep_best:
        found["validate"] = run.held_out.fingerprint()
        found["validate_contents"] = run.held_out.contents()
    return json.loads(json.dumps(found, default=lambda value: np.asarray(value).tolist()))


def difference(ours: Settings, theirs: Settings) -> str | None:
    """The first setting that differs, in words."""
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            flag = key.replace("_", "-")
            return _DIGESTS.get(key, f"--{flag} {theirs.get(key)}, not {ours.get(key)}")
    return None
