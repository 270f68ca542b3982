"""For a target that has a convolution or a pool, but not with these attributes.

Each rule lists simpler forms of its node, the cheapest first, emits the first that the target
takes, and makes up for the difference around it. If it takes none, the op's formula applies.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from legato.ir import Builder, Dim, Tensor, Window, dims, dtypes
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import lowering
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.pooling import divisors
from legato.lowerings.rules.windows.transposed_convolution import check_operands

# How many groups get a node each, before a sum over the taps or the formula is shorter.
_MOST_GROUPS, _MOST_TRANSPOSED_GROUPS = 32, 4


def _with_fewer_pads(window: Window) -> list[Window]:
    """With the pads that an attribute can hold, with the symmetric part of those, and with none."""
    plain = window.with_plain_pads()
    even, none = tuple(map(dims.minimum, plain.before, plain.after)), (0,) * window.rank
    return [plain, *(replace(window, before=pads, after=pads) for pads in (even, none))]


def _forms(windows: Iterable[Window], group: int) -> Iterator[tuple[Window, int]]:
    for window, groups in itertools.product(dict.fromkeys(windows), dict.fromkeys([group, 1])):
        for inner in dict.fromkeys(_with_fewer_pads(window)):
            yield inner, groups


def _by_groups(g: Builder, op: str, count: int, *operands: Tensor | None, **attrs: Any) -> Tensor:
    """A node for each of `count` groups. One with zeros between them would spread infinities."""
    if count == 1:
        return g.op(op, *operands, **attrs)

    def part(x: Tensor | None, axis: int, index: int) -> Tensor | None:
        return x if x is None else g.narrow(x, axis, index * (n := x.shape[axis] // count), n)

    groups = ([part(x, axis, i) for x, axis in zip(operands, (1, 0, 0))] for i in range(count))
    return g.concat([g.op(op, *each, **attrs) for each in groups], 1)


def _depthwise(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """A sum over the taps, of slices times a factor for each channel."""
    counts, terms = window.output(x.shape[2:]), []
    x = g.pad(x, window.before, window.after)
    for tap in itertools.product(*map(range, w.static_shape[2:])):
        read, factor = x, w
        for axis, (i, n, s, d) in enumerate(zip(tap, counts, window.strides, window.dilations), 2):
            read, factor = g.narrow(read, axis, i * d, n, s), g.narrow(factor, axis, i, 1)
        terms.append(read * taps.per_channel(factor, window.rank))
    return sum(
        terms[1:], terms[0] if bias is None else terms[0] + taps.per_channel(bias, window.rank)
    )


def _dealt(g: Builder, x: Tensor, axis: int, rows: Dim, columns: Dim) -> Tensor:
    """With an axis padded at its end to a matrix, and then read by columns."""
    none = (0,) * x.rank
    x = g.pad(x, none, dims.replaced(none, axis, rows * columns - x.shape[axis]))
    matrix = x.reshape(*dims.replaced(x.shape, axis, rows, columns))
    return g.moveaxis(matrix, axis, axis + 1).reshape(*x.shape)


@lowering("Conv", first=True)
def simpler_conv(
    g: Lowerer, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor | None:
    window = Window.for_conv(x.shape[2:], w.shape[2:], **attrs)
    windows = [window, replace(window, strides=(1,) * window.rank), Window.of(window.kernel)]
    for inner, groups in _forms(windows, group):
        if not g.accepts("Conv", x, w, bias, group=groups, **inner.attributes):
            continue
        if group // groups > _MOST_GROUPS and w.shape[:2] == (group, 1) and w.is_static:
            return _depthwise(g, x, w, bias, window)
        spread = {} if inner.dilations == window.dilations else dict(enumerate(window.dilations, 2))
        y = g.pad(x, *window.pads_beyond(inner))
        lengths = {axis: dims.ceil_div(y.shape[axis], d) for axis, d in spread.items() if d > 1}
        for axis, length in lengths.items():  # elements that are a dilation apart become neighbours
            y = _dealt(g, y, axis, length, spread[axis])
        y = _by_groups(g, "Conv", group // groups, y, w, bias, group=groups, **inner.attributes)
        for axis, length in lengths.items():
            y = _dealt(g, y, axis, spread[axis], length)
        counts = window.output(x.shape[2:])
        for axis, (count, stride) in enumerate(zip(counts, window.strides)):
            if inner.strides[axis] != stride or 2 + axis in lengths:
                y = g.narrow(y, 2 + axis, 0, count, stride)
        return g.assume(y, (*y.shape[:2], *counts))
    return None


@lowering("ConvTranspose", first=True)
def simpler_conv_transpose(
    g: Lowerer, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor | None:
    window, sizes = Window.for_transposed(x.shape[2:], w.shape[2:], **attrs)
    check_operands(x, w, bias, group)
    for inner, groups in _forms([window], group):
        if group // groups > _MOST_TRANSPOSED_GROUPS:
            break
        _, cropped = window.pads_beyond(inner)
        axes = zip(cropped, window.strides)
        wanted = tuple(-n if isinstance(n, int) and -s < n < 0 else 0 for n, s in axes)
        for extra in dict.fromkeys([wanted, (0,) * window.rank]):
            form = inner.attributes | {"output_padding": extra if any(extra) else None}
            if not g.accepts("ConvTranspose", x, w, bias, group=groups, **form):
                continue
            before = [-n for n in window.pads_beyond(inner)[0]]
            after = [-n - more for n, more in zip(cropped, extra)]
            grows = not all(dims.at_least(0, n) for n in after)  # and the new part needs the bias
            operands = (x, w, None if grows else bias)
            y = _by_groups(g, "ConvTranspose", group // groups, *operands, group=groups, **form)
            y = g.assume(g.pad(y, before, after), (*y.shape[:2], *sizes))
            return y + taps.per_channel(bias, window.rank) if grows and bias is not None else y
    return None


def _same_pool(g: Lowerer, op: str, x: Tensor, outputs: int, **attrs: Any) -> list[Tensor] | None:
    """The pool with explicit pads for its `auto_pad`, or else for its `ceil_mode` too."""
    rounded = Window.for_pooling(x.shape[2:], **attrs)
    declared = Window.for_conv(x.shape[2:], rounded.kernel, **attrs)
    forms: list[tuple[Window, int | None]] = []
    if rounded == declared or not attrs.get("count_include_pad"):
        forms.append((rounded, None))
    if rounded != declared:
        forms.append((declared, 1))
    for window, ceil_mode in forms:
        form = attrs | window.attributes | {"auto_pad": None, "ceil_mode": ceil_mode}
        # onnxruntime refuses a pad that is as large as the kernel.
        fits = all(dims.at_least(k - 1, n) for k, n in zip(window.kernel * 2, window.pads))
        if fits and dims.is_static(window.pads) and not g.refuses(g.draft(op, outputs, x, **form)):
            return g.ops(op, outputs, x, **form)
    return None


def _padded_pool(g: Lowerer, op: str, x: Tensor, fill: float, **attrs: Any) -> Tensor | None:
    """A pool without pads, over an input padded with `fill`."""
    window = Window.for_pooling(x.shape[2:], **attrs)
    counts = window.output(x.shape[2:])
    bare = _with_fewer_pads(window)[-1]
    tiled = Window.of(window.kernel, attrs["kernel_shape"])
    for inner in (bare, tiled):
        form = inner.attributes | {"p": attrs.get("p")}
        if g.accepts(op, x, **form):
            x = g.pad(x, window.before, window.after, fill)
            if inner is tiled:  # lay the windows side by side
                for axis, table in enumerate(taps.window_tables(g, window, counts), 2):
                    x = g.gather(x, table.mT.reshape(table.size), axis)
            return g.assume(g.op(op, x, **form), (*x.shape[:2], *counts))
    return None


@lowering("MaxPool", first=True)
def simpler_max_pool(
    g: Lowerer, x: Tensor, *, outputs: int, **attrs: Any
) -> list[Tensor] | Tensor | None:
    if (same := _same_pool(g, "MaxPool", x, outputs, **attrs)) or outputs > 1:
        return same
    return _padded_pool(g, "MaxPool", x, dtypes.lowest(x.dtype), **attrs)


@lowering("LpPool", first=True)
def simpler_lp_pool(g: Lowerer, x: Tensor, **attrs: Any) -> list[Tensor] | Tensor | None:
    return _same_pool(g, "LpPool", x, 1, **attrs) or _padded_pool(g, "LpPool", x, 0, **attrs)


@lowering("AveragePool", first=True)
def simpler_average_pool(g: Lowerer, x: Tensor, **attrs: Any) -> list[Tensor] | Tensor | None:
    if same := _same_pool(g, "AveragePool", x, 1, **attrs):
        return same
    y = _padded_pool(g, "AveragePool", x, 0, **attrs)
    return y if y is None else y * (dims.product(attrs["kernel_shape"]) / divisors(g, x, **attrs))
