"""What a run's weights depend on, but for the order of sums. Checkpoints and ranks compare it."""

import json
from typing import Any

import numpy as np

from legato.autodiff.options import StepOptions, listed
from legato.editing import weights
from legato.training.job import Job
from legato.training.options import Adaptation, RunOptions
from legato.training.rates import ChosenRates

_STEP = ("optimizer", "momentum", "weight_decay", "clip_norm", "training", "seed")
_RUN = ("accumulate", "warmup", "schedule", "shuffle")
# These count only where they are not the default, since the first checkpoints lack them.
_LATER: dict[type, tuple[str, ...]] = {
    StepOptions: ("precision", "class_weights", "label_smoothing", "freeze_statistics"),
    Adaptation: ("head", "features", "pool", "lora", "lora_alpha"),
    RunOptions: ("keep_best",),
}


def of_run(
    job: Job, how: Adaptation, options: RunOptions, rates: ChosenRates, batch: int
) -> dict[str, Any]:
    terms, step = [goal.term for goal in job.objective.goals], job.options
    found: dict[str, Any] = {
        key: value
        for given in (step, how, options)
        for key in _LATER[type(given)]
        if np.any((value := getattr(given, key)) != getattr(type(given), key))
    }
    found |= {
        "model": weights.fingerprint(job.source),
        "data": job.data.fingerprint(),
        "wrt": listed(step.wrt),
        "freeze": listed(step.freeze),
        "of": [name for term in terms for name in term.of or listed(step.of)],
        "loss": " + ".join(term.fingerprint() for term in terms),
        "class_axis": terms[0].axis if len(terms) == 1 else [term.axis for term in terms],
        "lr": [rates.values["lr"], *rates.by_glob] if rates.by_glob else rates.values["lr"],
        "batch_size": batch,
    }
    found |= {key: getattr(step, key) for key in _STEP}
    found |= {key: getattr(options, key) for key in _RUN}
    if options.schedule != "constant":
        found["epochs"] = options.epochs
    if job.teacher_module is not None:
        found["teacher"] = weights.fingerprint(job.teacher_module)
    return json.loads(json.dumps(found, default=lambda value: np.asarray(value).tolist()))
