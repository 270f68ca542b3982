"""A run before its first step: what is trained, at which rates, and for how many steps."""

import dataclasses
import math
from typing import NamedTuple

from legato.autodiff.parts import Part
from legato.autodiff.step import StepGraph
from legato.autodiff.switches import folded_norms, is_switched_on
from legato.data.opening import Source
from legato.errors import LegatoError, warn
from legato.ir import Arrays
from legato.progress import Progress
from legato.training.dry_run import DryRun
from legato.training.filling import Filling, batch_sizes
from legato.training.job import Job
from legato.training.options import (
    LEARNING_RATE,
    PRETRAINED_RATE,
    Adaptation,
    Rates,
    RunOptions,
    read_rates,
)
from legato.training.steppers import Stepper, SummingStepper
from legato.training.trainee import Trainee, is_head
from legato.training.world import World


class ChosenRates(NamedTuple):
    values: dict[str, float]  # by the input of the step graph that takes each
    groups: dict[str, str]  # that input for each weight, unless it is `lr`
    by_glob: list[str]


def choose_rates(given: Rates, trainee: Trainee, job: Job, how: Adaptation) -> ChosenRates:
    """Those of `--lr`, or the defaults. Of two globs that match a weight, the later counts."""
    plain, by_glob = read_rates(given)
    head = [name for name in trainee.trained if how.head and is_head(name)]
    is_pretrained = how.head is not None or job.data.first.longest is not None
    is_gentle = is_pretrained and not how.lora and len(head) < len(trainee.trained)
    if plain is None and is_gentle and job.options.optimizer != "sgd":
        plain, by_glob = PRETRAINED_RATE, ({"head.*": LEARNING_RATE} if head else {}) | by_glob
    values, groups = {"lr": LEARNING_RATE if plain is None else plain}, dict[str, str]()
    for number, (glob, rate) in enumerate(by_glob.items(), 1):
        values[f"lr_{number}"] = rate
        groups |= dict.fromkeys(trainee.matching("--lr", glob), f"lr_{number}")
    return ChosenRates(values, groups, [f"{glob}={rate}" for glob, rate in by_glob.items()])


class Run:
    """Making one checks everything that can be checked before the first step."""

    def __init__(
        self,
        job: Job,
        held_out: Source | None,
        how: Adaptation,
        options: RunOptions,
        world: World,
        earlier: Arrays,
    ) -> None:
        if held_out is None and (options.keep_best or options.patience):
            raise LegatoError("--keep-best and --patience need --validate")
        self.job, self.how, self.options, self.world = job, how, options, world
        self.held_out = None if held_out is None else job.held_out(held_out)
        self.batch = job.batch_size(options.batch_size, world.size)
        self.steps_per_epoch = math.ceil(job.data.batch_count(self.batch) / options.accumulate)
        self.steps = self.steps_per_epoch * options.epochs
        self.trainee = Trainee(job.model, job.objective.results, job.options, how, earlier)
        self.rates = choose_rates(options.lr, self.trainee, job, how)

        in_parts = world.size > 1 or options.accumulate > 1
        self.filling = Filling(self.trainee.working, job, job.data, self.batch, in_parts)
        self.filling.require_exact(in_parts)
        if self.held_out is not None and (fixed := job.data.first.fixed_batch):
            Filling(job.model.module, job, self.held_out, fixed).require_exact()
        self._require_several_values()
        step = self._step_graph(in_parts)
        self.stepper = (
            SummingStepper(step, job.threads, world) if in_parts else Stepper(step, job.threads)
        )
        self._warn_of_statistics()
        if node := next(filter(is_switched_on, job.model.graph.walk()), None):
            found = f"{node.label} was exported in training mode, which the tuned file keeps"
            warn(f"{found}; `legato convert --inference` switches it off")
        self.plan = self._plan()

    def _step_graph(self, in_parts: bool) -> StepGraph:
        terms = [goal.term for goal in self.job.objective.goals]
        settled = dataclasses.replace(
            self.job.options, wrt=list(self.trainee.trained), freeze=None, loss=terms
        )
        part = Part(is_placed=in_parts, is_shared=in_parts, fixed=self.filling.fixed)
        step = StepGraph(self.filling.module, settled, part)
        if not step.gradients:
            raise LegatoError("none of the chosen weights can influence the loss")
        if bare := [x.name for x in (*step.variables.values(), *step.next) if x.default is None]:
            raise LegatoError(f"the input '{bare[0]}' has no stored value, so it cannot be trained")
        step.outputs, step.rates = step.outputs[-1:], self.rates.groups  # the loss alone
        return step

    def _require_several_values(self) -> None:
        """Training mode sees to that itself, but `--no-training` leaves a file's own mode."""
        sizes = batch_sizes(self.job.data, self.batch)
        if self.job.options.training or min(sizes) >= 2 * self.world.size:
            return
        for node in self.job.model.graph.walk():
            is_on = node.op == "BatchNormalization" and is_switched_on(node)
            if is_on and set(node.inputs[0].shape[2:]) <= {1}:
                found = f"the batch normalization of {node.label} would see one value a channel"
                raise LegatoError(f"{found}; leave out --no-training, or change --batch-size")

    def _warn_of_statistics(self) -> None:
        layers = (node for node in self.job.model.graph.nodes if node.op == "BatchNormalization")
        moving = sum(
            node.inputs[3].name in self.stepper.state
            and node.inputs[1].behind({"Identity", "Cast"}).name not in self.trainee.trained
            for node in layers
        )
        if moving:
            what = f"{moving} frozen batch normalization{'s' * (moving > 1)}"
            remedy = "--freeze-statistics keeps them"
            warn(f"the running statistics of {what} will change, and so the features; {remedy}")

    def _plan(self) -> DryRun:
        picked = next(self.job.data.batches(self.batch))
        mine = picked.samples[: picked.data.fixed_batch]
        feeds, labels, _ = self.job.batch(picked.data, mine)
        shapes = {name: array.shape for name, array in (feeds | labels).items()}
        trainee, description = self.trainee, self.job.objective.description
        return DryRun(description, self.job.data.count, shapes, trainee.trained, trainee.frozen)

    def announce(self, progress: Progress) -> None:
        job, plan = self.job, self.plan
        accumulate, ranks = self.options.accumulate, self.world.size
        rates = ", ".join([f"{self.rates.values['lr']:g}", *self.rates.by_glob])
        notes = [
            *job.notes,
            f"loss: {plan.objective}",
            f"trained: {plan.summary(plan.trained)}",
            *(f"frozen: {summary}" for summary in plan.frozen_summaries()),
            f"training with {job.options.optimizer}, at the rate {rates}",
            f"samples: {job.data.count:,}, steps: {self.steps:,}, batch size: {self.batch}"
            + (f" x {accumulate}" if accumulate > 1 else "")
            + (f", ranks: {ranks}, threads each" if ranks > 1 else ", threads")
            + f": {job.threads}",
        ]
        if job.options.training and not job.options.freeze_statistics:
            notes += filter(None, [folded_norms(job.model.module)])
        if job.data.first.fixed_batch is not None:
            notes.append(job.fixed_batch())
        if job.objective.needs_whole_batches and accumulate < ranks:
            notes.append(f"each rank takes whole batches of pairs; --accumulate {ranks} uses all")
        for note in notes:
            progress.note(note)
