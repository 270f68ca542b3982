"""The checks of robustness that are too big for the tests. Run it from a checkout, on Linux.

    python benchmarks/robustness.py mutate [--count N] [--first SEED]
    python benchmarks/robustness.py chain [--nodes N]
    python benchmarks/robustness.py shapes [--count N]
    python benchmarks/robustness.py large [--layers N]

The exit status is 1 if a check fails.
"""

import faulthandler
import multiprocessing
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import click
import numpy as np
import onnx
from timing import peak_megabytes, python

import legato

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import large_models, mutation

PATIENCE = 10  # seconds of CPU time for one mutant
WORST_RATIO = 13  # of the times for a chain and for a tenth of it
MOST_GROWTH = 32  # MB
MOST_MEMORY = 1.3  # for `legalize`, over the size of the weights
OUTCOMES = ["load", *mutation.JOBS, "traceback"]


@click.group(help=__doc__)
def main():
    warnings.simplefilter("ignore")


def try_mutants(seed, stop, counts):
    faulthandler.enable()
    faulthandler.register(signal.SIGVTALRM, chain=True)
    while seed.value < stop:
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        try:
            outcomes = mutation.finished_jobs(mutation.mutant(seed.value))
        except Exception:
            print(f"seed {seed.value}: {traceback.format_exc(-4)}", flush=True)
            outcomes = ["traceback"]
        for outcome in outcomes:
            counts[OUTCOMES.index(outcome)] += 1
        seed.value += 1
        if seed.value % 1000 == 0:
            print(f"before seed {seed.value}: {dict(zip(OUTCOMES, counts))}", flush=True)


@main.command()
@click.option("--count", default=10_000)
@click.option("--first", default=0)
def mutate(count, first):
    """Every job on a damaged model ends in a result or a LegatoError."""
    fork, deaths = multiprocessing.get_context("fork"), Counter(crash=0, hang=0)
    seed, counts = fork.Value("q", first, lock=False), fork.Array("q", len(OUTCOMES), lock=False)
    while seed.value < first + count:
        worker = fork.Process(target=try_mutants, args=(seed, first + count, counts))
        worker.start()
        worker.join()
        if worker.exitcode:
            death = "hang" if worker.exitcode == -signal.SIGVTALRM else "crash"
            print(f"seed {seed.value}: {death}", flush=True)
            deaths[death] += 1
            seed.value += 1
    *results, tracebacks = counts
    print(f"{count} mutants; results: {dict(zip(OUTCOMES, results))}")
    print(f"{tracebacks} tracebacks, {deaths['crash']} crashes, {deaths['hang']} hangs")
    sys.exit(bool(tracebacks or deaths.total()))


@main.command()
@click.option("--nodes", default=100_000)
@click.argument("names", nargs=-1)
def chain(nodes, names):
    """Ten times the nodes take about ten times as long, in every command."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{count}.onnx" for count in (nodes // 10, nodes)]
        for path, count in zip(paths, (nodes // 10, nodes)):
            onnx.save(large_models.chain(count), path)
        out = ["-o", f"{folder}/out.onnx"]
        commands = {
            "inspect": [],
            "convert": [*out, "--opset", "13", "--simplify"],
            "legalize": out,
            "grad": [*out, "--wrt", "x"],
            "run": ["--threads", "1"],
        }
        ratios = []
        for name in names or commands:
            costs = (python("-m", "legato", name, path, *commands[name]) for path in paths)
            short, long = (cost.cpu_seconds for cost in costs)
            ratios.append(long / short)
            print(f"{name:9} {short:6.1f} s {long:6.1f} s   x{long / short:.1f}", flush=True)
    sys.exit(max(ratios) > WORST_RATIO)


@main.command()
@click.option("--count", default=1000)
def shapes(count):
    """One session meets many input shapes, the largest first, and its memory stays bounded."""
    session, peaks = legato.Session(mutation.SAMPLES / "attention.onnx"), []
    for batch, length in sorted(((1 + i % 4, 1 + i // 4) for i in range(count)), key=np.prod)[::-1]:
        session.run(None, {"x": np.zeros((batch, length, 32), np.float32)})
        peaks.append(peak_megabytes())
    early, last = peaks[count // 5], peaks[-1]
    print(f"peak memory: {early:.0f} MB after {count // 5} shapes, {last:.0f} MB after {count}")
    sys.exit(last - early > MOST_GROWTH)


@main.command()
@click.option("--layers", default=36, help="Of 64 MiB each.")
def large(layers):
    """A model with over 2 GB of weights goes through convert, legalize, grad and run."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, out, results = folder / "model.onnx", folder / "out.onnx", folder / "results.npz"
        size = large_models.save_heavy(model, layers, width := 4096)
        np.save(folder / "x.npy", x := np.arange(width, dtype=np.float32)[None])
        commands = {
            "convert": [model, "-o", out, "--opset", 13],
            "legalize": [model, "-o", out],
            "grad": [out, "-o", out, "--wrt", "x", "--loss", "sum"],
            "run": [out, "--input", folder / "x.npy", "-o", results],
        }
        costs = {name: python("-m", "legato", name, *rest) for name, rest in commands.items()}
        peaks = {name: cost.megabytes * 1e6 / size for name, cost in costs.items()}
        np.testing.assert_array_equal(np.load(results)["y"], np.roll(x, layers))
        np.testing.assert_array_equal(np.load(results)["x_grad"], x > 0)
    print(f"peak memory over the {size / 1e9:.1f} GB of weights, with mapped pages:")
    print(", ".join(f"{name} x{peak:.2f}" for name, peak in peaks.items()))
    sys.exit(peaks["legalize"] > MOST_MEMORY)


if __name__ == "__main__":
    main()
