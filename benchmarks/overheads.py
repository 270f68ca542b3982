"""The costs beside the arithmetic: starting a process, a call, attention's memory.

python benchmarks/overheads.py [startup] [calls] [generate] [attention]
"""

import sys
import tempfile
from functools import partial

import numpy as np
import onnx
from catalog import DIGITS, MODELS, Feeds, legato_session, model_file, onnxruntime_session
from reporting import MarkdownTable, time_cells
from timing import PairedTimes, compare, in_new_process, medians, peak_megabytes, python

PEER = """import sys, numpy, onnxruntime
results = onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
print([(y.shape, y.min(), y.max()) for y in results])"""
GROWING = """<ir_version: 10, opset_import: ["": 18]> g (float[k] x, int64 count) => (float[m] y) {
    y = Loop(count, "", x) <body = g (int64 i, bool go, float[n] old) => (bool go2, float[l] new) {
        go2 = Identity(go)
        mean = ReduceMean(old)
        new = Concat<axis = 0>(old, mean)
    }>
}"""


def startup(rounds: int = 3) -> None:
    model, feeds = model_file("minilm"), MODELS / "minilm" / "inputs.npz"
    run = partial(python, "-m", "legato", "run", model, "--input", feeds)
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            cached = partial(run, LEGATO_CACHE_DIR=cache, NUMBA_CACHE_DIR=cache)
            times.append(
                [x.seconds for x in (cached(), cached(), python("-c", PEER, model, feeds))]
            )
    cold, warm, peer = zip(*times)
    table = MarkdownTable("`legato run` on minilm", "Legato s", "onnxruntime s", "Ratio")
    table.add("With an empty cache", *time_cells(medians(zip(cold, peer)), 1))
    table.add("With a warm cache", *time_cells(medians(zip(warm, peer)), 1))


def beside_onnxruntime(model: bytes, feeds: Feeds) -> PairedTimes:
    sessions = legato_session(model), onnxruntime_session(model)
    return compare(*(partial(session.run, None, feeds) for session in sessions))


def calls(iterations: int = 1000) -> None:
    table = MarkdownTable("Small work", "Legato µs", "onnxruntime µs", "Ratio")
    feeds = {"image": np.ones((1, 1, 8, 8), np.float32)}
    times = beside_onnxruntime((DIGITS / "model.onnx").read_bytes(), feeds)
    table.add("A call on the digits sample", *time_cells(times, 1e6))
    feeds = {"x": np.ones(20, np.float32), "count": np.array(iterations)}
    times = beside_onnxruntime(onnx.parser.parse_model(GROWING).SerializeToString(), feeds)
    table.add("An iteration of a Loop whose state grows", *time_cells(times, 1e6 / iterations))


def generate(count: int = 64) -> None:
    """Both sides must give the same answer."""
    from transformers import AutoTokenizer

    import legato

    model, question = model_file("smollm-int4"), "Tell me a long story about a lighthouse."
    session, tokenizer = legato_session(model), AutoTokenizer.from_pretrained(model.parent)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    names = [x.name for x in session.get_inputs() if x.name.startswith("past")]

    def bare(session: legato.Session) -> list[int]:
        ids, new, cache = list(prompt), prompt, [np.zeros((1, 3, 0, 64), np.float32)] * len(names)
        for _ in range(count):
            feeds = {"input_ids": np.array([new]), "attention_mask": np.ones((1, len(ids)), int)}
            logits, *cache = session.run(None, feeds | dict(zip(names, cache)))
            new = [int(logits[0, -1].argmax())]
            ids += new
        return ids[len(prompt) :]

    ours = partial(legato.generate, prompt=question, max_new_tokens=count)
    if ours(session) != tokenizer.decode(bare(session)):
        raise SystemExit("the sides disagree: their answers differ")
    table = MarkdownTable("smollm-int4", "`generate` ms", "`Session` calls ms", "Ratio")
    times = compare(partial(ours, session), partial(bare, session), rounds=9)
    table.add(f"An answer of {count} tokens", *time_cells(times, 1e3))
    times = compare(lambda: ours(legato_session(model)), lambda: bare(legato_session(model)), 3)
    table.add("The same, in a new session", *time_cells(times, 1e3))


def attention_megabytes(tokens: int) -> float:
    """What running it forward and backward adds to the peak of a process that has its kernels."""
    from single_ops import case

    def run(length: int) -> float:
        case("", "Attention", *[(1, 8, length, 64)] * 3, wrt=[0, 1, 2], is_causal=1).run()
        return peak_megabytes()

    before = run(64)
    return run(tokens) - before


def attention() -> None:
    table = MarkdownTable("Attention's gradients, 8 heads of 64", "MB")
    for tokens in (2048, 8192):
        table.add(f"{tokens:,} tokens", in_new_process(attention_megabytes, tokens))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (startup, calls, generate, attention)}
    for name in sys.argv[1:] or parts:
        parts[name]()
