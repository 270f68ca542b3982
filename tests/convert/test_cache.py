"""`--cache-length`. The truth is the source on onnxruntime, given a whole text at once."""

import numpy as np
import onnx
import pytest

import legato
from legato.convert.cache import padder
from tests import language, oracles
from tests.classifier import run_by_name
from tests.commandline import legato_command
from tests.textual import noise, parsed, shape_of

LENGTH = 8
TEXT = np.array([[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8]])
MASK = "int64[n,total] attention_mask,"
DECODER = """(int64[n,t] input_ids, {mask} float[n,2,p,4] past_key, float[n,2,p,4] past_value)
    => (float[n,t,8] logits, float[n,2,s,4] present_key, float[n,2,s,4] present_value) {{
    e = Gather(table, input_ids)  q = Sin(e)  v = Cos(e)
    {attention}
}}"""
SPELLED = """split = Reshape(q, heads)  k = Transpose<perm = [0, 2, 1, 3]>(split)  w = Cos(k)
    present_key = Concat<axis = 2>(past_key, k)  present_value = Concat<axis = 2>(past_value, w)
    old = Shape(past_key)  past = Gather(old, two)  new = Shape(present_key)  all = Gather(new, two)
    rows = Range(past, all, one)  row = Unsqueeze(rows, second)  columns = Range(zero, all, one)
    turned = Transpose<perm = [0, 1, 3, 2]>(present_key)  scores = MatMul(k, turned)
    {causal}
    {padding}
    biased = Where(seen, masked, lowest)  weights = Softmax<axis = 3>(biased)
    sums = MatMul(weights, present_value)  back = Transpose<perm = [0, 2, 1, 3]>(sums)
    logits = Reshape(back, joined)"""
PADDING = """wide = Unsqueeze(attention_mask, middle)  is_token = Cast<to = 9>(wide)
    masked = Where(is_token, scores, lowest)"""
CAUSAL = {
    "compared": "seen = LessOrEqual(columns, row)",
    "window": """ago = Sub(row, columns)  near = Less(ago, two)  before = GreaterOrEqual(ago, zero)
        seen = And(near, before)""",
    "stored": """begin = Unsqueeze(past, first)  end = Unsqueeze(all, first)
        band = Slice(triangle, begin, end, first)  seen = Slice(band, first, end, second)""",
    "from the end": """end = Unsqueeze(all, first)  begin = Sub(twelve, end)
        tail = Slice(ramp, begin, twelve)  place = Sub(tail, begin)
        seen = LessOrEqual(place, row)""",
    "trilu": """size = Shape<start = 2>(scores)  ones = Expand(yes, size)
        seen = Trilu<upper = 0>(ones, past)""",
}
FUSED = {
    "attention": """logits, present_key, present_value = Attention
        <is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(q, q, v, , past_key, past_value)""",
    "grouped": """sum = ReduceSum<keepdims = 0>(attention_mask, second)  last = Sub(sum, one)
        lasts = Cast<to = 6>(last)  size = Shape(attention_mask)  all = Gather(size, one)
        count = Cast<to = 6>(all)
        logits, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1>(q, q, v, past_key, past_value, lasts, count)""",
}
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "middle": [1, 2]}
CONSTANTS |= {"heads": [0, 0, 2, 4], "joined": [0, 0, 8], "lowest": np.float32(-1e9), "yes": True}
CONSTANTS |= {"table": noise(10, 8), "triangle": np.tri(12, dtype=bool)}
CONSTANTS |= {"twelve": [12], "ramp": np.arange(12)}
KINDS = [*CAUSAL, "maskless", *FUSED]


