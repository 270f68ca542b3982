"""Steps run in order, each tile once, on any number of threads and in any state of numba."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from legato.runtime.codegen import Address, Call, kernel
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable
from legato.runtime.execute.threads import use_numba_from_now

SIZE = 1000


def reverse_and_count(k):
    source, target, size = k.table(), k.table(), k.integer()
    for i in k.range(k.band_start, k.band_stop):
        target[i] = source[size - 1 - i] + 1


def report(k):
    code = k.integer()
    with k.when(code != 0):
        k.fail(code)


def sum_rows(k):
    total = k.table()
    for i in k.range(k.band_start, k.band_stop):
        total[0] += i


def chain():
    """Steps of one part or many, each of which reads what all parts of the one before wrote."""
    steps = []
    for i, rows in enumerate([7, SIZE, SIZE, SIZE, 100, 1, SIZE, 333] * 5):
        args = [Address(1 + i % 2), Address(2 - i % 2), SIZE]
        steps.append(Step([Call(kernel(reverse_and_count), args)], Grid(SIZE, 1, rows, 1)))
    return StepTable(steps)


def check_chain(threads, timed=False):
    use_numba_from_now()
    a, b = np.arange(SIZE), np.zeros(SIZE, np.int64)
    outcome = chain().run([0, a.ctypes.data, b.ctypes.data], threads, timed=timed)
    np.testing.assert_array_equal(a, np.arange(SIZE) + 40)
    return outcome


def in_new_process(code, **environment):
    """Run `code` with this module's names, and return what it prints."""
    script = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n{code}"
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parents[3],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    ).stdout.strip()


@pytest.mark.parametrize("threads", [1, 2, 3, 17])
def test_each_step_sees_all_of_the_one_before(threads):
    assert check_chain(threads) == (0, None)


def test_a_timed_run_has_a_time_for_each_step():
    seconds = check_chain(2, timed=True).seconds
    assert seconds.shape == (40,) and (seconds >= 0).all() and seconds.sum() > 0


def test_empty_tables_and_steps():
    assert StepTable([]).run(threads=2).error == 0
    assert (
        StepTable([Step([Call(kernel(report), [1])], Grid(0, 1, 1, 1))]).run(threads=2).error == 0
    )


def test_a_part_has_its_own_address():
    totals = np.zeros(3, np.int64)
    call = Call(kernel(sum_rows), [Address(0, totals.ctypes.data, per_part=8)])
    StepTable([Step([call], Grid(10, 1, 2, 1, parts=3))]).run(threads=2)
    assert totals.tolist() == [1, 14, 30]


@pytest.mark.parametrize("code", [0, 5])
def test_only_a_failure_skips_later_steps(code):
    total, tiles = np.zeros(1, np.int64), Grid(4, 1, 1, 1)
    first = Step([Call(kernel(report), [code])], tiles)
    outcome = StepTable(
        [first, Step([Call(kernel(sum_rows), [total])], tiles._replace(parts=1))]
    ).run(threads=2)
    assert (outcome.error, total[0]) == (code, 0 if code else 6)


def check_concurrent_callers():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_chain(2), range(40)))


def test_concurrent_callers():
    check_concurrent_callers()
    in_new_process("check_concurrent_callers()", NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_run():
    code = """
check_chain(2)
if os.fork() == 0:
    check_chain(2)
    os._exit(0)
print(os.wait()[1], "legato.runtime.execute.parallel" in sys.modules)"""
    assert in_new_process(code) == "0 True"


def test_numbas_region_is_cached_with_the_kernels_and_survives_damage(tmp_path):
    code = """
check_chain(2)
print(bool(sys.modules["legato.runtime.execute.parallel"]._region.stats.cache_hits))"""
    assert in_new_process(code, LEGATO_CACHE_DIR=tmp_path) == "False"
    assert in_new_process(code, LEGATO_CACHE_DIR=tmp_path) == "True"
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(file.read_bytes().replace(b"\x48", b"\xcc"))
    assert in_new_process(code, LEGATO_CACHE_DIR=tmp_path) == "False"


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_a_cached_region_loads_none_of_numbas_compiler_which_still_works(layer):
    check_chain(2)
    code = """
check_chain(2)
print("numba.np.arraymath" in sys.modules)
import numba
print(numba.njit(lambda n: np.arange(n).sum())(5))
check_chain(2)"""
    assert in_new_process(code, NUMBA_THREADING_LAYER=layer).split() == ["False", "10"]


def test_the_first_result_does_not_wait_for_numba():
    code = """
import legato
session = legato.Session("samples/digits/model.onnx", 2)
for _ in range(2):
    session.run(None, {"image": np.zeros((999, 1, 8, 8), np.float32)})
    print("numba" in sys.modules, end=" ")"""
    assert in_new_process(code) == "False True"


def test_a_numba_that_fails_to_load_is_reported_once():
    code = """
import warnings
sys.modules["numba"] = None
with warnings.catch_warnings(record=True, action="always") as caught:
    check_chain(2), check_chain(2)
print(*(each.message for each in caught), sep="\\n")"""
    (line,) = in_new_process(code).splitlines()
    assert line.startswith("numba failed to load (ModuleNotFoundError")


def test_one_thread_needs_no_numba():
    assert in_new_process("check_chain(1); print('numba' in sys.modules)") == "False"


def test_the_cache_is_reused_and_survives_damage(tmp_path):
    code = """
from tests.runtime.compilations import record_compilations
compiled = record_compilations()
check_chain(1)
print(len(compiled))"""
    assert in_new_process(code, LEGATO_CACHE_DIR=tmp_path) == "4"
    damaged = next((tmp_path / "kernels").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert in_new_process(code, LEGATO_CACHE_DIR=tmp_path) == "1"
    assert in_new_process(code, LEGATO_CACHE_DIR=damaged / "not a folder") == "4"
