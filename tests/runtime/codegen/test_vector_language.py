"""The vector language computes what NumPy does."""

import operator

import numpy as np
import pytest

from legato.runtime.codegen import Call, cpu, fma, kernel, libm, maximum, minimum, where
from legato.runtime.execute.layout import Grid, Step
from legato.runtime.execute.table import StepTable

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
SIZE = 37


def run(write, *args):
    return StepTable([Step([Call(kernel(write), args)], Grid(1, 1, 1, 1))]).run()


def sample(dtype, seed):
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        special = [np.nan, np.inf, -np.inf, 0.5, 1.5, -2.5, 0.0]
        values = np.append(special, 9 * rng.normal(size=SIZE - len(special)))
        return rng.permutation(values).astype(dtype)
    return rng.integers(-100, 100, SIZE).astype(dtype)


def check(formulas, *inputs, lanes=8):
    """Each formula is a pair of functions: on values, and on arrays."""
    with np.errstate(all="ignore"):
        expected = [reference(*inputs) for _, reference in formulas]
    outputs = [np.zeros(SIZE + 1, each.dtype) for each in expected]

    def write(k):
        sources = [k.pointer(each.dtype) for each in inputs]
        targets = [k.pointer(each.dtype) for each in outputs]
        for i in k.range(0, SIZE, lanes):
            mask = k.first(SIZE - i, lanes)
            values = [(source + i).load(lanes, mask, fill=1) for source in sources]
            for target, (formula, _) in zip(targets, formulas):
                (target + i).store(formula(*values), mask)

    run(write, *inputs, *outputs)
    for output, wanted in zip(outputs, expected):
        assert output[SIZE] == 0
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(output[:SIZE], wanted, rtol=1e-5)
        else:
            np.testing.assert_array_equal(output[:SIZE], wanted)


def alike(*functions):
    return [(function, function) for function in functions]


def extremum(k, choose):
    a, b = k.pointer("float32"), k.pointer("float32")
    a.store({"max": maximum, "min": minimum}[choose](a.load(8), b.load(8)))


@pytest.mark.skipif(not cpu.has("sse2"), reason="it names x86's instructions")
@pytest.mark.parametrize("choose", ["max", "min"])
def test_an_extremum_takes_the_instruction_that_is_made_for_it(choose):
    assert f"{choose}ps" in kernel(extremum, choose).assembly()


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_arithmetic_and_comparisons(dtype):
    names = ["add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"]
    formulas = [
        *alike(*(getattr(operator, name) for name in names)),
        *alike(lambda a, b: 3 - abs(a), lambda a, b: -b * 2),
        (maximum, np.maximum),
        (minimum, np.minimum),
        (lambda a, b: maximum(a, 0), lambda a, b: np.maximum(a, 0)),
        (lambda a, b: fma(a, 2, b), lambda a, b: a * 2 + b),
        (lambda a, b: where(a < b, a, 7), lambda a, b: np.where(a < b, a, 7)),
    ]
    check(formulas, sample(dtype, 0), sample(dtype, 1))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bits_and_truncating_division(dtype):
    formulas = [
        *alike(operator.and_, operator.or_, operator.xor, lambda a, b: ~a),
        *alike(lambda a, b: a << (b & 7), lambda a, b: a >> (b & 7)),
        (lambda a, b: a % (b | 1), lambda a, b: np.fmod(a, b | 1)),
        (lambda a, b: a // 7, lambda a, b: (a - np.fmod(a, 7)) // 7),
    ]
    check(formulas, sample(dtype, 0), sample(dtype, 1))


@pytest.mark.parametrize("lanes", [2, 3, 16])
@pytest.mark.parametrize("dtype", FLOATS)
def test_floating_point_functions(dtype, lanes):
    formulas = [
        *alike(operator.truediv, lambda a, b: a.round()),
        (lambda a, b: a.sqrt(), lambda a, b: np.sqrt(a)),
        (lambda a, b: a.floor(), lambda a, b: np.floor(a)),
        (lambda a, b: a.copysign(b), np.copysign),
        (lambda a, b: libm("atan2", a, b), np.arctan2),
        (lambda a, b: a.bitcast(f"i{a.dtype.itemsize}"), lambda a, b: a.view(f"i{a.itemsize}")),
    ]
    check(formulas, sample(dtype, 0), sample(dtype, 1), lanes=lanes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions(dtype):
    x = sample(dtype, 0)
    x = np.abs(np.nan_to_num(x, posinf=0, neginf=0)) if dtype in FLOATS else x
    check(alike(*(operator.methodcaller("astype", target) for target in DTYPES)), x)


@pytest.mark.parametrize("lanes", [2, 4, 16])
def test_horizontal_reductions(lanes):
    x, out = np.random.default_rng(0).normal(size=lanes), np.zeros(6)

    def write(k):
        v, target = k.pointer("float64").load(lanes), k.pointer("float64")
        for i, result in enumerate(
            [*map(v.reduce, (operator.add, operator.mul, maximum, minimum)), (v > 1).any(), v.all()]
        ):
            target[i] = result.astype("float64")

    run(write, x, out)
    np.testing.assert_allclose(out, [x.sum(), x.prod(), x.max(), x.min(), (x > 1).any(), x.all()])


def test_masked_lanes_of_a_gather_or_scatter_touch_no_memory():
    x, out = np.arange(10, dtype=np.float32), np.zeros(10, np.float32)

    def write(k):
        source, target = k.pointer("float32"), k.pointer("float32")
        offsets = k.constant([7, 1 << 50, 2, 5])
        target.scatter(offsets, source.gather(offsets, offsets < 10) + 1, offsets < 6)

    run(write, x, out)
    assert out.tolist() == [0, 0, 3, 0, 0, 6, 0, 0, 0, 0]


def test_loops_branches_and_functions():
    out = np.zeros(12, np.int64)

    def write(k):
        @k.function
        def collatz_steps(start):
            n, steps = k.variable(start), k.variable(0)
            with k.loop(lambda: n.value != 1):
                with k.when(n.value % 2 == 0):
                    n.value //= 2
                with k.otherwise():
                    n.value = 3 * n.value + 1
                steps.value += 1
            return steps.value

        target = k.table()
        for i in k.range(k.integer(), 0, -1):
            with k.when(i == 2):
                k.leave()
            target[i] = collatz_steps(i)

    run(write, out, 9)
    assert out.tolist() == [0, 0, 0, 7, 2, 5, 8, 16, 3, 19, 0, 0]


def test_dtypes_do_not_mix():
    with pytest.raises(TypeError, match="does not mix"):
        kernel(lambda k: k.constant(1, "float32") + k.integer())


@pytest.mark.skipif(not cpu.IS_X86, reason="reads x86 assembly")
def test_the_widest_registers_are_used():
    def write(k):
        x = k.pointer("float32")
        x.store(x.load(cpu.lanes("float32")) * 3)

    assert {16: "xmm", 32: "ymm", 64: "zmm"}[cpu.vector_bytes()] in kernel(write).assembly()
