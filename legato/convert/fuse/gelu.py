"""Gelu, where an exporter has spelled it out."""

import math

from legato.convert.fuse.arithmetic import polynomial, product
from legato.convert.fuse.fuser import FLOAT, Fuser, fusion
from legato.ir import Tensor
from legato.ir.match import Match, op

_X = FLOAT.named("x")
_SLOPE = math.sqrt(2 / math.pi)
_ERF = op("Erf", polynomial("x", 0, math.sqrt(0.5)))
_TANH = op("Tanh", polynomial("x", 0, _SLOPE, 0, 0.044715 * _SLOPE))


@fusion(product(0.5, _X, 1 + _ERF), needs="Gelu")
def exact_gelu(g: Fuser, found: Match) -> Tensor:
    return g.op("Gelu", found["x"], approximate="none")


@fusion(product(0.5, _X, 1 + _TANH), needs="Gelu")
def tanh_gelu(g: Fuser, found: Match) -> Tensor:
    return g.op("Gelu", found["x"], approximate="tanh")
