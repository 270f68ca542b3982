"""Narrow operands of a product, as views of the 32-bit words that its microkernel takes."""

import itertools
from dataclasses import replace

import numpy as np

from legato.ir.dtypes import BFLOAT16, FLOAT32
from legato.runtime import recipes
from legato.runtime.kernels import dots
from legato.runtime.planning import formulas, views
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import Axis, Buffer, Factor, NoView, View, coalesced
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, divides

_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)


def in_words(work: Worklist, a: View, b: View, packs_b: bool) -> tuple[View, View]:
    """Operands whose axes end in (row, column). bfloat16 that forms no words becomes float32.

    A B that is to be packed stays narrow, with the elements of each word next to each other.
    """
    count = dots.per_word(a.buffer.dtype)
    try:
        levels = views.levels([a.axes[-1], b.axes[-2]])
    except NoView:
        levels = []
    for chosen in sorted(levels, key=lambda x: (x.strides[0] != 1, x.strides[1] != 1)):
        if not _is_multiple(chosen.size, count):
            continue
        rests = [[(x.size, x.strides[i]) for x in levels if x is not chosen] for i in (0, 1)]
        left = replace(a, axes=(*a.axes[:-1], tuple(rests[0])))
        right = replace(b, axes=(*b.axes[:-2], tuple(rests[1]), b.axes[-1]))
        own = [(chosen.size, stride) for stride in chosen.strides]
        if not _can_group(left, own[0]) or not (packs_b or _can_group(right, own[1])):
            continue
        left, step = _grouped(work, left, own[0])
        right, stride = (right, own[1][1] * count) if packs_b else _grouped(work, right, own[1])
        at = levels.index(chosen)
        by_a = _inserted(left.axes[-1], at, (chosen.size // count, step))
        by_b = _inserted(right.axes[-2], at, (chosen.size // count, stride))
        if packs_b:
            by_b = coalesced([*by_b, (count, own[1][1])])
        return (
            replace(left, axes=(*left.axes[:-1], by_a)),
            replace(right, axes=(*right.axes[:-2], by_b, right.axes[-1])),
        )
    return _widened(work, a), _widened(work, b)


def _widened(work: Worklist, x: View) -> View:
    """The same view of bfloat16 numbers, over a float32 copy of their buffer."""
    assert x.buffer.dtype == BFLOAT16
    if x.buffer.array is not None:
        array = work.shared(recipes.cast, x.buffer.array, FLOAT32)
        if array.strides == tuple(2 * stride for stride in x.buffer.array.strides):
            return replace(x, buffer=View.of(array).buffer)
        return work.copy(formulas.load(x).astype(FLOAT32))
    flat = formulas.load(View.dense(x.buffer, [x.buffer.size]))
    if (key := (x.buffer, FLOAT32)) not in work.copies:
        work.copies[key] = work.copy(flat.astype(FLOAT32))
    return replace(x, buffer=work.copies[key].buffer)


def _inserted(axis: Axis, at: int, factor: Factor) -> Axis:
    return coalesced([*axis[:at], factor, *axis[at:]])


def _can_group(x: View, along: Factor) -> bool:
    """Whether neighbours `along` a factor that `x` lacks can be joined throughout its buffer."""
    count, stride = dots.per_word(x.buffer.dtype), along[1]
    array = x.buffer.array
    if stride < 1 or not _is_multiple(x.buffer.size, count * stride):
        return False
    if array is not None and not array.flags.c_contiguous:
        return False
    if stride != 1 and x.buffer.dtype != BFLOAT16:
        return False
    inner = [f for f in itertools.chain(*x.axes) if not _is_multiple(f[1], count * stride)]
    low, high = views.span(tuple(inner))
    within = 0 if _is_multiple(x.offset, count * stride) else x.offset
    return within + low >= 0 and within + high < stride


def _is_multiple(size: Size, unit: Size) -> bool:
    """Where that cannot be proved, it becomes a guard."""
    return divides(unit, size) or not size % unit


def _grouped(work: Worklist, x: View, along: Factor) -> tuple[View, Size]:
    """`x` in words, and the stride that is left of the factor."""
    buffer, stride = x.buffer, along[1]
    count, word = dots.per_word(buffer.dtype), dots.word(buffer.dtype)
    if stride == 1:
        words = Buffer(word, buffer.size // count, source=buffer, narrow=buffer.dtype)
    else:
        if (key := (buffer, stride)) not in work.copies:
            work.copies[key] = work.copy(_pairs(buffer, stride))
        words = work.copies[key].buffer
        words.narrow = buffer.dtype

    def moved(step: Size) -> Size:
        return step // count if _is_multiple(step, count * stride) else step

    axes = tuple(tuple((size, moved(step)) for size, step in axis) for axis in x.axes)
    return View(words, moved(x.offset), axes), stride


def _pairs(buffer: Buffer, stride: Size) -> Formula:
    """Each bfloat16 in the even runs of `stride` elements, with its match from the next run."""
    runs = View.dense(buffer, [buffer.size // (2 * stride), 2, stride])
    low, high = (
        Formula("BitCast", _UINT16, (formulas.load(runs.narrow(1, i, 1)),)).astype(_UINT32)
        for i in range(2)
    )
    raised = formulas.apply("BitShift.LEFT", high, formulas.constant(16, _UINT32, high.shape))
    return Formula("BitCast", FLOAT32, (formulas.apply("BitwiseXor", low, raised),))
