"""The float32 product with a B that stays in 4, 8 or 16 bits, and is decoded on the way.

An encoded matrix is an array of 32-bit words. A word holds elements that are adjacent in depth,
the first in its lowest bits. Panels are `panel_width` wide, the last one too:

    header | blocks[panel, block]
    block:   factors[0 to 2, column] | words[word, column]

So a panel is read as one stream. An element is a half-precision float, or else a signed code. That
is multiplied by its block's first factor, the scale, and then added to the second, the offset.
The factors are float32, or halves if that loses nothing.

A few rows of A meet the elements as they are decoded, in registers. For more, a panel is decoded
to scratch for the microkernel. That also serves the transposed matrix, as an input gradient needs.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from legato.ir.dtypes import FLOAT32
from legato.runtime.alignment import lasting_empty
from legato.runtime.codegen import (
    Call,
    Data,
    Integer,
    Kernel,
    Nest,
    Offsets,
    Pointer,
    Value,
    cpu,
    fma,
    half,
    kernel,
    minimum,
    where,
)
from legato.runtime.kernels import finish
from legato.runtime.kernels.gemm import Destination, Matrix
from legato.runtime.kernels.microkernel import (
    IS_NARROW,
    CornerOfC,
    Left,
    Panel,
    multiply_panel,
    panel_width,
    store,
)
from legato.runtime.kernels.transpose import copy_block
from legato.runtime.sizes import Size

BITS = {"int4": 4, "int8": 8, "float16": 16, "bfloat16": 16}
_FACTOR_TYPES = ("float32", "bfloat16", "float16")
BLOCK_MULTIPLE = 8  # so that no word straddles two blocks
_HEADER = 16  # words: a cache line
FEW_ROWS = 4
_MEANWHILE = 4  # rows that are multiplied while a panel is decoded
_DEPTH = 256  # of a decoded panel, at most. Longer sums are 2% quicker, and round more
_AHEAD = 2048  # words: how far a few rows prefetch
_WIDTH = panel_width(FLOAT32)
_LINE = cpu.CACHE_LINE // FLOAT32.itemsize
SCRATCH_BYTES = (_DEPTH + _WIDTH) * _WIDTH * FLOAT32.itemsize


class Format(NamedTuple):
    element: str  # one of `BITS`
    factors: int  # for each block: none, a scale, or a scale and an offset
    factor_type: str  # one of `_FACTOR_TYPES`

    @property
    def per_word(self) -> int:
        return 32 // BITS[self.element]

    @property
    def factor_words(self) -> int:
        """Of a block."""
        return self.factors * _WIDTH * BITS.get(self.factor_type, 32) // 32


class Header(NamedTuple):
    element: int
    factors: int
    factor_type: int
    columns: int
    depth: int
    block: int  # in words

    @classmethod
    def of(cls, packed: np.ndarray) -> "Header":
        return cls(*packed[: len(cls._fields)].tolist())

    @property
    def format(self) -> Format:
        return Format(list(BITS)[self.element], self.factors, _FACTOR_TYPES[self.factor_type])

    @property
    def words(self) -> int:
        """In a column."""
        return math.ceil(self.depth / self.format.per_word)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The panels, the blocks of each, and all the words of a block."""
        size = self.format.factor_words + self.block * _WIDTH
        return math.ceil(self.columns / _WIDTH), math.ceil(self.words / self.block), size


