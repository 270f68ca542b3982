"""SmolLM2 with 4-bit weights, by `legato quantize` and by onnxruntime's and NNCF's tools.

    python benchmarks/four_bits.py [TOOL ...] [--folder FOLDER]

It needs the `bench` extra, and `smollm` of `models.py`. All tools have blocks of 32, and those
that calibrate get 32 texts of 128 tokens from Python's language reference. The error is the mean KL
divergence of the next token from the float model's, on onnxruntime. It is taken on 8 other texts,
in which paragraphs of that reference alternate with those of Python's licence.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from calibration import paragraphs
from catalog import Feeds, model_file, onnxruntime_session
from reporting import MarkdownTable
from timing import in_new_process

SOURCE = model_file("smollm")
BLOCK, LENGTH, CALIBRATED, TESTED = 32, 128, 32, 8


def texts() -> tuple[np.ndarray, np.ndarray]:
    """The tokens to calibrate on, and those to test on."""
    from tokenizers import Tokenizer

    calibration, test = paragraphs()
    tokenizer = Tokenizer.from_file(str(SOURCE.with_name("tokenizer.json")))

    def rows(parts: list[str], count: int) -> np.ndarray:
        ids = tokenizer.encode("\n\n".join(parts)).ids
        return np.reshape(ids[: count * LENGTH], (count, LENGTH))

    return rows(calibration, CALIBRATED), rows(test, TESTED)


def feeds(ids: np.ndarray) -> list[Feeds]:
    """One for each text, with an empty cache."""
    rest = {"attention_mask": np.ones((1, LENGTH), np.int64)}
    for x in onnx.load(SOURCE, load_external_data=False).graph.input:
        if x.name.startswith("past"):
            _, heads, _, width = (dim.dim_value for dim in x.type.tensor_type.shape.dim)
            rest[x.name] = np.zeros((1, heads, 0, width or 64), np.float32)
    return [{"input_ids": row[None], **rest} for row in ids]


def by_legato(ids: np.ndarray, path: Path, with_data: bool) -> None:
    import legato

    data = {"input_ids": ids} if with_data else None
    legato.load(SOURCE).quantize(data, weights="int4", block_size=BLOCK).save(path)


def by_onnxruntime(ids: np.ndarray, path: Path, method: str | None = None) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    config = None
    if method == "hqq":
        config = nbits.HQQWeightOnlyQuantConfig(block_size=BLOCK)
    elif method == "gptq":
        config = nbits.GPTQWeightOnlyQuantConfig(feeds(ids), block_size=BLOCK)
    tool = nbits.MatMulNBitsQuantizer(onnx.load(SOURCE), block_size=BLOCK, algo_config=config)
    tool.process()
    onnx.save(tool.model.model, path)


def by_nncf(ids: np.ndarray, path: Path, all_layers: bool = False, **methods: bool) -> None:
    """Unless `all_layers`, the tied table stays in float, which gives the least error.

    NNCF's default, which would give it 8 bits, fails on the table's Transpose.
    """
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    ignored = nncf.IgnoredScope(types=["Gather"], patterns=[] if all_layers else ["/lm_head/.*"])
    model = nncf.compress_weights(
        onnx.load(SOURCE), mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=BLOCK,
        dataset=nncf.Dataset(feeds(ids)) if methods else None, subset_size=len(ids),
        all_layers=True, ignored_scope=ignored, **methods,
    )  # fmt: skip
    onnx.save(model, path)


TOOLS: dict[str, Callable[[np.ndarray, Path], None]] = {
    "legato": partial(by_legato, with_data=True),
    "legato-no-data": partial(by_legato, with_data=False),
    "onnxruntime": by_onnxruntime,
    "onnxruntime-hqq": partial(by_onnxruntime, method="hqq"),
    "onnxruntime-gptq": partial(by_onnxruntime, method="gptq"),
    "nncf": by_nncf,
    "nncf-all-layers": partial(by_nncf, all_layers=True),
    "nncf-awq": partial(by_nncf, awq=True),
    "nncf-awq-scales": partial(by_nncf, awq=True, scale_estimation=True),
}


def written(tool: str, ids: np.ndarray, path: Path) -> float:
    """The CPU seconds that it takes."""
    start = time.process_time()
    TOOLS[tool](ids, path)
    return time.process_time() - start


def log_probabilities(path: Path, ids: np.ndarray) -> np.ndarray:
    session = onnxruntime_session(path)
    logits = np.concatenate([session.run(["logits"], each)[0] for each in feeds(ids)])
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def main(tools: list[str], folder: Path) -> None:
    calibration, test = texts()
    expected = log_probabilities(SOURCE, test)
    table = MarkdownTable("Tool", "KL divergence", "Same next token %", "MB", "CPU seconds")
    for tool in tools:
        path = folder / f"{tool}.onnx"
        seconds = in_new_process(written, tool, calibration, path)
        got = log_probabilities(path, test)
        divergence = (np.exp(expected) * (expected - got)).sum(-1).mean()
        agreed = 100 * np.mean(expected.argmax(-1) == got.argmax(-1))
        size = sum(file.stat().st_size for file in folder.glob(f"{path.name}*"))
        table.add(tool, float(divergence), agreed, size / 1e6, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=", ".join(TOOLS))
    parser.add_argument("--folder", type=Path, help="where the files are kept")
    options = parser.parse_args()
    if unknown := set(options.tools) - set(TOOLS):
        parser.error(f"there is no tool {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        main(options.tools or list(TOOLS), options.folder or Path(scratch))
