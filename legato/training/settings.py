"""What a run's weights depend on, but for the order of sums. Checkpoints and ranks compare it."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from legato.autodiff.options import listed
from legato.editing import weights
from legato.training.run import Run

Settings = dict[str, Any]

_STEP = (
    "optimizer", "momentum", "weight_decay", "clip_norm", "training", "seed", "precision",
    "class_weights", "label_smoothing", "freeze_statistics",
)  # fmt: skip
_RUN = ("accumulate", "warmup", "schedule", "shuffle", "keep_best")
_DIGESTS = {
    "model": "another model",
    "data": "other data",
    "teacher": "another teacher",
    "validate": "other validation data",
}


def of_run(run: Run) -> Settings:
    """The flags and the digests of the files, in the types that JSON reads back."""
    job, step, options, rates = run.job, run.job.options, run.options, run.rates
    terms = [goal.term for goal in job.objective.goals]
    found = asdict(run.how)
    found |= {key: getattr(step, key) for key in _STEP}
    found |= {key: getattr(options, key) for key in _RUN}
    found |= {
        "model": weights.fingerprint(job.source),
        "data": job.data.fingerprint(),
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
    return json.loads(json.dumps(found, default=lambda value: np.asarray(value).tolist()))


def difference(ours: Settings, theirs: Settings) -> str | None:
    """The first setting that differs, in words."""
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            flag = key.replace("_", "-")
            return _DIGESTS.get(key, f"--{flag} {theirs.get(key)}, not {ours.get(key)}")
    return None
