"""A language model's mask, positions and cache, as generated and as filled in for data."""

import numpy as np
import pytest

import legato
from legato.inputs.generate import generate_inputs
from legato.inputs.tokens import TokenInputs, Tokens
from tests.classifier import model_of, normal
from tests.textual import parsed

WORDS, PLACES = normal(10, 10), normal(40, 10)


def decoder(mask="int64[n, total] attention_mask,", cache="float[n, 1, past, 10] past_key", axis=2):
    """Its logits are a word's row plus a position's."""
    name = cache.split()[-1]
    text = f"""g (int64[n, t] input_ids, {mask} int64[n, t] position_ids, {cache})
        => (float[n, t, 10] logits, float[?, ?, ?, ?] present) {{
        word = Gather (words, input_ids)  place = Gather (wpe, position_ids)
        logits = Add (word, place)
        key = Unsqueeze (logits, heads)  present = Concat <axis = {axis}> ({name}, key)
    }}"""
    return model_of(text, words=WORDS, wpe=PLACES, heads=np.int64([3 - axis]))


def generated(model, **sizes):
    return generate_inputs(legato.load(model).module, sizes)


def loss_without_padding(rows):
    """Each row is the number of tokens before it, and its own."""
    found = []
    for start, ids in rows:
        logits = WORDS[ids] + PLACES[start : start + len(ids)]
        found += [np.log(np.exp(row).sum()) - row[i] for row, i in zip(logits, ids[1:])]
    return np.mean(found)


def filled(model, **given):
    graph = legato.load(model).module.graph
    inputs, feeds = TokenInputs(graph), {name: np.array(x) for name, x in given.items()}
    return inputs.filled(inputs.read(feeds), [x for x in inputs.roles if x.name not in feeds])


@pytest.mark.parametrize(
    ("past", "mask", "positions"),
    [
        (0, [[1, 1, 1], [1, 1, 0], [0, 1, 1]], [[0, 1, 2], [0, 1, 1], [0, 0, 1]]),
        (2, [[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 1, 1]], [[2, 3], [1, 1], [1, 2]]),
        (5, [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], [[1, 2], [3, 4]]),  # a cache that fills in place
        (9, [[1, 1, 1, 0], [1, 1, 1, 1]], [[1, 2], [2, 3]]),
    ],
)
def test_a_position_is_the_number_of_tokens_before_it(past, mask, positions):
    cache = np.zeros((len(mask), 1, past, 10))
    feeds = filled(decoder(), input_ids=positions, attention_mask=mask, past_key=cache)
    assert feeds["position_ids"].tolist() == positions


def test_padding_after_a_past_is_neither_counted_nor_scored():
    data = {
        "input_ids": [[1, 2, 3], [4, 5, 0]],
        "attention_mask": [[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]],
        "past_key": normal(2, 1, 2, 10),
    }
    expected = loss_without_padding([(2, [1, 2, 3]), (1, [4, 5])])
    assert legato.evaluate(decoder(), data, loss="next-token").loss == pytest.approx(expected)


def test_a_teacher_counts_positions_as_its_student_does():
    data = {"input_ids": [[1, 2, 3], [0, 4, 5]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    teacher = decoder("int64[n, total] mask,", "float[n, 1, kept, 10] key_cache")
    _, history = legato.train(decoder(), data, teacher=teacher, lr=0)
    assert history.losses == [pytest.approx(0, abs=1e-6)]


def test_a_given_past_lengthens_the_mask_and_turns_the_switch_on():
    model = decoder("int64[n, total] attention_mask, bool[1] use_cache_branch,")
    for past in (0, 3):
        feeds = filled(model, input_ids=[[7, 8]], past_key=np.zeros((1, 1, past, 10)))
        assert feeds["attention_mask"].tolist() == [[1] * (past + 2)]
        assert feeds["use_cache_branch"].tolist() == [past > 0]


def test_an_encoders_mask_is_not_the_tokens_own():
    model = decoder("int64[n, t] encoder_attention_mask,")
    assert "encoder_attention_mask" not in filled(model, input_ids=[[7, 8]])
    data = {"input_ids": [[1, 2, 3]], "encoder_attention_mask": [[1, 0, 0]]}
    expected = loss_without_padding([(0, [1, 2, 3])])
    assert legato.evaluate(model, data, loss="next-token").loss == pytest.approx(expected)


@pytest.mark.parametrize(
    ("declared", "empty"),
    [("n, 4, past, 10", (2, 4, 0, 10)), ("n, 4, 10, past", (2, 4, 10, 0)),
     ("n, past, 4, 10", (2, 0, 4, 10)), ("2, n, 4, kept, 10", (2, 2, 4, 0, 10))],
)  # fmt: skip
def test_an_empty_cache_has_no_tokens_on_whichever_axis_holds_them(declared, empty):
    text = f"(int64[n, t] ids, float[{declared}] past_0) => (y) {{ y = Neg(past_0) }}"
    assert filled(parsed(text), ids=[[1], [2]])["past_0"].shape == empty


def test_an_empty_cache_of_four_bits_is_half_as_wide_as_a_head():
    text = """(int64[1, 1] ids, float[1, 1, 48] q, float[1, 1, 24] k, uint8[1, 1, p, width] past)
        => (y, a, b) { y, a, b = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, kv_cache_bit_width = 4>
            (q, k, k, past, past, last, total) }"""
    model = parsed(text, domains=["com.microsoft"], last=np.int32([0]), total=np.int32(1))
    inputs, ids = TokenInputs(legato.load(model).module.graph), np.ones((1, 1), int)
    feeds = inputs.filled(Tokens(ids, ids > 0, ids), [inputs.cache])
    assert feeds["past"].shape == (1, 1, 0, 12)


@pytest.mark.parametrize(
    ("mask", "cache", "axis"),
    [
        ("int64[n, total] mask,", "float[n, 1, past, 10] key_cache", 2),
        ("int64[n, total] attention_mask,", "float[n, past, 1, 10] past_key", 1),
        ("", "float[n, 1, past, 10] past_key", 2),
    ],
)
def test_generated_positions_go_on_from_the_past(mask, cache, axis):
    feeds = generated(decoder(mask, cache, axis), n=2, past=5, t=3)
    assert feeds["position_ids"].tolist() == [[5, 6, 7]] * 2
    assert all(x.tolist() == [[1] * 8] * 2 for name, x in feeds.items() if "mask" in name)


def test_generated_positions_stop_at_the_padding_as_a_batchs_do():
    text = "(int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] position_ids) => (y)"
    feeds = generated(parsed(text + " { y = Gather(wpe, position_ids) }", wpe=PLACES), n=1, t=8)
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]
    assert feeds["position_ids"].tolist() == [[0, 1, 2, 3, 4, 5, 5, 5]]


def test_generated_positions_stay_within_their_table():
    assert generated(decoder(), past=39, t=3)["position_ids"].max() < len(PLACES)
