"""The tiles of a matrix product. They decide its speed, and which tasks can share its step.

`a` is the shape of the left operand: (batch, plane, row, depth). The result has `n` columns.
"""

import math
from collections.abc import Sequence

from legato.ir import DType
from legato.runtime.kernels import gemm
from legato.runtime.planning.tasks import Tiles
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import (
    Size,
    ceil_div,
    floor_div,
    is_fixed,
    larger,
    round_up,
    smaller,
    typical,
)

_SMALL_FACTOR = 2**14  # a B that stays in the cache, so that its product can take others' tiles
_CACHED_FACTOR = 2**16  # a B that leaves half of a small L2 free
_RECURRENT_FACTOR, _RECURRENT_ROWS = 2**19, 3  # the largest B, and the fewest rows for a thread
# The fewest rows that a thread keeps to itself: 48, and an eighth of B's shorter side.
_OWN_ROWS, _SIDE_PER_OWN_ROW = 48, 8
_LIGHT_BYTES = 640 << 10  # of a weight that each tile reads whole, which L2 has to hold
_BLOCK_BYTES, _FEWEST_ROWS = 2**17, 256  # for a tile of a batched product


def can_follow(work: Worklist, a: Sequence[Size], n: Size, is_packed: bool, dtype: DType) -> bool:
    """Whether it loses little by taking the tiles of the step that makes A."""
    _, planes, _, depth = a
    if is_packed and (_is_recurrent(work, a, n) or _is_light(work, a, n, dtype)):
        return True
    return _is_attention(a, is_packed) or typical(planes * depth * n) <= _SMALL_FACTOR


def tiles(work: Worklist, a: Sequence[Size], n: Size, is_packed: bool, dtype: DType) -> Tiles:
    batches, planes, m, depth = a
    if is_packed and _is_recurrent(work, a, n):
        return Tiles(_even_height(batches, m, n, n, work.threads, dtype, multiple=1), n, n)
    usual = (typical(size) for size in (batches, m, n, depth))
    height, width = gemm.blocking(*usual, is_packed, work.threads, dtype)
    if is_packed and _is_light(work, a, n, dtype) and (width < typical(n) or not is_fixed(m)):
        return Tiles(_even_height(1, m, n, typical(n), work.threads, dtype, multiple=2), n, n)
    is_attention = _is_attention(a, is_packed)
    if is_attention or planes != 1 or width >= typical(n):
        width = n
    if not is_fixed(batches, m):
        height = _even_height(batches, m, width, typical(n), work.threads, dtype)
    if is_attention:  # leave the cache room for a softmax
        fitting = larger(floor_div(_BLOCK_BYTES, larger(n, depth) * dtype.itemsize), _FEWEST_ROWS)
        height = smaller(height, _even_rows(m, fitting))
    found = Tiles(height, width, n)
    return by_own_rows(work, found, m, depth, dtype) if is_packed and batches == 1 else found


def by_own_rows(work: Worklist, narrow: Tiles, m: Size, depth: Size, dtype: DType) -> Tiles:
    """Given enough rows, each thread keeps its own from step to step, and reads all of a weight.

    That can be fetched ahead, unlike rows that another core has only just written.
    """
    n, panel, threads = narrow.columns, gemm.panel_width(dtype), work.threads
    if not narrow.are_narrow or threads == 1:
        return narrow
    down = round_up(ceil_div(m, gemm.tallest(panel, dtype)), threads)
    height = round_up(ceil_div(m, down), 2)
    across = ceil_div(height * n * dtype.itemsize, gemm.TILE_BYTES)
    width = round_up(ceil_div(n, across), panel)
    fewest = max(_OWN_ROWS, min(typical(depth), typical(n)) // _SIDE_PER_OWN_ROW)
    has_many = smaller(floor_div(m, fewest * threads), 1)  # 0 or 1, and left to the binding

    def either(own: Size, other: Size) -> Size:
        return has_many * own + (-has_many + 1) * other

    return Tiles(either(height, narrow.height), either(width, narrow.width), n)


def _is_attention(a: Sequence[Size], is_packed: bool) -> bool:
    """Most likely: it is a batch of products with a computed B."""
    return a[0] != 1 and not is_packed


def _is_light(work: Worklist, a: Sequence[Size], n: Size, dtype: DType) -> bool:
    """Whether a weight is so small for its rows that each tile may well read all of it.

    Tiles of whole rows let the product share a step with the norms and products around it.
    """
    batches, planes, m, depth = a
    if not batches == planes == 1 or typical(depth * n) * dtype.itemsize > _LIGHT_BYTES:
        return False
    return min(typical(m) // work.threads, gemm.tallest(typical(n), dtype)) >= _OWN_ROWS


def _is_recurrent(work: Worklist, a: Sequence[Size], n: Size) -> bool:
    """Whether each thread had better keep some rows of a Loop's state, and read all of B.

    Tiles of columns would pass the state between the cores' caches twice in every round. A B that
    does not fit a core's own cache needs several rows to hide the wait for it.
    """
    batches, planes, m, depth = a
    size = typical(batches * planes * depth * n)
    if not work.is_in_loop or size > _RECURRENT_FACTOR:
        return False
    return size <= _CACHED_FACTOR or m >= _RECURRENT_ROWS * work.threads


def _even_height(
    batches: Size, m: Size, width: Size, n: int, threads: int, dtype: DType,
    multiple: int = gemm.HEIGHT,
) -> Size:  # fmt: skip
    """For rows that only the run knows: the fewest tiles that the threads can share evenly."""
    across = math.ceil(n / typical(width))
    tallest = gemm.tallest(typical(width), dtype)
    down = round_up(ceil_div(batches * m, tallest), threads // math.gcd(threads, across))
    height = ceil_div(batches * m, down)
    return round_up(height, multiple) if batches == 1 else _even_rows(m, height)


def _even_rows(m: Size, most: Size) -> Size:
    """Whole matrices, or an even share of one."""
    return larger(floor_div(most, m) * m, ceil_div(m, ceil_div(m, most)))
