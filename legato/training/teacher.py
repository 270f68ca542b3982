"""`--teacher`: another model, whose first float output gives the labels of each batch."""

from dataclasses import replace

import numpy as np

from legato.autodiff.logits import last_activation
from legato.autodiff.losses import Labels
from legato.autodiff.operands import logits_for
from legato.autodiff.selection import choose_results
from legato.autodiff.switches import InferenceMode
from legato.data.dataset import Batch
from legato.errors import LegatoError
from legato.inputs.tokens import TokenInputs, Tokens
from legato.ir import Arrays, Module, Output, dims
from legato.training.objective import Goal
from legato.training.programs import PrunedProgram


class Teacher:
    def __init__(
        self, module: Module, goals: list[Goal], threads: int, first_position: int
    ) -> None:
        """It takes the student's tokens, and so numbers them from the same `first_position`."""
        g, self.goals = InferenceMode(module), goals
        graph = g.build()
        (y,) = choose_results(graph, g.named, None).values()
        activation = last_activation(y)
        outputs: list[Output] = []
        for goal in goals:
            is_scored = goal.term.loss.applies and y.rank == goal.y.rank
            scores = logits_for(goal.term, activation) if activation and is_scored else y
            theirs, ours = scores.shape[1:], goal.y.shape[1:]
            if len(theirs) != len(ours) or False in map(dims.equal, theirs, ours):
                shapes = f"{dims.show(scores.shape)}, and the model's {dims.show(goal.y.shape)}"
                raise LegatoError(f"the teacher's output has the shape {shapes}")
            outputs.append(Output(f"target {len(outputs)}", scores))
        self._run = PrunedProgram(replace(module, graph=g.finish(outputs, graph)), threads)
        self._inputs = [x for x in self._run.inputs.values() if x.default is None]
        self._tokens = TokenInputs(replace(graph, inputs=self._inputs), first_position)

    def labels(self, batch: Batch) -> Arrays:
        labels = {}
        for goal, scores in zip(self.goals, self._run(self._feeds(batch))):
            assert goal.labels is not None
            values = scores.astype(goal.labels.dtype, copy=False)
            if goal.term.axis is not None:
                values = np.exp(values - values.max(goal.term.axis, keepdims=True))
                values /= values.sum(goal.term.axis, keepdims=True)
                if batch.tokens is not None and values.shape[:-1] == batch.tokens.mask.shape:
                    values[~_scored_places(batch.tokens)] = 0
            elif goal.term.loss.labels is Labels.PROBABILITIES:
                values = (1 + np.tanh(values / 2)) / 2
            labels[str(goal.labels.name)] = values
        return labels

    def _feeds(self, batch: Batch) -> Arrays:
        """By role for a text, else by name, or the student's only input."""
        feeds, tokens = dict(batch.feeds), self._tokens
        if batch.tokens is not None and tokens.ids is not None:
            prompt = batch.tokens._replace(past_mask=None)  # the student's cache is of no use to it
            feeds |= tokens.filled(prompt, [tokens.ids, *tokens.roles])
        elif len(feeds) == len(self._inputs) == 1:
            feeds = dict(zip((str(x.name) for x in self._inputs), feeds.values()))
        if missing := [x.name for x in self._inputs if x.name not in feeds]:
            raise LegatoError(f"the teacher's input '{missing[0]}' is none of the model's")
        return feeds


def _scored_places(tokens: Tokens) -> np.ndarray:
    """In a chat, those that predict a token of an answer."""
    if tokens.taught is None:
        return tokens.mask
    return np.pad(tokens.taught[:, 1:], ((0, 0), (0, 1)))
