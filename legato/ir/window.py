"""The sliding window that convolution, transposed convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from legato.errors import ModelError
from legato.ir import dims
from legato.ir.dims import Dim, Shape


@dataclass(frozen=True)
class Window:
    """Output position `o` and tap `t` read input position `o * stride + t * dilation - before`."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @classmethod
    def of(
        cls,
        kernel: Sequence[Dim],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[Dim] | None = None,
    ) -> Window:
        """From ONNX's attributes, any of which may be absent."""
        rank = len(kernel)
        strides, dilations = tuple(strides or (1,) * rank), tuple(dilations or (1,) * rank)
        pads = tuple(pads or (0,) * 2 * rank)
        if not len(strides) == len(dilations) == rank or len(pads) != 2 * rank:
            raise ModelError(f"strides, dilations or pads do not fit {rank} spatial axes")
        if min(strides + dilations, default=1) < 1:
            raise ModelError("strides and dilations must be positive")
        return cls(tuple(kernel), strides, dilations, pads[:rank], pads[rank:])

    @classmethod
    def for_conv(cls, sizes: Sequence[Dim], kernel: Sequence[Dim], **attrs: Any) -> Window:
        """From a node's attributes and its input's spatial sizes, with `auto_pad` resolved."""
        if len(sizes) != len(kernel):
            raise ModelError(f"kernel {dims.show(kernel)} does not fit {len(sizes)} spatial axes")
        window = cls.of(kernel, attrs.get("strides"), attrs.get("dilations"), attrs.get("pads"))
        return window.auto_padded(attrs.get("auto_pad", "NOTSET"), sizes)

    @classmethod
    def for_pooling(cls, sizes: Sequence[Dim], **attrs: Any) -> Window:
        """With `ceil_mode` folded into `after`, so that `output(sizes)` is the output's size."""
        window = cls.for_conv(sizes, attrs["kernel_shape"], **attrs)
        if attrs.get("ceil_mode") and not attrs.get("auto_pad", "").startswith("SAME"):
            window = window.rounded_up(sizes)
        if any(isinstance(n, int) and n < 0 for n in window.output(sizes)):
            extents = dims.show(window.extents)
            raise ModelError(f"the kernel {extents} is larger than the padded input")
        return window

    @classmethod
    def for_transposed(
        cls, sizes: Sequence[Dim], kernel: Sequence[Dim], **attrs: Any
    ) -> tuple[Window, Shape]:
        """The window of the Conv that a ConvTranspose transposes, and the output's spatial sizes.

        Input position `i` and tap `t` add to output position `i * stride + t * dilation - before`.
        `after` is negative where the output goes on past the last position that a tap reaches.
        """
        window = cls.for_conv(sizes, kernel, **attrs)
        auto_pad, extra = attrs.get("auto_pad", ""), attrs.get("output_padding")
        if extra and len(extra) != window.rank:
            raise ModelError(f"output_padding does not fit {window.rank} spatial axes")
        reach = window.reach(sizes)
        full = [n + more for n, more in zip(reach, extra or (0,) * window.rank, strict=True)]
        output = tuple(attrs.get("output_shape") or ())[-window.rank :]
        if not output and auto_pad.startswith("SAME"):
            output = tuple(n * s for n, s in zip(sizes, window.strides))
        if output and len(output) != window.rank:
            raise ModelError(f"output_shape does not fit {window.rank} spatial axes")
        if output:
            totals = [dims.maximum(n - m, 0) for n, m in zip(full, output, strict=True)]
            window = window.with_total_pads(totals, odd_after=auto_pad == "SAME_UPPER")
        else:
            output = tuple(n - a - b for n, a, b in zip(full, window.before, window.after))
        if any(isinstance(n, int) and n < 0 for n in output):
            raise ModelError(f"the pads {dims.show(window.pads)} are larger than the output")
        after = tuple(n - a - m for n, a, m in zip(reach, window.before, output))
        return replace(window, after=after), output

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def pads(self) -> Shape:
        return self.before + self.after

    @property
    def is_padded(self) -> bool:
        return any(n != 0 for n in self.pads)

    @property
    def attributes(self) -> dict[str, Any]:
        """As a node spells it, with None for what is left out."""
        return {
            "kernel_shape": self.kernel if dims.is_static(self.kernel) else None,
            "strides": self.strides,
            "dilations": self.dilations if max(self.dilations) > 1 else None,
            "pads": self.pads if self.is_padded else None,
        }

    @property
    def extents(self) -> Shape:
        """The span of the dilated kernel."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations))

    def output(self, sizes: Sequence[Dim]) -> Shape:
        """How many whole windows fit along each axis."""
        axes = zip(sizes, self.before, self.after, self.extents, self.strides, strict=True)
        return tuple((n + a + b - extent) // s + 1 for n, a, b, extent, s in axes)

    def reach(self, counts: Sequence[Dim]) -> Shape:
        """How many positions that many windows span along each axis."""
        axes = zip(counts, self.strides, self.extents, strict=True)
        return tuple((n - 1) * s + extent for n, s, extent in axes)

    def overhang(self, sizes: Sequence[Dim]) -> Shape:
        """How far the last window goes past the input's end; negative if it stops short."""
        axes = zip(self.reach(self.output(sizes)), self.before, sizes)
        return tuple(reach - before - n for reach, before, n in axes)

    def rounded_up(self, sizes: Sequence[Dim]) -> Window:
        """Padded for a last, partial window, unless that would start past the input's end."""
        axes = zip(self.after, self.strides, self.extents)
        most = tuple(dims.minimum(b + s - 1, extent - 1) for b, s, extent in axes)
        used = replace(self, after=most).overhang(sizes)
        needed = (n if isinstance(n, int) else bound for n, bound in zip(used, most))
        return replace(self, after=tuple(map(dims.maximum, self.after, needed)))

    def trimmed(self, sizes: Sequence[Dim]) -> Window:
        """Without the last taps, where they lie past a fixed input's end in every window.

        Some models spell a global pool as a huge kernel with `ceil_mode`.
        """
        spare = [k - n - a for k, n, a in zip(self.kernel, sizes, self.before)]
        cuts = [
            max(count, 0) if isinstance(count, int) and dilation == 1 and n != 0 else 0
            for count, dilation, n in zip(spare, self.dilations, sizes)
        ]
        kernel, after = (
            tuple(n - cut for n, cut in zip(x, cuts)) for x in (self.kernel, self.after)
        )
        return replace(self, kernel=kernel, after=after)

    def auto_padded(self, auto_pad: str, sizes: Sequence[Dim]) -> Window:
        """With the pads that `auto_pad` asks for. They may be symbolic."""
        if auto_pad in ("NOTSET", ""):
            return self
        if auto_pad == "VALID":
            return self.with_total_pads((0,) * self.rank, odd_after=True)
        if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
            raise ModelError(f"auto_pad '{auto_pad}' is not valid")
        totals = [
            dims.maximum((dims.ceil_div(n, s) - 1) * s + extent - n, 0)
            for n, s, extent in zip(sizes, self.strides, self.extents, strict=True)
        ]
        return self.with_total_pads(totals, odd_after=auto_pad == "SAME_UPPER")

    def with_total_pads(self, totals: Sequence[Dim], odd_after: bool) -> Window:
        half = tuple(total // 2 for total in totals)
        rest = tuple(total - part for total, part in zip(totals, half))
        before, after = (half, rest) if odd_after else (rest, half)
        return replace(self, before=before, after=after)

    def with_plain_pads(self) -> Window:
        """With 0 for each pad that an attribute cannot hold, being symbolic or negative."""
        pads = tuple(max(n, 0) if isinstance(n, int) else 0 for n in self.pads)
        return replace(self, before=pads[: self.rank], after=pads[self.rank :])

    def pads_beyond(self, other: Window) -> tuple[Shape, Shape]:
        """How much more it pads than another window, before and after."""
        pads = tuple(a - b for a, b in zip(self.pads, other.pads, strict=True))
        return pads[: self.rank], pads[self.rank :]
