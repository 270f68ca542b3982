"""The time on OpenVINO of a model that is legalized for it, over that of the original.

    python benchmarks/openvino_speed.py [NAME ...] [--engine-python PATH]

Both run on one thread in float32, by turns. The ratio is that of the medians of 30 runs.
"""

import argparse
import subprocess
import sys
import tempfile

from catalog import MODELS

import legato

TIMING = """
import statistics, sys, time
sys.modules["openvino_telemetry"] = None
import numpy, openvino

feeds = dict(numpy.load(sys.argv[1]))
settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
times = {openvino.Core().compile_model(path, "CPU", settings): [] for path in sys.argv[2:]}
for _ in range(33):
    for model, taken in times.items():
        start = time.perf_counter()
        model(feeds)
        taken.append(time.perf_counter() - start)
before, after = (statistics.median(taken[3:]) for taken in times.values())
print(f"{1000 * before:.1f} ms -> {1000 * after:.1f} ms: {after / before:.2f}")
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--engine-python", default=sys.executable)
    options = parser.parse_args()
    for name in options.names:
        original = MODELS / name / "model.onnx"
        with tempfile.TemporaryDirectory() as folder:
            legato.load(original).legalize("openvino").save(legal := f"{folder}/model.onnx")
            print(name, end=": ", flush=True)
            files = [MODELS / name / "inputs.npz", original, legal]
            subprocess.run([options.engine_python, "-c", TIMING, *files], check=True)
