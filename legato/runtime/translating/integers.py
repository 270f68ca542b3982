"""Products of bytes with exact 32-bit sums."""

import operator
from collections.abc import Sequence

import numpy as np

from legato.ir import Node, Window
from legato.runtime import recipes
from legato.runtime.kernels import dots
from legato.runtime.ops import byte_winograd, convolution, planes, products
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.views import Buffer, View
from legato.runtime.planning.worklist import Worklist, is_by_planes
from legato.runtime.sizes import Size, ceil_div, divides
from legato.runtime.translating.translator import Translator, translation

MATMUL, CONV = "legato::ByteMatMul", "legato::ByteConv"
_PER_WORD = dots.per_word(dots.LEFT_BYTES)
_UINT8, _UINT32 = np.dtype(np.uint8), np.dtype(np.uint32)


@translation(MATMUL)
def matmul(translator: Translator, node: Node) -> Formula:
    (a, b), work = node.inputs, translator.work
    extra, order = -b.numpy().shape[0] % _PER_WORD, range(a.rank)
    left = None if extra else translator.stored(a)
    if left is None or not _is_in_words(left, a.rank - 1):
        left = work.pad(translator[a], [0], [extra], formulas.constant(0, a.dtype, ()), order)
    product = products.matmul(work, left, _weights(work, b.numpy(), 0, extra))
    return product.moved(lambda view: view.reshape(node.output.shape))


@translation(CONV)
def conv(translator: Translator, node: Node) -> Formula:
    """The third input is what the border holds."""
    (x, w, zero), work = node.inputs, translator.work
    window, groups = Window.for_conv(x.shape[2:], w.shape[2:], **node.attrs), node.attrs["group"]
    array, fill = w.numpy(), translator.stored(zero).reshape(())
    if groups == 1 and (chosen := byte_winograd.choose(work, translator[x], array, window)):
        image = _channels_last(translator, node, Window.of(window.kernel), 0).reshape(x.shape)
        return byte_winograd.convolve(work, chosen, image, array, window, fill)
    shape = (groups, w.shape[0] // groups, *w.shape[1:])
    source = convolution.grouped(work, translator[x], 1, groups)
    if convolution.keeps_its_planes(source, shape) and planes.fits(source, window):
        widened = View.of(work.shared(_widened, array)).reshape(shape)
        return convolution.by_planes(work, source, widened, window, fill)
    extra = 0 if convolution.is_folded(*shape[:2]) else -array.shape[1] % _PER_WORD
    padded = _channels_last(translator, node, window, extra)
    filters = _weights(work, array, 1, extra)
    filters = filters.reshape((*shape[:2], *filters.shape[1:]))
    counts: tuple[Size, ...] = window.output(x.shape[2:])
    return convolution.correlate(work, padded, filters, window, counts, None)


def _channels_last(translator: Translator, node: Node, window: Window, extra: int) -> View:
    """A convolution's input by groups, with the window's border and some `extra` channels."""
    (x, w, zero), work, groups = node.inputs, translator.work, node.attrs["group"]
    before, after = (0, *window.before), (extra, *convolution.border_after(window, x.shape[2:]))
    is_folded, spatial = convolution.is_folded(groups, w.shape[0] // groups), range(3, x.rank + 1)
    if all(n == 0 for n in (*before, *after)):
        translator.stored(x)
        view = work.plain(convolution.grouped(work, translator[x], 1, groups), spatial)
        if is_folded or _is_in_words(view, 2):
            return view
    fill = formulas.load(translator.stored(zero).reshape(()))
    source = convolution.grouped(work, translator[x], 1, groups)
    fills_words = not is_folded and (w.shape[1] < _PER_WORD or w.shape[1] % _PER_WORD == 0)
    if fills_words and is_by_planes(translator[x]):
        return _turned_in_words(work, source, before[1:], after[1:], fill)
    return work.pad(source, before, after, fill, (0, *spatial, 1, 2))


def _turned_in_words(
    work: Worklist, x: Formula, before: Sequence[Size], after: Sequence[Size], fill: Formula
) -> View:
    """Planes `(batch, group, channel, ...)` with a border, and with the channels last.

    Bytes would be moved one by one, so vectors along the rows join four planes into words first.
    """
    count, order = ceil_div(x.shape[2], _PER_WORD), (0, *range(3, len(x.shape)), 1, 2)
    parts = [
        work.move(x, operator.methodcaller("narrow", 2, first, count, _PER_WORD))
        for first in range(min(x.shape[2], _PER_WORD))
    ]
    words = work.pad(_word(work.compatible(parts)), before, after, _word([fill] * _PER_WORD), order)
    shape = (*words.shape[:2], count * _PER_WORD, *words.shape[3:])
    return View.dense(Buffer(x.dtype, words.buffer.nbytes, source=words.buffer), shape, order)


def _word(parts: Sequence[Formula]) -> Formula:
    """Of bytes, the lowest first."""
    word, *others = (part.astype(_UINT8).astype(_UINT32) for part in parts)
    for index, byte in enumerate(others, 1):
        shift = formulas.constant(8 * index, _UINT32, word.shape)
        word = formulas.apply("BitwiseXor", word, formulas.apply("BitShift.LEFT", byte, shift))
    return word


def _is_in_words(x: View, axis: int) -> bool:
    """Whether the elements along an axis fill whole words of their buffer."""
    *outer, (size, stride) = x.axes[axis] or [(1, 0)]
    others = (*outer, *(f for i, each in enumerate(x.axes) if i != axis for f in each))
    steps = [size, x.offset, x.buffer.size, *(step for _, step in others)]
    return stride == 1 and x.buffer.array is None and all(divides(_PER_WORD, n) for n in steps)


def _widened(weights: np.ndarray) -> np.ndarray:
    return dots.as_signed(weights).astype(np.int32)


def _weights(work: Worklist, array: np.ndarray, axis: int, extra: int) -> View:
    if extra:
        array = work.shared(recipes.lengthened, array, axis, extra, dots.bias_of(array.dtype))
    return View.of(array)
