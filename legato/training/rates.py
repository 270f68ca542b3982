"""The learning rate of each trained weight."""

from typing import NamedTuple

from legato.training.job import Job
from legato.training.options import LEARNING_RATE, PRETRAINED_RATE, Adaptation, Rates, read_rates
from legato.training.trainee import Trainee


class ChosenRates(NamedTuple):
    values: dict[str, float]  # by the input of the step graph that takes each
    groups: dict[str, str]  # that input for each weight, unless it is `lr`
    by_glob: list[str]

    @property
    def description(self) -> str:
        return ", ".join([f"{self.values['lr']:g}", *self.by_glob])


def choose_rates(given: Rates, trainee: Trainee, job: Job, how: Adaptation) -> ChosenRates:
    """Those of `--lr`, or the defaults. Of two globs that match a weight, the later counts."""
    plain, by_glob = read_rates(given)
    head = [name for name in trainee.trained if how.head and name.startswith("head.")]
    is_pretrained = how.head is not None or job.data.first.longest is not None
    is_gentle = is_pretrained and not how.lora and len(head) < len(trainee.trained)
    if plain is None and is_gentle and job.options.optimizer != "sgd":
        plain, by_glob = PRETRAINED_RATE, ({"head.*": LEARNING_RATE} if head else {}) | by_glob
    values, groups = {"lr": LEARNING_RATE if plain is None else plain}, dict[str, str]()
    for number, (glob, rate) in enumerate(by_glob.items(), 1):
        values[f"lr_{number}"] = rate
        groups |= dict.fromkeys(trainee.matching("--lr", glob), f"lr_{number}")
    return ChosenRates(values, groups, [f"{glob}={rate}" for glob, rate in by_glob.items()])
