"""Legato's main jobs on the samples. Files go to a temporary folder."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import copytree

# What each command shows, and the exit status that it ends with.
STEPS = [
    (
        "onnxruntime runs this keyword spotter without a complaint, and gets it wrong.",
        "conform samples/spotter.onnx --engine onnxruntime",
        1,
    ),
    (
        "Legato rewrites the one node at fault.",
        "legalize samples/spotter.onnx -o fixed.onnx --target onnxruntime",
        0,
    ),
    ("Now it is right.", "conform fixed.onnx --engine onnxruntime", 0),
    (
        "onnxruntime cannot load this segmenter at all. Legato writes its backward graph,",
        "grad samples/segmenter.onnx -o backward.onnx --wrt '*.weight'",
        0,
    ),
    ("runs that on its own runtime,", "run backward.onnx", 0),
    ("and compares the results with onnxruntime's.", "conform backward.onnx", 0),
]

with tempfile.TemporaryDirectory() as folder:
    copytree(Path(__file__).parent, Path(folder, "samples"))
    for remark, command, status in STEPS:
        print(f"\n# {remark}\n$ legato {command}", flush=True)
        done = subprocess.run([sys.executable, "-m", "legato", *shlex.split(command)], cwd=folder)
        if done.returncode != status:
            sys.exit(f"that should have ended with status {status}, not {done.returncode}")