def decoder(kind="compared"):
    has_mask = kind not in ("maskless", "attention")
    causal = CAUSAL.get(kind, CAUSAL["compared"])
    spelled = SPELLED.format(
        causal=causal, padding=PADDING if has_mask else "masked = Identity(scores)"
    )
    text = DECODER.format(mask=MASK * has_mask, attention=FUSED.get(kind, spelled))
    if kind == "grouped":  # whose heads are 8 wide at least
        text = text.replace("2,p,4", "1,p,8").replace("2,s,4", "1,s,8")
    opset, domains = 23 if kind == "attention" else 18, ["com.microsoft"] * (kind == "grouped")
    read = {name for node in parsed(text).graph.node for name in node.input}
    return parsed(text, opset, domains, **{k: x for k, x in CONSTANTS.items() if k in read})


def caches(model, batch, length):
    """What lies behind the tokens must not count, so it is not 0."""
    shapes = {x.name: shape_of(x) for x in model.graph.input if "past" in x.name}
    return {name: 5 * noise(batch, shape[1], length, shape[3]) for name, shape in shapes.items()}


def at_once(model, text):
    feeds = {"input_ids": text, "attention_mask": np.ones_like(text)} | caches(model, len(text), 0)
    return run_by_name(model, {x.name: feeds[x.name] for x in model.graph.input})["logits"]


def step(fixed, tokens, totals, past):
    mask = np.int64(np.arange(LENGTH) < np.reshape(totals, (-1, 1)))
    feeds = {"input_ids": np.array(tokens), "attention_mask": mask} | past
    logits, *present = oracles.on_onnxruntime(fixed, feeds)
    return logits, dict(zip(past, present))


def with_fixed_cache(model, **how):
    return legato.load(model).convert(cache_length=LENGTH, **how).to_onnx()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [[1] * 8, [3, 1, 4]], ids=["fixed", "open"])
def test_the_cache_is_fed_back_as_it_is(kind, steps):
    model, is_fixed = decoder(kind), len(set(steps)) == 1
    fixed = with_fixed_cache(model, dims={"n": 1, "t": 1} if is_fixed else {"n": 1})
    expected, past = at_once(model, TEXT[:1]), caches(model, 1, LENGTH)
    for count, total in zip(steps, np.cumsum(steps)):
        logits, past = step(fixed, TEXT[:1, total - count : total], total, past)
        oracles.assert_close([logits], [expected[:, total - count : total]])
    if is_fixed and kind != "grouped":
        graph = onnx.shape_inference.infer_shapes(fixed, strict_mode=True, data_prop=True).graph
        sizes = {n for x in (*graph.input, *graph.value_info, *graph.output) for n in shape_of(x)}
        assert all(isinstance(n, int) for n in sizes)


@pytest.mark.parametrize("kind", ["compared", "window", "grouped"])
def test_each_sample_fills_its_own_cache_from_the_left(kind):
    model = decoder(kind)
    fixed, expected, past = with_fixed_cache(model), at_once(model, TEXT), caches(model, 2, LENGTH)
    _, past = step(fixed, TEXT[:, :4], [4, 4], past)
    for places in ([4, 2], [5, 3]):  # the second sample goes back by two tokens
        logits, past = step(fixed, TEXT[[0, 1], places][:, None], np.add(places, 1), past)
        oracles.assert_close([logits[:, 0]], [expected[[0, 1], places]])


def test_keys_and_values_may_be_stacked_before_the_batch():
    text = """(int64[n,t] input_ids, int32[n,total] attention_mask, float[2,n,2,p,4] past)
        => (float[n,t,8] logits, float[2,n,2,total,4] present) { e = Gather(table, input_ids)
        logits, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>
            (e, w, b, attention_mask, past) }"""
    model = parsed(text, 17, ["com.microsoft"], table=noise(10, 8), w=noise(8, 24), b=noise(24))
    feeds = {"input_ids": TEXT, "attention_mask": np.ones((2, 8), np.int32)}
    expected, cache = oracles.on_onnxruntime(model, feeds | {"past": noise(2, 2, 2, 0, 4)})
    mask = np.int32(np.arange(LENGTH) <= [[5], [2]])
    feeds = {"input_ids": TEXT[[0, 1], [5, 2]][:, None], "attention_mask": mask, "past": cache}
    logits, _ = oracles.on_onnxruntime(with_fixed_cache(model), feeds)
    oracles.assert_close([logits[:, 0]], [expected[[0, 1], [5, 2]]])


