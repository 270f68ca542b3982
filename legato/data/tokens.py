"""The inputs of a language model, for `training/heads.py`."""

from collections.abc import Sequence

from legato.inputs import tokens
from legato.ir import Graph, Tensor


def TokenInputs(graph: Graph, inputs: Sequence[Tensor]) -> tokens.TokenInputs:
    return tokens.TokenInputs(graph)
