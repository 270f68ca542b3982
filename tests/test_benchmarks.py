"""`benchmarks/all.py` on the real page, with stand-ins for the scripts, so nothing is timed."""

import importlib
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("resource", reason="the benchmarks read POSIX's counts of memory and time")

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"<!-- benchmarks/(.*) -->", PAGE)
STAND_IN = """import sys
print("| Model | Steady | First result | Whole job | Memory | Time ratio | Of the peak |")
print("|---|---|")
print("what a library prints")
print("| ran", *sys.argv, "| 1 | 1 | 1 | 1 | 1 | 1 |")
print("| Geometric mean | 0.11 | 0.22 | 0.33 | 0.44 | 0.55 | 1 |")
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    for script in ["models.py", *(command.split()[0] for command in COMMANDS)]:
        assert (tmp_path / "benchmarks" / script).exists()
        (tmp_path / "benchmarks" / script).write_text(STAND_IN)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "performance.md").write_text(PAGE, encoding="utf-8")
    (tmp_path / "README.md").write_text("Before\n<!-- headline -->\n<!-- end -->\nAfter\n")
    return tmp_path


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def run_all(checkout, *arguments):
    command = [sys.executable, checkout / "benchmarks" / "all.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def page_of(checkout):
    return (checkout / "docs" / "performance.md").read_text(encoding="utf-8")


def saved(checkout):
    return {file.stem for file in (checkout / "build" / "benchmarks").iterdir()} - {"machine"}


def prose(page):
    return re.sub(r"<!-- .*?<!-- end -->", "", page, flags=re.DOTALL)


def test_the_page_has_no_figure_outside_its_scripts_tables():
    assert not re.findall(r"\d\.\d|\d ?(?:%|[µm]?s\b|[MG]B|GFLOP)|---:", prose(PAGE))


def test_one_run_fills_every_table_and_draws_the_picture(checkout):
    pytest.importorskip("matplotlib")
    assert run_all(checkout, "--write").returncode == 0
    page = page_of(checkout)
    assert re.findall(r"\| ran benchmarks/(.*?) \|", page) == COMMANDS
    assert prose(page) == prose(PAGE)
    assert "what a library prints" not in page
    readme = (checkout / "README.md").read_text()
    assert re.search(r"(?s)^Before.*whole job[^\n]*0\.33.*After", readme)
    assert (checkout / "docs" / "performance.png").exists()


def test_a_cpu_fills_its_own_column_and_keeps_the_others(checkout, benchmark_module):
    cells = benchmark_module("reporting").cells
    run_all(checkout, "serving", "speed-train", "single_ops")
    machine = "| Machine | |\n|---|---|\n| CPU | Some |\n| Instructions | avx2, avx_vnni |\n"
    (checkout / "build" / "benchmarks" / "machine.md").write_text(machine)
    assert run_all(checkout, "--saved", "--column").returncode == 0
    block = re.compile(r"(?s)<!-- cpus -->\n\n(.*?)\n<!-- end -->")
    before, after = (block.search(page)[1] for page in (PAGE, page_of(checkout)))
    assert cells(after, "AVX2 and VNNI")["Requests: ran benchmarks/serving.py"] == "1"
    assert cells(before, "AVX2").items() <= cells(after, "AVX2").items()
    assert block.sub("", page_of(checkout)) == block.sub("", PAGE)


@pytest.mark.parametrize("source", [STAND_IN + "sys.exit(3)", "print('no table')"])
def test_a_script_that_fails_is_named_and_the_page_stays(checkout, source):
    run_all(checkout, "serving")
    (checkout / "benchmarks" / "serving.py").write_text(source)
    outcome = run_all(checkout, "serving", "transforms", "--write")
    assert (outcome.returncode, outcome.stderr) == (1, "failed: benchmarks/serving.py\n")
    assert saved(checkout) == {"transforms"}
    assert "lacks serving" in run_all(checkout, "--saved").stderr
    assert page_of(checkout) == PAGE


def test_nothing_runs_unless_the_models_are_built(checkout):
    (checkout / "benchmarks" / "models.py").write_text("raise SystemExit(1)")
    outcome = run_all(checkout)
    assert (outcome.returncode, outcome.stderr) == (1, "failed: benchmarks/models.py\n")


def test_a_name_picks_a_script_or_one_of_its_tables(checkout):
    assert run_all(checkout, "written", "speed-train").returncode == 0
    assert saved(checkout) == {"written-legalize", "written-grad", "speed-train"}
    assert "the page has no sped" in run_all(checkout, "sped").stderr


def test_another_machines_tables_are_forgotten(checkout):
    run_all(checkout, "serving")
    (checkout / "build" / "benchmarks" / "machine.md").write_text("another")
    run_all(checkout, "transforms")
    assert saved(checkout) == {"transforms"}


def test_a_ratio_is_the_median_of_alternating_rounds(benchmark_module, monkeypatch):
    timing = benchmark_module("timing")
    monkeypatch.setattr(timing, "PAUSE", 0)
    clock = partial(next, iter([1, 2, 9, 3, 4, 16]))
    assert timing.alternate(clock, clock, 3) == (4, 3, 0.5)


def test_a_sides_peak_memory_leaves_out_its_parents(benchmark_module):
    timing, ballast = benchmark_module("timing"), np.ones(200_000_000, np.uint8)
    with timing.SideProcess(np.ones, 50_000_000, np.uint8) as side:
        assert side.call(len) == 50_000_000
        assert 50 < side.peak_megabytes() < ballast.nbytes / 1e6


def test_only_ratios_have_a_geometric_mean(benchmark_module, capsys):
    reporting = benchmark_module("reporting")
    table = reporting.MarkdownTable("Model", "ms", "Ratio")
    table.add("a", 1234.4, reporting.Ratio(0.5))
    table.add("b", 1.234, reporting.Ratio(8))
    table.add_means()
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert rows == ["| a | 1,234 | 0.50 |", "| b | 1.23 | 8.00 |", "| Geometric mean |  | 2.00 |"]