def test_a_merged_decoder_keeps_the_branch_with_a_past():
    model = decoder()
    graph, make = model.graph, onnx.helper
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"inner_{x}" if x.startswith(("logits", "present")) else x for x in names]
    results = [onnx.ValueInfoProto(name=f"inner_{y.name}") for y in graph.output]
    blank = [make.make_node("Constant", [], [y.name], value_float=0.0) for y in results]
    branches = {"then_branch": graph.node, "else_branch": blank}
    bodies = {key: make.make_graph(nodes, key, [], results) for key, nodes in branches.items()}
    del graph.node[:]
    graph.node.append(
        make.make_node("If", ["use_cache_branch"], [y.name for y in graph.output], **bodies)
    )
    graph.input.append(make.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    past = caches(model, 2, LENGTH) | {"use_cache_branch": np.array([False])}
    logits, _ = step(with_fixed_cache(model), TEXT[:, :3], [3, 3], past)
    oracles.assert_close([logits], [at_once(decoder(), TEXT[:, :3])])


def test_generating_goes_on_as_before(tmp_path):
    source = language.save_chat_model(tmp_path)
    fixed = tmp_path / "fixed.onnx"
    legato.load(source).convert(cache_length=12, dims={"n": 1, "t": 1}).save(fixed)
    texts = [
        legato_command("generate", x, "--prompt", "red cat", "--max-new-tokens", 4)
        for x in (fixed, source)
    ]
    assert texts[0].status == 0 and texts[0].out == texts[1].out


@pytest.mark.parametrize(
    "model, how, cause",
    [
        (language.encoder(), {}, "needs a decoder"),
        (decoder(), {"cache_length": 0}, "cannot be 0"),
        (decoder(), {"dims": {"t": 9}}, "cannot hold 9 new tokens"),
        (decoder("stored"), {"cache_length": 13}, "longer than the model takes"),
        (language.summing_decoder("ring"), {}, "has a fixed length already"),
    ],
    ids=["encoder", "empty", "too short", "too long", "fixed"],
)
def test_what_cannot_be_fixed_is_refused(model, how, cause):
    with pytest.raises(legato.LegatoError, match=cause):
        legato.load(model).convert(**{"cache_length": LENGTH} | how)


def check(tmp_path, kind, *flags):
    onnx.save(decoder(kind), tmp_path / "m.onnx")
    files = tmp_path / "m.onnx", "-o", tmp_path / "out.onnx"
    return legato_command("convert", *files, "--cache-length", LENGTH, "--check", *flags)


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("compared", "--dim n=1 --dim t=1 --rename past_key=k --rename attention_mask=m"),
        ("window", "--dtype float16 --io-dtype --retype input_ids=int32"),
        ("maskless", ""),
        ("grouped", ""),
    ],
)
def test_the_check_fills_the_cache(tmp_path, kind, flags):
    status, out, err = check(tmp_path, kind, *flags.split())
    assert status == 0 and "after 0 of 8 tokens" in out and out.count("ok: generated") == 4, err


def test_the_check_takes_the_inputs_of_the_source(tmp_path):
    feeds = {"input_ids": TEXT[:, :2], "attention_mask": np.ones((2, 5), np.int64)}
    np.savez(tmp_path / "x.npz", **feeds, **caches(decoder(), 2, 3))
    status, out, _ = check(tmp_path, "compared", "--input", tmp_path / "x.npz")
    assert status == 0 and "given input_ids int64(2, 2) after 3 of 8 tokens" in out


def test_the_check_finds_padding_that_is_attended_to(tmp_path, monkeypatch):
    monkeypatch.setattr(padder.Padder, "filled", lambda self, old, x, *_: x)
    monkeypatch.setitem(CAUSAL, "compared", "seen = Identity(yes)")
    status, out, _ = check(tmp_path, "maskless")
    assert status == 1 and "DIFFERS" in out
