"""Run the scripts whose tables docs/performance.md shows. Needs the `bench` extra.

    python benchmarks/all.py [NAME ...] [--write] [--saved] [--column] [--results FOLDER]

The page is the list: each table stands between `<!-- benchmarks/SCRIPT.py ARGUMENTS -->` and
`<!-- end -->`. A NAME picks a script (`speed`) or one of its tables (`speed-infer`). The exit
status is 1 if a script fails. Nothing else should run meanwhile.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import cpus
import headline
from reporting import tables_in
from timing import timed

ROOT = Path(__file__).resolve().parents[1]
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
BLOCK = re.compile(r"^<!-- (?!end)([^\n]+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
PACKAGES = ("llvmlite", "numba", "onnxruntime", "torch")
FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_tile", "asimddp")


def name_of(marker: str) -> str:
    """`speed-infer` for `benchmarks/speed.py infer --rounds 3`."""
    script, *arguments = marker.split(" --")[0].split()
    return "-".join([Path(script).stem, *arguments])


def commands() -> dict[str, str]:
    markers = BLOCK.findall(PAGE.read_text(encoding="utf-8"))
    return {name_of(marker): marker for marker in markers if marker.startswith("benchmarks/")}


def machine() -> str:
    """The table of the hardware and versions that figures taken now depend on."""
    info = Path("/proc/cpuinfo")
    cpu = dict(re.findall(r"(.+?)\s*: (.*)", info.read_text())) if info.exists() else {}
    model = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        model += f" (family {cpu['cpu family']}, model {cpu['model']})"
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    installed = {each.name: each.version for each in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    rows = {
        "CPU": f"{model}, {os.cpu_count()} cores",
        "Instructions": ", ".join(feature for feature in FEATURES if feature in flags),
        "Software": ", ".join(
            [platform.system(), f"Python {platform.python_version()}", *versions]
        ),
    }
    return "| Machine | |\n|---|---|\n" + "".join(f"| {k} | {v} |\n" for k, v in rows.items())


def start_on_this_machine(results: Path, names: list[str]) -> None:
    """Forget the tables that were saved on another, so that the page never mixes two."""
    results.mkdir(parents=True, exist_ok=True)
    described, here = results / "machine.md", machine()
    if not described.exists() or described.read_text(encoding="utf-8") != here:
        for name in names:
            (results / f"{name}.md").unlink(missing_ok=True)
    described.write_text(here, encoding="utf-8")


def run(command: str) -> str | None:
    """Show a script's output as it comes, and return it, or None if the script fails."""
    print(f"\n$ python {command}", flush=True)
    arguments, lines = [sys.executable, "-X", "utf8", *command.split()], []
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as script:
        for line in script.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return None if script.returncode else "".join(lines)


def measure(command: str, file: Path) -> bool:
    """Save a script's tables. One that prints none has failed too."""
    file.unlink(missing_ok=True)
    seconds, output = timed(run, command)
    print(f"({seconds:.0f} s)")
    if tables := tables_in(output or ""):
        file.write_text(tables, encoding="utf-8")
    return bool(tables)


def write(results: Path, only_column: bool) -> None:
    """Put the saved tables into the page and the README, and draw the picture."""
    tables = {file.stem: file.read_text(encoding="utf-8") for file in results.glob("*.md")}
    needed = [name for name, *_ in cpus.SOURCES] if only_column else commands()
    if missing := [name for name in ("machine", *needed) if name not in tables]:
        sys.exit(f"nothing is written, since {results} lacks {', '.join(missing)}")
    text = PAGE.read_text(encoding="utf-8")
    before = tables_in(next(block[0] for block in BLOCK.finditer(text) if block[1] == "cpus"))
    tables["cpus"] = cpus.table(before, tables)
    if only_column:
        PAGE.write_text(text.replace(before, tables["cpus"]), encoding="utf-8")
        return
    tables["headline"] = headline.table(tables)

    def filled(block: re.Match[str]) -> str:
        return f"<!-- {block[1]} -->\n\n{tables[name_of(block[1])]}\n<!-- end -->"

    for page in (PAGE, README):
        page.write_text(BLOCK.sub(filled, page.read_text(encoding="utf-8")), encoding="utf-8")
    headline.plot(tables, PAGE.with_suffix(".png"))


def measure_all(names: list[str], results: Path) -> None:
    known = commands()
    picks = {name: {name, name.split("-")[0]} for name in known}
    if unknown := set(names).difference(*picks.values()):
        sys.exit(f"the page has no {', '.join(sorted(unknown))}; it has {', '.join(known)}")
    chosen = [name for name in known if not names or picks[name].intersection(names)]
    if run("benchmarks/models.py") is None:
        sys.exit("failed: benchmarks/models.py")
    start_on_this_machine(results, list(known))
    failed = [known[name] for name in chosen if not measure(known[name], results / f"{name}.md")]
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(commands()))
    parser.add_argument("--write", action="store_true", help="put the saved tables into the docs")
    parser.add_argument("--saved", action="store_true", help="only do that, and run nothing")
    parser.add_argument("--column", action="store_true", help="write only this CPU's column")
    parser.add_argument(
        "--results", type=Path, default=ROOT / "build" / "benchmarks", help="where tables are saved"
    )
    options = parser.parse_args()
    if not options.saved:
        measure_all(options.names, options.results)
    if options.write or options.saved or options.column:
        write(options.results, options.column)
