"""The microkernel for AMX is exact on a stand-in, and a process that cannot use it does without."""

import re

import numpy as np
import pytest

import legato
from legato.errors import LegatoWarning
from legato.ir.dtypes import BFLOAT16
from legato.runtime import storage
from legato.runtime.codegen import Address, compiler, cpu
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import amx, dots, gemm
from legato.runtime.planning import amx_trial
from tests.runtime.amx_stand_in import StandIn
from tests.runtime.kernels.test_gemm import UNTOUCHED, operand
from tests.runtime.ops.test_bfloat16_products import whole
from tests.runtime.ops.test_byte_products import any_bytes, convolved
from tests.runtime.plans import Watched
from tests.runtime.tables import table
from tests.textual import parsed

pytestmark = pytest.mark.skipif(
    not (cpu.vector_bytes() == 64 and cpu.has("avx512bf16")), reason="every CPU with AMX has that"
)


class Careless(StandIn):
    def tilezero(self, tile):
        pass


class Attentive(StandIn):
    """Notes which registers held the sums of each block."""

    def __init__(self, name):
        super().__init__(name)
        self.blocks = []

    def tilezero(self, tile):
        super().tilezero(tile)
        self.blocks.append((*self.blocks.pop(), tile) if tile else (0,))


RIGHT, WRONG, ATTENTIVE = StandIn("right"), Careless("wrong"), Attentive("attentive")


@pytest.fixture
def tiles(monkeypatch):
    """Plans are made for the stand-in, which must then be used, and left released."""
    monkeypatch.setattr(amx_trial, "usable_amx", lambda: RIGHT.unit)
    RIGHT.counts.clear()
    yield RIGHT
    assert not RIGHT.faults and not RIGHT.registers
    assert RIGHT.counts["tilestored64"]


def check(element, m, words, n, layouts, along_depth=False, tile_rows=1000):
    word, depth = dots.word(element), words * dots.per_word(element)
    if element == "uint8":
        a, b = any_bytes("uint8", 2, 1, m, depth), any_bytes("int8", 2, 1, n, depth, seed=1)
    else:
        a, b = whole(2, 1, m, depth), whole(2, 1, n, depth, seed=1)
    c = np.full((2, 1, m + 1, n + 1), UNTOUCHED, word)
    scratch = np.full((2, gemm.scratch_bytes(word)), 255, np.uint8)  # NaNs
    call = gemm.call(
        element,
        operand(a.view(word), layouts[0]),
        operand(b.view(word).swapaxes(2, 3), layouts[1]),
        gemm.Destination(c, table([0, c[0].size]), 0, table(np.arange(m) * (n + 1))),
        Address(1, per_worker=scratch.shape[1]),
        along_depth=along_depth,
        unit=RIGHT.unit,
    )
    grid = Grid(2 * (words if along_depth else m), n, tile_rows, 2 * gemm.panel_width(word))
    step = Step([call], grid._replace(parts=1) if along_depth else grid)
    StepTable([step]).run([0, scratch.ctypes.data], 2)

    expected = a.astype(float) @ b.astype(float).swapaxes(2, 3) + UNTOUCHED * along_depth
    np.testing.assert_array_equal(c[..., :m, :n], expected)
    assert (c[..., m, :] == UNTOUCHED).all() and (c[..., n] == UNTOUCHED).all()


@pytest.mark.parametrize("element", amx.DOTS)
@pytest.mark.parametrize("layouts", [("rows", "packed"), ("columns", "rows"), ("shuffled", "runs")])
def test_every_remainder_and_several_passes(tiles, element, layouts):
    for shape in [(8, 8, 2), (16, 16, 16), (33, 31, 49), (49, 300, 147), (370, 17, 33)]:
        check(element, *shape, layouts)


@pytest.mark.parametrize("element", amx.DOTS)
@pytest.mark.parametrize("along_depth", [False, True])
def test_tiles_may_cut_and_span_batches(tiles, element, along_depth):
    check(element, 40, 50, 70, ("columns", "rows"), along_depth, tile_rows=11)


def test_a_convolution_of_bytes_is_exact(tiles):
    x, w = any_bytes("int8", 2, 12, 9, 7), any_bytes("uint8", 40, 12, 3, 3, seed=1)
    text = "(int8[n, 12, 9, 7] x) => (y) { y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zx, zw) }"
    (y,) = Watched(parsed(text, w=w, zx=np.int8(-3), zw=np.uint8(120))).run(x=x)
    np.testing.assert_array_equal(y, convolved(x.astype(int) + 3, w.astype(int) - 120, pad=1))


