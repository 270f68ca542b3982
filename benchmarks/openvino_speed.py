"""The time on OpenVINO of a model that is legalized for it, over that of the original.

    python benchmarks/openvino_speed.py [NAME ...] [--engine-python PATH]

Both run on one thread in float32, in alternating rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from catalog import inputs, model_file
from reporting import MarkdownTable, time_cells
from timing import PairedTimes, compare

IN_ENGINE = """import sys
sys.path.insert(0, sys.argv[1])
from openvino_speed import print_times
print_times(*sys.argv[2:])"""


def print_times(name: str, legal: str) -> None:
    """This runs in the engine's Python, which need not have Legato."""
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    models = (openvino.Core().compile_model(x, "CPU", settings) for x in (legal, model_file(name)))
    print(json.dumps(compare(*(partial(model, inputs(name)) for model in models))))


def measure(name: str, engine_python: str) -> PairedTimes:
    import legato

    with tempfile.TemporaryDirectory() as folder:
        legato.load(model_file(name)).legalize("openvino").save(legal := f"{folder}/model.onnx")
        command = [engine_python, "-c", IN_ENGINE, str(Path(__file__).parent), name, legal]
        return PairedTimes(*json.loads(subprocess.check_output(command).splitlines()[-1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--engine-python", default=sys.executable)
    options = parser.parse_args()
    table = MarkdownTable("Model", "Legalized ms", "Original ms", "Ratio")
    for name in options.names:
        table.add(name, *time_cells(measure(name, options.engine_python)))
