"""How many files an engine gets right, before and after `legalize --target`.

    python benchmarks/engines.py openvino [--target T] [--engine-python PATH] [--exported]

The files are draws from the probe's sweeps that no probe has seen, with symbolic sizes, or with
`--exported` PyTorch's exports of its own test samples. "Before" is `--target onnx`. A file that
Legato refuses is legalized again at fixed sizes.
"""

import argparse
import collections
import itertools
import warnings
from dataclasses import replace

from exported_ops import exported_samples

import legato
from legato.comparing.difference import Tolerance, difference, magnitude
from legato.engines.process import Engine, EngineError
from legato.probing.samples import one_way
from legato.probing.sweeps import SWEEPS, rows_of

UNSEEN = 9000  # draws of each op that are skipped


def samples():
    """More of the ops that have more forms."""
    for op, (count, _) in SWEEPS.items():
        rows = itertools.islice(rows_of(op), UNSEEN, UNSEEN + (count + 5) // 6)
        drawn = (replace(one_way(row), is_static=False) for row in rows)
        yield from (s for s in drawn if s.expected and all(y.size for y in s.expected.values()))


def verdict(engine, sample, target):
    try:
        module = legato.Model(sample.module).legalize(target).module
    except legato.LegatoError:
        if sample.is_static:
            return "refused"
        return verdict(engine, replace(sample, is_static=True), target)
    try:
        got = engine.run(module, sample.feeds)
    except EngineError:
        return "not run"
    for name, y in sample.expected.items():
        share = 1e-2 if y.dtype == "float16" else 1e-3
        floor = share * max(1 - magnitude(y), 0) if y.dtype.kind == "f" else 0
        if not difference(name, got[name], y, Tolerance(share, floor)).agrees:
            return "wrong"
    return "right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--target")
    parser.add_argument("--engine-python")
    parser.add_argument("--exported", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    before, after = collections.Counter(), collections.Counter()
    with Engine(options.engine, options.engine_python, 10) as engine:
        for sample in exported_samples() if options.exported else samples():
            before[verdict(engine, sample, "onnx")] += 1
            after[said := verdict(engine, sample, options.target or options.engine)] += 1
            if said != "right":
                print(f"{sample.name}: {said}")
    print(f"{engine.title}, {before.total()} files: before {dict(before)}, after {dict(after)}")
