"""A session refuses what would harm the process, and lives through what its users do to it."""

import dataclasses
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import legato
from legato.errors import ModelError
from legato.runtime import routine
from legato.runtime.codegen import cache
from legato.runtime.planning import formulas
from legato.runtime.planning.views import View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.stage import Stage
from tests.textual import noise, parsed

SOFTPLUS = "(float[n, 300] x) => (float[n, 300] y) { y = Softplus (x) }"


def run(text, **feeds):
    return legato.Session(parsed(text)).run(None, feeds)


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Gather <axis = 1> (x, i)", (2,)),
        ("GatherElements <axis = 1> (x, i)", (2, 3)),
        ("GatherND (x, i)", (1, 2)),
        ("ScatterElements <axis = 1> (x, i, x)", (2, 3)),
        ("ScatterND (x, i, x)", (2, 3, 2)),
        ("NegativeLogLikelihoodLoss (x, i)", (2,)),
        ("SoftmaxCrossEntropyLoss (x, i)", (2,)),
    ],
)
def test_an_index_out_of_range_names_the_node(node, shape, index):
    indices = np.zeros(shape, np.int64)
    indices.flat[-1] = index
    text = f"(float[2, 3] x, int64{list(shape)} i) => (y) {{ y = {node} }}"
    with pytest.raises(legato.LegatoError, match=r"node 'n0'.*out of range"):
        run(text, x=noise(2, 3), i=indices)


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod <fmod = 1>"])
def test_integer_division_never_traps(op):
    session = legato.Session(parsed(f"(int32[1] a, int32[1] b) => (y) {{ y = {op} (a, b) }}"))
    lowest = np.array([-(2**31)], np.int32)
    with pytest.raises(legato.LegatoError, match="node 'n0': integer division by zero"):
        session.run(None, {"a": lowest, "b": [0]})
    assert session.run(None, {"a": lowest, "b": [-1]})[0] == (lowest if op == "Div" else 0)


def test_weights_that_are_fed_an_empty_kernel():
    text = """(float[1, 2, 5] x, float[2, 2, k] w) => (y) {
        y = ConvTranspose <kernel_shape = [3]> (x, w)
    }"""
    with pytest.raises(legato.LegatoError, match=r"the kernel .* is empty"):
        run(text, x=noise(1, 2, 5), w=noise(2, 2, 0))