@pytest.mark.parametrize("depth", [200, 1200])
def test_requantized_sums(tiles, depth):
    a, b = any_bytes("uint8", 20, depth), any_bytes("int8", depth, 41, seed=1)
    text = f"(uint8[20, {depth}] a) => (y) {{ y = QLinearMatMul(a, s, z, b, s, zb, s, z) }}"
    (y,) = Watched(parsed(text, b=b, s=np.float32(2**-12), z=np.uint8(130), zb=np.int8(0))).run(a=a)
    np.testing.assert_array_equal(
        y, (np.rint((a.astype(int) - 130) @ b / 2**12) + 130).clip(0, 255)
    )


def test_a_convolution_of_bfloat16_with_a_bias(tiles):
    x, w, bias = whole(2, 64, 8, 8), whole(48, 64, 3, 3, seed=1), whole(48, seed=2)
    text = "(bfloat16[n, 64, 8, 8] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, w, bias) }"
    (y,) = Watched(parsed(text, 22, w=w, bias=bias)).run(x=x)
    sums = convolved(x.astype(float), w.astype(float), pad=1) + bias.astype(float)[:, None, None]
    np.testing.assert_array_equal(y, sums.astype(np.float32).astype(BFLOAT16))


def test_a_nan_stays_in_its_row_and_its_column(tiles):
    a, b = whole(20, 600), whole(600, 70, seed=1)
    a[3, 250], b[260, 5] = np.nan, np.nan
    text = "(bfloat16[20, 600] a, bfloat16[600, 70] b) => (y) { y = MatMul(a, b) }"
    (y,) = Watched(parsed(text)).run(a=a, b=b)
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(BFLOAT16)
    np.testing.assert_array_equal(y.astype(float), expected.astype(float))


def test_a_stored_plan_serves_only_processes_that_are_alike(tiles, monkeypatch, tmp_path):
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(storage, "FEWEST_NODES", 1)
    a, b = any_bytes("uint8", 20, 64), any_bytes("int8", 64, 32)
    model = parsed("(uint8[20, 64] a) => (y) { y = MatMulInteger(a, b) }", b=b)
    stored, add = [], storage.Shelf.add
    monkeypatch.setattr(storage.Shelf, "add", lambda *entry: stored.append(add(*entry)))
    for unit, plans in [(tiles.unit, 1), (None, 2), (None, 2), (tiles.unit, 2)]:
        monkeypatch.setattr(amx_trial, "usable_amx", lambda unit=unit: unit)
        tiles.counts.clear()
        (y,) = legato.Session(model).run(None, {"a": a})
        np.testing.assert_array_equal(y, a.astype(int) @ b)
        assert (len(stored), bool(tiles.counts)) == (plans, bool(unit))


def test_a_unit_is_used_only_if_its_trial_is_right(tiles):
    assert amx_trial.checked(tiles.unit) == tiles.unit
    with pytest.warns(LegatoWarning, match="AMX gave a wrong product"):
        assert amx_trial.checked(WRONG.unit) is None


def test_the_trial_has_a_block_of_each_shape():
    assert amx_trial.checked(ATTENTIVE.unit)
    assert set(ATTENTIVE.blocks) == {(0,), (0, 1), (0, 2), (0, 1, 2, 3)}


@pytest.mark.parametrize("lacking", ["amx-int8", "amx-bf16", "avx512vnni"])
def test_a_cpu_that_lacks_a_part_does_without(monkeypatch, lacking):
    monkeypatch.setattr(cpu, "has", lambda feature: feature != lacking)
    monkeypatch.setattr(amx_trial, "is_granted", lambda: True)
    monkeypatch.setattr(amx_trial, "checked", lambda unit: unit)
    assert amx_trial.usable_amx.__wrapped__() is None


def test_no_instruction_is_tried_unless_the_system_grants_them(monkeypatch):
    monkeypatch.setattr(cpu, "has", lambda feature: True)
    monkeypatch.setattr(amx_trial, "checked", lambda unit: unit)
    for is_granted in (False, True):
        monkeypatch.setattr(amx_trial, "is_granted", lambda answer=is_granted: answer)
        assert (amx_trial.usable_amx.__wrapped__() is not None) == is_granted


@pytest.mark.parametrize(("element", "dot"), amx.DOTS.items())
def test_llvm_emits_the_real_instructions(monkeypatch, element, dot):
    monkeypatch.setattr(cpu, "NAME", "sapphirerapids")
    monkeypatch.setattr(cpu, "FEATURES", "+avx512f,+avx512vnni,+avx512bf16")
    monkeypatch.setattr(compiler, "_machine", cpu.target_machine)
    assembly = compiler.Compiled(gemm.gemm, (element, False, amx.Amx()), 0).assembly()
    found = re.findall(r"^\t(ldtilecfg|t(?:ile|dp)\w+)", assembly, re.MULTILINE)
    assert set(found) == {"ldtilecfg", "tilezero", "tileloadd", dot, "tilestored", "tilerelease"}
    assert found.count("ldtilecfg") == 1