def pack(
    element: str, words: np.ndarray, depth: int, factors: list[np.ndarray], block: int
) -> np.ndarray:
    """`words` and each of the `factors` have a row for each column. `block` counts elements."""
    block = math.ceil(min(block, depth) / (32 // BITS[element]))
    dtype = factors[0].dtype if factors else FLOAT32
    types = list(BITS).index(element), len(factors), _FACTOR_TYPES.index(dtype.name)
    header = Header(*types, len(words), depth, block)
    packed = lasting_empty((_HEADER + math.prod(header.shape),), np.uint32)
    packed[: len(header)] = header
    blocks = packed[_HEADER:].reshape(header.shape)
    blocks[-1] = 0
    heads, codes = np.split(blocks, [header.format.factor_words], -1)
    panels, count, _ = header.shape
    if words.shape[1] < count * block:
        words = np.pad(words, [(0, 0), (0, count * block - words.shape[1])])
    words = words[:, : count * block].reshape(-1, count, block)
    _into_panels(codes.reshape(panels, count, block, _WIDTH), words)
    for index, factor in enumerate(factors):
        _into_panels(heads.view(dtype)[..., index * _WIDTH :][..., :_WIDTH], factor[:, :count])
    return packed


def _into_panels(panels: np.ndarray, columns: np.ndarray) -> None:
    """The first axis of `columns` is spread over the first and the last of `panels`."""
    whole, rest = divmod(len(columns), _WIDTH)
    target = np.moveaxis(panels, -1, 1)
    target[:whole] = columns[: whole * _WIDTH].reshape(target[:whole].shape)
    if rest:
        target[whole, :rest] = columns[-rest:]


class _Encoded(NamedTuple):
    data: Data
    words: Integer
    block: Integer
    blocks: Integer


class _Arguments(NamedTuple):
    m: Integer
    n: Integer
    depth: Integer
    scale: Integer
    a: Data
    a_rows: Offsets
    a_depth: Offsets
    b: _Encoded
    c: Destination
    scratch: Data
    by_rows: Offsets  # where the rows of a decoded panel are
    by_columns: Offsets


def call(
    a: Matrix,
    b: Any,
    header: Header,
    is_transposed: bool,
    c: Destination,
    scratch: Any,
    scale: Size,
) -> Call:
    """`b` points to the packed array. Tiles are as for `gemm.call`, with one batch and plane."""
    n, depth = (header.depth, header.columns) if is_transposed else (header.columns, header.depth)
    arguments = _Arguments(
        m=a.rows.size, n=n, depth=depth, scale=scale,
        a=a.data, a_rows=a.rows, a_depth=a.columns,
        b=_Encoded(b, header.words, header.block, header.shape[1]),
        c=c, scratch=scratch,
        by_rows=Nest(((_DEPTH, _WIDTH),)), by_columns=Nest(((_WIDTH, 1),)),
    )  # fmt: skip
    return Call(kernel(encoded_product, header.format, is_transposed), [arguments])


def encoded_product(k: Kernel, format: Format, is_transposed: bool) -> None:
    args = k.record(_Arguments, FLOAT32)
    first, stop = k.band_start * args.scale, minimum(k.column_stop, args.n)
    rows = minimum(k.band_stop * args.scale, args.m) - first
    with k.when(rows <= 0):
        k.leave()

    def target(j: Value, d: Value, deep: Value) -> CornerOfC:
        table = Pointer.at(where(d + deep >= args.depth, args.c.finish.address, 0), FLOAT32)
        return CornerOfC(args.c.data + j, args.c.rows + first, d > 0, table, j)

    if not is_transposed:
        left, multiply_few = Left(args.a, args.a_rows + first, args.a_depth), k.function(_few_rows)
        for height in range(1, FEW_ROWS + 1):
            with k.when((rows == height) & (args.depth % format.per_word == 0)):
                rest = k.column_start
                _fetch_first(k, format, args, left, height)
                if height == 1 and IS_NARROW:
                    gap = (stop - rest) // (2 * _WIDTH)
                    for j in k.range(rest, rest + gap * _WIDTH, _WIDTH):
                        c, whole = target(j, k.constant(0), args.depth), k.constant(_WIDTH)
                        multiply_few(k, format, height, left, args.b, j // _WIDTH, c, whole, gap)
                    rest += 2 * gap * _WIDTH
                for j in k.range(rest, stop, _WIDTH):
                    c = target(j, k.constant(0), args.depth)
                    multiply_few(k, format, height, left, args.b, j // _WIDTH, c, stop - j)
                k.leave()

    passes = (args.depth + _DEPTH - 1) // _DEPTH
    step = ((args.depth - 1) // (passes * _WIDTH) + 1) * _WIDTH  # whole words, and whole panels
    for d in k.range(0, args.depth, step):
        deep = minimum(args.depth - d, step)
        left = Left(args.a, args.a_rows + first, args.a_depth + d)
        for j in k.range(k.column_start, stop, _WIDTH):
            columns, c, done = minimum(stop - j, _WIDTH), target(j, d, deep), k.variable(0)
            if is_transposed:
                _decode_transposed(k, format, args, d, deep, j, columns)
                ahead, length = args.b.data, k.constant(0)
            else:
                source = format, args.b, j // _WIDTH, d, deep, args.scratch
                is_whole = (columns == _WIDTH) & (deep % format.per_word == 0)
                with k.when(is_whole & (rows > _MEANWHILE)):
                    k.function(_decode_and_multiply)(k, *source, left, c)
                    done.value = _MEANWHILE
                with k.otherwise():
                    _decode(k, *source)
                is_last = j + _WIDTH >= stop
                goes_down = is_last & (d + deep < args.depth)
                panel = where(goes_down, k.column_start, j + _WIDTH) // _WIDTH
                row = where(is_last, where(goes_down, d + deep, 0), d)
                ahead, length = _stretch(format, args.b, panel, row, step)
            right = Panel(args.scratch, k.constant(_WIDTH), columns, deep)
            others = left._replace(rows=left.rows + done.value)
            c = c._replace(rows=c.rows + done.value)
            multiply_panel(k, "float32", others, right, c, rows - done.value, ahead, length)


def _fetch_first(k: Kernel, format: Format, args: _Arguments, a: Left, height: int) -> None:
    """All at once, what a few rows would wait for line by line: A, and the start of the tile."""
    for d in k.range(0, args.depth, _LINE):
        for i in range(height):
            (a.data + (a.rows[i] + a.depth[d])).prefetch()
    start, _ = _stretch(format, args.b, k.column_start // _WIDTH, k.constant(0), k.constant(0))
    for line in k.range(0, _AHEAD, _LINE):
        (start + line).prefetch()


def _stretch(
    format: Format, b: _Encoded, panel: Value, d: Value, deep: Value
) -> tuple[Pointer, Value]:
    """Roughly where `deep` rows from row `d` start, with their factors, and their length."""
    word, words, head = d // format.per_word, deep // format.per_word, format.factor_words
    start = _row(format, b, panel, word // b.block, word) + -head
    return start, words * _WIDTH + (words // b.block + 1) * head


def _row(format: Format, b: _Encoded, panel: Value, block: Value, word: Value) -> Pointer:
    """Of a word that lies in that block."""
    heads, rows = panel * b.blocks + block + 1, panel * b.blocks * b.block + word
    return b.data + (_HEADER + heads * format.factor_words + rows * _WIDTH)


def _element(k: Kernel, format: Format, words: Value, index: int) -> Value:
    """As a float32, before any factor."""
    bits = BITS[format.element]
    if format.element == "bfloat16":
        return (words & -(1 << bits) if index else words << bits).bitcast(FLOAT32)
    if format.element == "float16":
        return half.widened((words >> bits * index).astype(np.uint16))
    if bits == 4 and cpu.vector_bytes() == 64:  # each lane's lowest four bits pick from a register
        codes = k.constant([*range(8), *range(-8, 0)], FLOAT32)
        picks = words >> bits * index
        name = words.code.call_external(codes.type, "llvm.x86.avx512.permvar.sf.512", codes, picks)
        return Value(words.code, name, FLOAT32, words.lanes)
    return ((words << 32 - bits * (index + 1)) >> 32 - bits).astype(FLOAT32)


def _scaled(element: Value, factors: list[Value]) -> Value:
    if len(factors) == 2:
        return fma(element, *factors)
    return element * factors[0] if factors else element


def _factor(format: Format, head: Pointer, index: int) -> Value:
    lanes = cpu.lanes(FLOAT32)
    if format.factor_type == "float32":
        return (head + index).load(lanes)
    bits = (head.view(np.uint16) + index).load(lanes)
    if format.factor_type == "float16":
        return half.widened(bits)
    return half.from_bits(bits, format.factor_type)


class _Block(NamedTuple):
    """A range of words, within one block of each of some panels."""

    start: Value
    stop: Value
    rows: list[Pointer]  # for each panel, of the first of those words
    factors: list[list[Value]]  # for each vector


def _blocks(
    k: Kernel, format: Format, b: _Encoded, panels: list[Value], start: Value, stop: Value
) -> Iterator[_Block]:
    """A loop over a range of some panels' words."""
    word = k.variable(start)
    for block in k.range(start // b.block, (stop + b.block - 1) // b.block):
        factors: list[list[Value]] = []
        for panel in panels:
            head = _row(format, b, panel, block, block * b.block) + -format.factor_words
            for line in range(0, format.factor_words, _LINE) if len(panels) == 1 else ():
                (head + (_AHEAD + line)).prefetch()
            factors += (
                [_factor(format, head, i * _WIDTH + v) for i in range(format.factors)]
                for v in range(0, _WIDTH, cpu.lanes(FLOAT32))
            )
        end = minimum((block + 1) * b.block, stop)
        rows = [_row(format, b, panel, block, word.value) for panel in panels]
        yield _Block(word.value, end, rows, factors)
        word.value = end


def _rows(k: Kernel, format: Format, block: _Block) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over a block's words: the depth and the elements of each row."""
    lanes = cpu.lanes(FLOAT32)
    for w in k.range(block.start, block.stop):
        words: list[Value] = []
        for first in block.rows:
            row = first.view(np.int32) + (w - block.start) * _WIDTH
            for line in range(0, _WIDTH, _LINE) if len(block.rows) == 1 else ():
                (row + (_AHEAD + line)).prefetch()
            words += ((row + v).load(lanes) for v in range(0, _WIDTH, lanes))
        for index in range(format.per_word):
            yield w * format.per_word + index, [_element(k, format, x, index) for x in words]


def _few_rows(
    k: Kernel, format: Format, height: int, a: Left, b: _Encoded, panel: Value, c: CornerOfC,
    columns: Value, gap: Value | None = None,
) -> None:  # fmt: skip
    """With a `gap`, also the panel that is so many further on, as `multiply_spread` would."""
    lanes = cpu.lanes(FLOAT32)
    panels = [panel] if gap is None else [panel, panel + gap]
    vectors = len(panels) * _WIDTH // lanes
    sources = [a.data + a.rows[i] for i in range(height)]
    scales_sums = format.factors == 1  # once for a block, and not for each of its elements
    # One row's sums are too few to hide the latency of a multiply-add, so two sets take turns.
    sets = 2 if scales_sums and height == 1 and not IS_NARROW else 1
    for i, own, line in itertools.product(range(height), panels, range(0, _WIDTH, _LINE)):
        (c.data + (c.rows[i] + (own - panel) * _WIDTH + line)).prefetch(write=True)
    totals = k.sums(height, vectors, FLOAT32)
    for block in _blocks(k, format, b, panels, k.constant(0), b.words):
        turns = [k.sums(height, vectors, FLOAT32) for _ in range(sets)] if scales_sums else [totals]
        for (d, elements), sums in zip(_rows(k, format, block), itertools.cycle(turns)):
            right = elements if scales_sums else list(map(_scaled, elements, block.factors))
            offset = a.depth[d]
            for source, row in zip(sources, sums):
                left = source[offset].splat(lanes)
                for each, vector in zip(row, right):
                    each.value = fma(left, vector, each.value)
        for sums in turns if scales_sums else ():
            for row, total_row in zip(sums, totals):
                for each, total, (scale,) in zip(row, total_row, block.factors):
                    total.value = fma(each.value, scale, total.value)
    places = list(itertools.product(panels, range(0, _WIDTH, lanes)))
    for (own, v), column in zip(places, zip(*totals)):
        with k.when(v < columns):
            finish.apply(k, c.finish, [[total] for total in column], own * _WIDTH + v)
    for i, row in enumerate(totals):
        for (own, v), total in zip(places, row):
            place = c.data + (c.rows[i] + (own - panel) * _WIDTH + v)
            place.store(total.value, None if gap is not None else k.first(columns - v, lanes))


def _decode(
    k: Kernel, format: Format, b: _Encoded, panel: Value, d: Value, deep: Value, to: Pointer
) -> None:
    """`deep` rows from row `d`, which starts a word, and the rest of the last word."""
    words = d // format.per_word, (d + deep + format.per_word - 1) // format.per_word
    for block in _blocks(k, format, b, [panel], *words):
        for depth, elements in _rows(k, format, block):
            for v, vector in enumerate(map(_scaled, elements, block.factors)):
                (to + ((depth - d) * _WIDTH + v * vector.lanes)).store(vector)


def _decode_and_multiply(
    k: Kernel, format: Format, b: _Encoded, panel: Value, d: Value, deep: Value, to: Pointer,
    a: Left, c: CornerOfC,
) -> None:  # fmt: skip
    """Decoding waits for its stores, so A's first rows are multiplied meanwhile.

    The panel and its last word must be whole.
    """
    lanes = cpu.lanes(FLOAT32)
    sums = k.sums(_MEANWHILE, _WIDTH // lanes, FLOAT32)
    sources, targets = ([x.data + x.rows[i] for i in range(_MEANWHILE)] for x in (a, c))
    words = d // format.per_word, (d + deep) // format.per_word
    for block in _blocks(k, format, b, [panel], *words):
        for depth, elements in _rows(k, format, block):
            lefts = [source[a.depth[depth - d]].splat(lanes) for source in sources]
            for v, vector in enumerate(map(_scaled, elements, block.factors)):
                (to + ((depth - d) * _WIDTH + v * lanes)).store(vector)
                for left, row in zip(lefts, sums):
                    row[v].value = fma(left, vector, row[v].value)
    store(k, sums, targets, c, None)


def _decode_transposed(
    k: Kernel, format: Format, args: _Arguments, d: Value, deep: Value, j: Value, columns: Value
) -> None:
    """Square by square, each of which is turned on its way from the end of the scratch."""
    square = args.scratch + _DEPTH * _WIDTH
    for start in k.range(0, deep, _WIDTH):
        _decode(k, format, args.b, (d + start) // _WIDTH, j, columns, square)
        source = square, args.by_columns, args.by_rows
        count = minimum(deep - start, _WIDTH)
        copy_block(k, args.scratch, args.by_rows + start, *source, count, columns, True)