@pytest.mark.parametrize("size", [2**40, 2**62])
@pytest.mark.parametrize(
    "nodes",
    [
        "s = Constant <value_ints = [N]> () y = Expand (x, s)",
        "s = Constant <value_ints = [N, 1, 1]> () y = Tile (x, s)",
        "s = Constant <value_ints = [N, 4]> () y = ConstantOfShape (s)",
        "n = Constant <value_int = N> () a = Size (x) r = Range (a, n, a) y = ReduceMax (r)",
        "s = Constant <value_ints = [0, 0, N, 0, 0, 0]> () p = Pad (x, s) y = ReduceMax (p)",
        "y = Conv <pads = [N, 0]> (x, x)",
        "c = Constant <value = float[1,1,1] {1}> () y = Conv <pads = [N, 0], strides = [N]> (c, c)",
        "w = Concat <axis = 2> (x, x) y = ConvTranspose <strides = [N]> (w, w)",
        "y = MaxPool <kernel_shape = [N], pads = [N, 0]> (x)",
        "s = Constant <value_ints = [N, 1]> () e = Expand (x, s) p = MatMul (e, x) y = Max (p)",
        "s = Constant <value_ints = [N]> () e = Expand (x, s) y = ArgMax <axis = 2> (e)",
        "s = Constant <value_ints = [1, N]> () c = ConstantOfShape (s) y = MatMul (x, c)",
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(nodes, size):
    text = f"(float[1, 1, 1] x) => (y) {{ {nodes} }}"
    with pytest.raises(legato.LegatoError, match=r"needs .* GiB of memory|impossible shape"):
        run(text.replace("N", str(size)), x=noise(1, 1, 1))


@pytest.mark.parametrize(
    "nodes",
    [
        "b = Cast <to = 3> (x) s = Constant <value_ints = [9, 9]> () y = Pad (b, s, v)",
        "i = Cast <to = 7> (x) y = Sqrt (i)",
        "b = Cast <to = 9> (x) y = MatMul (b, b)",
        "s = Constant <value_ints = [-60, -60]> () y = Pad (x, s)",
    ],
)
def test_operands_that_do_not_fit_reach_no_kernel(nodes):
    with pytest.raises(legato.LegatoError, match=r"node 'n[12]'"):
        run(f"(float[99] x, double v) => (y) {{ {nodes} }}", x=noise(99), v=1)


@pytest.mark.parametrize("offset", [-1, 1])
def test_a_loop_that_would_leave_its_buffer_is_not_planned(offset):
    whole = View.new(np.dtype(np.float32), [8])
    shifted, work = View(whole.buffer, offset, whole.axes), Worklist(1, None)
    for source, target in ((whole, shifted), (shifted, whole)):
        with pytest.raises(ModelError, match="do not fit"):
            work.write(formulas.load(source), target)


def test_one_session_serves_many_threads_and_its_results_stay_valid():
    session = legato.Session(parsed(SOFTPLUS), threads=2)
    inputs = [noise(300 + seed % 3, 300, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        rows = list(pool.map(lambda x: session.run(None, {"x": x})[0][5:], inputs))
    for x, y in zip(inputs, rows):
        np.testing.assert_allclose(y, np.logaddexp(0, x[5:]), rtol=1e-5)


def test_many_plans_are_not_all_kept():
    text = "(float n) => (y) { zero = Sub (n, n) one = Div (n, n) y = Range (zero, n, one) }"
    stages_before = [x for x in gc.get_objects() if type(x) is Stage]
    session = legato.Session(parsed(text), threads=1)
    for count in range(1, 2 * routine.MOST_STAGES):  # a float that decides a shape is compiled in
        assert session.run(None, {"n": count})[0].tolist() == list(range(count))
    gc.collect()
    stages = [x for x in gc.get_objects() if type(x) is Stage]
    assert len(stages) - len(stages_before) <= routine.MOST_STAGES + 2


def test_a_model_with_more_stages_than_the_cache_holds_is_planned_once():
    count = routine.MOST_STAGES + 5
    links = (f"i{k} = NonZero (t{k}) t{k + 1} = Squeeze (i{k}, first)" for k in range(count))
    text = f"(int64[n] t0) => (t{count}) {{ {' '.join(links)} }}"
    session, plans = legato.Session(parsed(text, first=[0])), []
    feeds = {"t0": np.ones(count // 2 + 3, np.int64)}
    session.run(None, feeds)
    session.program.resources.on_plan = lambda nodes, plan: plans.append(plan)
    assert session.run(None, feeds)[0].tolist() == [0, 1, 2]
    assert not plans


def test_ctrl_c_stops_a_loop_and_the_session_goes_on():
    text = """(int64 n, float x) => (float y) {
        y = Loop <body = b (int64 i, bool c, float s) => (bool c, float r) { r = Neg (s) }> (n, , x)
    }"""
    session = legato.Session(parsed(text))
    assert session.run(None, {"n": 2, "x": 1}) == [1]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            session.run(None, {"n": 2**62, "x": 1})
    finally:
        signal.signal(signal.SIGINT, before)
    assert session.run(None, {"n": 3, "x": 1}) == [-1]


def started(code, **environment):
    """A process in which `check(rows)` runs one session on that many rows."""
    script = f"""
import os, numpy as np, legato
from tests.runtime.compilations import record_compilations
from tests.textual import noise, parsed
session = legato.Session(parsed({SOFTPLUS!r}), threads=int(os.environ["THREADS"]))
def check(rows):
    x = noise(rows, 300)
    np.testing.assert_allclose(session.run(None, dict(x=x))[0], np.logaddexp(0, x), rtol=1e-5)
{code}"""
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        text=True,
    )


def printed(process):
    output = process.communicate(timeout=120)[0].strip()
    assert process.returncode == 0
    return output


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_session_works_in_a_forked_child():
    code = """
check(500)
if os.fork() == 0:
    check(500), check(600)
    os._exit(0)
check(700)
print(os.wait()[1])"""
    assert printed(started(code, THREADS=2)) == "0"


def test_two_processes_fill_one_cache(tmp_path):
    def start():
        code = "compiled = record_compilations(); check(500); print(len(compiled))"
        return started(code, THREADS=1, LEGATO_CACHE_DIR=tmp_path)

    assert max(int(printed(process)) for process in [start(), start()]) > 0
    assert printed(start()) == "0"


def test_a_full_cache_drops_its_oldest_files(tmp_path, monkeypatch):
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    store = dataclasses.replace(cache.KERNELS, most_files=6)
    (kernels := tmp_path / "kernels").mkdir()
    for age in range(6):
        (kernels / str(age)).touch()
        os.utime(kernels / str(age), (100 - age, 100 - age))
    store.write("new", b"code")
    assert sorted(file.name for file in kernels.iterdir()) == ["0", "1", "2", "new"]
