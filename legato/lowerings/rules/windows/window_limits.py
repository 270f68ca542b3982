"""For a target that has a convolution or a pool, but not with these attributes.

Each rule lists simpler forms of its node, the cheapest first, emits the first that the target
takes, and makes up for the difference around it. If it takes none, the op's formula applies.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from legato.ir import Builder, Tensor, Window, dims, dtypes
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import lowering
from legato.lowerings.rules.windows import taps
from legato.lowerings.rules.windows.pooling import divisors
from legato.lowerings.rules.windows.transposed_convolution import check_operands


def _with_fewer_pads(window: Window) -> list[Window]:
    """With the pads that an attribute can hold, with the symmetric part of those, and with none."""
    plain = window.with_plain_pads()
    even, none = tuple(map(dims.minimum, plain.before, plain.after)), (0,) * window.rank
    return [plain, *(replace(window, before=pads, after=pads) for pads in (even, none))]


def _forms(window: Window, group: int) -> Iterator[tuple[Window, int]]:
    dense = replace(window, kernel=window.extents, dilations=(1,) * window.rank)
    forms = dict.fromkeys([window, dense])
    for groups, form in itertools.product(dict.fromkeys([group, 1]), forms):
        for inner in dict.fromkeys(_with_fewer_pads(form)):
            yield inner, groups


def _dilated(g: Builder, w: Tensor, window: Window) -> Tensor:
    """With zeros between the taps."""
    w = g.unsqueeze(w, range(3, 2 + 2 * window.rank, 2))
    gaps = [n for d in window.dilations for n in (0, d - 1)]
    w = g.pad(w, [0] * len(gaps), gaps)
    w = w.reshape(*w.shape[:2], *(k * d for k, d in zip(window.kernel, window.dilations)))
    return g.pad(w, [0] * window.rank, [1 - d for d in window.dilations])


def _block_diagonal(g: Builder, w: Tensor, group: int) -> Tensor:
    rows, columns, *kernel = w.shape
    blocks = w.reshape(group, rows // group, 1, columns * dims.product(kernel))
    grid = (group, 1, group, 1)
    blocks = g.where(g.equal(g.iota(grid, 0), g.iota(grid, 2)), blocks, 0)
    return blocks.reshape(rows, group * columns, *kernel)


def _filters(g: Builder, w: Tensor, old: tuple[Window, int], new: tuple[Window, int]) -> Tensor:
    (window, group), (inner, groups) = old, new
    w = w if inner.dilations == window.dilations else _dilated(g, w, window)
    return w if groups == group else _block_diagonal(g, w, group)


@lowering("Conv", first=True)
def simpler_conv(
    g: Lowerer, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor | None:
    window = Window.for_conv(x.shape[2:], w.shape[2:], **attrs)
    unstrided = replace(window, strides=(1,) * window.rank)
    for inner, groups in itertools.chain(_forms(window, group), _forms(unstrided, group)):
        if g.accepts("Conv", x, w, bias, group=groups, **inner.attributes):
            padded = g.pad(x, *window.pads_beyond(inner))
            w = _filters(g, w, (window, group), (inner, groups))
            y = g.op("Conv", padded, w, bias, group=groups, **inner.attributes)
            for axis, count in enumerate(window.output(x.shape[2:])):
                if inner.strides[axis] != window.strides[axis]:
                    y = g.narrow(y, 2 + axis, 0, count, window.strides[axis])
            return g.assume(y, (*y.shape[:2], *window.output(x.shape[2:])))
    return None


@lowering("ConvTranspose", first=True)
def simpler_conv_transpose(
    g: Lowerer, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor | None:
    window, sizes = Window.for_transposed(x.shape[2:], w.shape[2:], **attrs)
    check_operands(x, w, bias, group)
    for inner, groups in _forms(window, group):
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
            w = _filters(g, w, (window, group), (inner, groups))
            y = g.op("ConvTranspose", x, w, None if grows else bias, group=groups, **form)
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
