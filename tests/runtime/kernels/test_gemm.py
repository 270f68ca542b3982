"""The matrix product agrees with NumPy in every layout and mode, and stays inside its operands."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from legato.runtime.codegen import Address, cpu, kernel
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.kernels import gemm
from tests.runtime.tables import table

THREADS = 2
UNTOUCHED = 77
SHAPES = [(1, 1, 1), (5, 3, 5), (49, 70, 32), (13, 600, 131), (400, 19, 16), (197, 64, 67)]


def sample(shape, dtype, seed):
    return (4 * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def lay_out(x, layout):
    """`x`, of shape (batch, plane, row, column), as a Matrix in the given layout."""
    rows, columns = map(np.arange, x.shape[2:])
    shuffle = np.random.default_rng(0).permutation
    rows, columns = {
        "rows": (rows * len(columns), columns),
        "columns": (rows, columns * len(rows)),
        "runs": (rows + rows // 20 * 3, columns * 2 * len(rows)),
        "shuffled": (shuffle(rows) * len(columns), shuffle(columns)),
    }[layout]
    size = rows.max() + columns.max() + 1
    data = np.zeros((*x.shape[:2], size), x.dtype)
    data[..., rows[:, None] + columns] = x
    batches = table(np.arange(len(x)) * x.shape[1] * size)
    return gemm.Matrix(data, batches, size, table(rows), table(columns))


def operand(x, layout):
    if layout != "packed":
        return lay_out(x, layout)
    data = gemm.pack(x)
    batches = table(np.arange(len(x)) * data[0].size)
    return gemm.PackedMatrix(data, batches, data.shape[-1], x.shape[-1])


def check(m, k, n, layouts, dtype="float32", along_depth=False, tile_rows=None, scale=1):
    batches, planes = 3, 2
    a, b = sample((batches, planes, m, k), dtype, 0), sample((batches, planes, k, n), dtype, 1)
    c = np.full((batches, planes, m + 1, n + 1), UNTOUCHED, dtype)
    result = gemm.Destination(
        c, table(np.arange(batches) * c[0].size), c[0, 0].size, table(np.arange(m) * (n + 1))
    )
    scratch = np.empty((THREADS, gemm.scratch_bytes(dtype)), np.uint8)
    call = gemm.call(
        dtype,
        operand(a, layouts[0]),
        operand(b, layouts[1]),
        result,
        Address(1, per_worker=scratch.shape[1]),
        planes=planes,
        scale=scale,
        along_depth=along_depth,
    )
    rows, columns = gemm.blocking(batches, m, n, k, layouts[1] == "packed", THREADS, dtype)
    tiles = Grid(batches * (k if along_depth else m), n + 9, tile_rows or rows, columns)
    step = Step([call], tiles._replace(parts=1) if along_depth else tiles)
    StepTable([step]).run([0, scratch.ctypes.data], THREADS)

    expected = np.einsum("...ik,...kj", a.astype(np.float64), b) + UNTOUCHED * along_depth
    tolerance = 1e-5 if dtype == "float32" else 1e-13
    np.testing.assert_allclose(c[..., :m, :n], expected, atol=tolerance * abs(expected).max())
    assert (c[..., m, :] == UNTOUCHED).all() and (c[..., n] == UNTOUCHED).all()


@pytest.mark.parametrize("b", ["packed", "rows", "columns", "runs", "shuffled"])
@pytest.mark.parametrize("a", ["rows", "columns", "runs", "shuffled"])
def test_layouts(a, b):
    for shape in SHAPES:
        check(*shape, (a, b))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
def test_other_dtypes(dtype):
    for shape in SHAPES:
        check(*shape, ("rows", "packed"), dtype)
        check(*shape, ("columns", "columns"), dtype)


@pytest.mark.parametrize("layouts", [("columns", "rows"), ("rows", "packed")])
@pytest.mark.parametrize("along_depth", [False, True])
def test_tiles_may_cut_and_span_batches(layouts, along_depth):
    for shape in SHAPES:
        check(*shape, layouts, along_depth=along_depth, tile_rows=11, scale=3)
        check(*shape, layouts, along_depth=along_depth, tile_rows=1000)


@pytest.mark.parametrize("m", range(1, 14))
def test_every_remainder_of_rows(m):
    check(m, 530, 215, ("rows", "packed"))


@pytest.mark.parametrize("layouts", [("columns", "rows"), ("runs", "packed")])
def test_an_a_whose_depth_has_an_aliasing_stride(layouts):
    check(2048, 140, 70, layouts, tile_rows=2000)


def test_packing_takes_any_strides():
    b = sample((2, 150, 33), "float32", 0).swapaxes(1, 2)
    np.testing.assert_array_equal(gemm.pack(b), gemm.pack(b.copy()))


def test_packing_is_aligned_and_wastes_little():
    packed = gemm.pack(np.ones((3, 1000, 1), np.float32))
    assert packed.ctypes.data % 64 == packed.strides[0] % 64 == 0
    assert packed.shape[1] <= 1024


@pytest.mark.parametrize("threads", [2, 4])
@pytest.mark.parametrize(("m", "n"), [(1, 3072), (49, 512), (197, 768), (3136, 64)])
def test_threads_get_even_shares(m, n, threads):
    grid = Grid(m, n, *gemm.blocking(1, m, n, 768, True, threads, "float32"))
    largest = min(grid.height, m) * min(grid.width, n)
    assert largest * -(-grid.part_count // threads) <= 1.1 * m * n / threads


@pytest.mark.skipif(not cpu.IS_X86 or cpu.vector_bytes() < 32, reason="reads x86's FMAs")
def test_the_inner_loops_do_not_spill():
    assembly = kernel(gemm.gemm, "float32", False, None).assembly()
    blocks = [block.split("\tj")[0] for block in re.split(r"\n\.?LBB", assembly)]
    loops = [block for block in blocks if "vfmadd" in block]
    accumulators = gemm.HEIGHT * gemm.panel_width("float32") // cpu.lanes("float32")
    assert max(loop.count("vfmadd") for loop in loops) == accumulators
    assert not any("(%rsp" in loop for loop in loops)


@pytest.mark.skipif(cpu.vector_bytes() < 64, reason="the host must be able to stand in for them")
@pytest.mark.parametrize("name", ["haswell", "generic"])
def test_narrower_cpus(name):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "(test_layouts and runs) or spill",
    ]
    subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": name}, check=True)
