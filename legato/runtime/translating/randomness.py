"""Random draws, as a formula: SplitMix64's mixing of a key and each element's position.

A node's key moves on each time that it runs. So a seeded node has a stream of its own, which goes
on from run to run, and its numbers do not depend on the threads.
"""

import numpy as np

from legato.ir import Node, dtypes
from legato.runtime import recipes
from legato.runtime.codegen import Call, kernel
from legato.runtime.kernels.streams import WORD, advance
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import ALONE, Access, Task
from legato.runtime.planning.views import View
from legato.runtime.translating.translator import Translator, translation

_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # a shift and a factor


@translation("RandomUniformLike")
def uniform(translator: Translator, node: Node) -> Formula:
    work, y = translator.work, node.output
    stream = work.shared(recipes.random_stream, node.origin, node.attrs.get("seed"))
    key = View.new(WORD, ())
    call = Call(kernel(advance), [stream, key.place, y.size])
    task = Task(
        kind="key", origin=work.origin, reads=[], write=Access(key.buffer), bands=1, work=0,
        calls=lambda _: [call], sharing=ALONE,
    )  # fmt: skip
    work.add(task)

    def apply(op: str, x: Formula, number: float) -> Formula:
        return formulas.apply(op, x, formulas.constant(number, x.dtype, y.shape))

    positions = formulas.load(View.counting(y.shape)).astype(WORD)
    keyed = formulas.apply("Add", positions, formulas.load(key.expand(y.shape)))
    bits = apply("Mul", keyed, _GOLDEN)
    for shift, factor in _ROUNDS:
        mixed = formulas.apply("BitwiseXor", bits, apply("BitShift.RIGHT", bits, shift))
        bits = apply("Mul", mixed, factor)
    real = dtypes.accumulator(y.dtype)
    digits = np.finfo(real).nmant + 1
    whole = apply("BitShift.RIGHT", bits, 8 * WORD.itemsize - digits)
    low, high = node.attrs.get("low", 0.0), node.attrs.get("high", 1.0)
    drawn = apply("Mul", whole.astype(np.dtype(f"i{real.itemsize}")).astype(real), 2.0**-digits)
    drawn = apply("Add", apply("Mul", drawn, high - low), low).astype(y.dtype)
    least, bound = (formulas.constant(n, y.dtype, y.shape) for n in (low, high))
    is_below = Formula("Less", dtypes.BOOL, (drawn, bound))  # rounding may reach the bound
    return formulas.load(work.store(formulas.apply("Where", is_below, drawn, least)))
