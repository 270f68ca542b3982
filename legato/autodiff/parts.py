"""How the samples that a graph is fed relate to the batch of its step."""

from dataclasses import dataclass

from legato.autodiff.signature import Names
from legato.ir import Builder, Tensor, dims, dtypes

REAL = "real_samples"  # an input with an element for each sample that is no filling
_ROWS = dims.named(REAL)


@dataclass(frozen=True)
class Part:
    # The input `first_sample` says where it starts, so that it gets the batch's dropout masks.
    is_placed: bool = False
    # The input `share_<i>` is its weight in term `i` of the batch's loss.
    is_shared: bool = False
    # The model's fixed batch size. Only the first rows count, as many as `REAL` is long.
    fixed: int | None = None

    def declare(self, g: Builder, names: Names) -> None:
        if self.fixed is not None:
            g.input(names.claim(REAL), dtypes.BOOL, (_ROWS,))

    def without_filling(self, x: Tensor) -> Tensor:
        return x.g.narrow(x, 0, 0, _ROWS) if x.shape[:1] == (self.fixed,) else x


WHOLE = Part()
