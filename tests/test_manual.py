"""The manual's commands and Python examples run, page by page, beside a copy of the samples.

A block that the text before it says to save "as `NAME`:" is written to that file first.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from legato.autodiff import registry as gradients
from tests.commandline import MPIEXEC, legato_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:\bas\s`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
SOURCES = ("legato", "tests", "benchmarks", "samples", "scripts")
# These install something, or are benchmarks.
NOT_RUN = re.compile(r"pip install|benchmarks/")


@pytest.fixture
def beside_the_samples(tmp_path, monkeypatch):
    """The rules that a page registers are forgotten after it."""
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gradients, "_users", {})


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "legato":
        outcome = legato_command(*arguments)
        assert outcome.status == 0, f"{line}\n{outcome.out}{outcome.err}"
        return
    assert program == "mpiexec", f"this test does not know how to run: {line}"
    if MPIEXEC is not None:
        at = arguments.index("legato")
        command = [MPIEXEC, *arguments[:at], sys.executable, "-m", *arguments[at:]]
        subprocess.run(command, check=True, timeout=240)


@pytest.mark.usefixtures("beside_the_samples")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    if page.name == "litert.md":
        pytest.importorskip("ai_edge_litert")
    for name, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if name:
            Path(name).write_text(code, encoding="utf-8")
        elif language == "python" and not re.search(r"\btorch\.onnx\b", code):
            exec(compile(code, page.name, "exec"), {})
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line and not line.startswith("#") and not NOT_RUN.search(line):
                    run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_tour_opens_with_the_output_that_the_readme_shows():
    tour = [sys.executable, ROOT / "samples" / "tour.py"]
    printed = subprocess.run(tour, check=True, capture_output=True, text=True, timeout=600).stdout
    blocks = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    shown = next(code for _, language, code in blocks if language == "console")
    lines = [re.escape(line).replace(r"\.\.\.", ".*") for line in shown.splitlines() if line]
    assert re.search(r"\n(?:.*\n)*?".join(lines), printed.replace(os.sep, "/")), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    files = [path.as_posix() for top in SOURCES for path in (ROOT / top).rglob("*.py")]
    for name in re.findall(r"`(\w+(?:/\w+)+\.py)`", page.read_text(encoding="utf-8")):
        assert any(file.endswith(f"/{name}") for file in files), name
