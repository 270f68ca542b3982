"""A tokenizer of a few words, and an encoder and a decoder that are small enough to follow."""

import numpy as np
import onnx
import pytest

from tests.classifier import model_of, normal

WORDS = ["[PAD]", "[UNK]", "red", "green", "blue", "cat", "dog", "owl", "café", ","]
WIDTH = 8


def require_tokenizers():
    """Under Wine the package installs, and then cannot be loaded."""
    return pytest.importorskip("tokenizers", exc_type=ImportError)


def require_image_processors():
    """Those of transformers import tokenizers."""
    require_tokenizers()


def save(folder, model, words=WORDS):
    """With the tokenizer beside it. As in published ones, that pads to a fixed length."""
    tokenizers = require_tokenizers()
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=12)
    tokenizer.save(str(folder / "tokenizer.json"))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def spelling_tokenizer():
    """As Llama's: it puts a space before a text, and spells other characters by their bytes."""
    tokenizers = require_tokenizers()
    names = ["EOS", "▁", "a", "b", "▁b", "<0x0A>", "<0xC3>", "<0xA9>"]
    vocabulary = {name: index for index, name in enumerate(names)}
    bpe = tokenizers.models.BPE(vocabulary, [("▁", "b")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(bpe)
    before, after = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = before.Sequence([before.Prepend("▁"), before.Replace(" ", "▁")])
    steps = [after.Replace("▁", " "), after.ByteFallback(), after.Fuse(), after.Strip(" ", 1, 0)]
    tokenizer.decoder = after.Sequence(steps)
    tokenizer.add_special_tokens(["EOS"])
    return tokenizer


def padded(texts):
    rows = [[WORDS.index(word) for word in text.split()] for text in texts]
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": np.int64(ids > 0)}


def encoder(opset=18):
    text = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 8] hidden) {
        embedded = Gather (table, input_ids)
        ["/layer.0/dense/MatMul"] h = MatMul (embedded, val_7)
        hidden = Tanh (h)
    }"""
    return model_of(text, opset, table=normal(len(WORDS), WIDTH), val_7=normal(WIDTH, WIDTH) / 2)


def decoder():
    """It has a cache whose width is symbolic, and its last layer is tied to its embedding."""
    text = """g (
        int64[n, t] input_ids, int64[n, total] attention_mask, int64[n, t] position_ids,
        float[n, 1, past, width] past_key
    ) => (float[n, t, 10] logits, float[n, 1, total, 8] present) {
        words = Gather (table, input_ids)  places = Gather (wpe, position_ids)
        embedded = Add (words, places)
        h = MatMul (embedded, w)  a = Tanh (h)  kept = Dropout (a)
        one = Constant <value_ints = [1]> ()  key = Unsqueeze (kept, one)
        present = Concat <axis = 2> (past_key, key)
        new = Squeeze (present, one)
        turned = Transpose (table)
        logits = MatMul (new, turned)
    }"""
    weights = {"table": normal(len(WORDS), WIDTH), "wpe": normal(16, WIDTH)}
    return model_of(text, **weights, w=normal(WIDTH, WIDTH) / 3)


def decoder_logits(weights, text):
    ids = [WORDS.index(word) for word in text.split()]
    embedded = weights["table"][ids] + weights["wpe"][: len(ids)]
    return np.tanh(embedded @ weights["w"]) @ weights["table"].T, ids


CHAT_WORDS = [*WORDS[:8], "USER", "BOT", "END", "EOS"]
TEMPLATE = (
    "{% for m in messages %}{{ 'BOT' if m.role == 'assistant' else 'USER' }} {{ m.content }} END "
    "{% endfor %}{% if add_generation_prompt %}BOT {% endif %}"
)
_SUMMING = {
    "cache": """g (
        int64[n, {t}] input_ids, int64[n, total] attention_mask, int64[n, {t}] position_ids,
        float[n, 1, past, width] "past_key_values.0.key"
    ) => (float[n, {t}, 12] logits, float[n, 1, total, width] "present.0.key") {{
        {embedding}
        key = Unsqueeze (embedded, one)
        "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", key)
        old = ReduceSum <keepdims = 0> ("past_key_values.0.key", two)
        new = CumSum (embedded, axis)  sums = Add (old, new)  {scores} }}""",
    "ring": """g (
        int64[1, 1] input_ids, int64[1, 9] attention_mask, int64[1, 1] position_ids,
        float[1, 1, 9, 8] past
    ) => (float[1, 1, 9, 8] kept, float[1, 1, 12] logits) {{ {embedding}
        last = ArgMax <axis = 1, select_last_index = 1> (attention_mask)
        slots = Constant <value = int64[9, 1] {{0, 1, 2, 3, 4, 5, 6, 7, 8}}> ()
        here = Equal (slots, last)  kept = Where (here, embedded, past)
        sums = ReduceSum <keepdims = 0> (kept, two)  {scores} }}""",
    "plain": """g (int64[n, {t}] input_ids, int64[n, {t}] position_ids)
        => (float[n, {t}, 12] logits) {{ {embedding}
        sums = CumSum (embedded, axis)  {scores} }}""",
}


def summing_decoder(kind="cache", tokens="t"):
    """Its scores depend on the sum of all embeddings so far, and so on every token in the cache."""
    embedding = """one = Constant <value_ints = [1]> ()  two = Constant <value_ints = [2]> ()
        axis = Constant <value_int = 1> ()
        words = Gather (table, input_ids)  places = Gather (wpe, position_ids)
        embedded = Add (words, places)"""
    scores = "h = Sin (sums)  logits = MatMul (h, w)"
    text = _SUMMING[kind].format(t=tokens, embedding=embedding, scores=scores)
    return model_of(text, table=normal(12, WIDTH), wpe=normal(16, WIDTH), w=normal(WIDTH, 12))


def summed_logits(text):
    ids = [CHAT_WORDS.index(word) for word in text.split()]
    sums = np.cumsum(normal(12, WIDTH)[ids] + normal(16, WIDTH)[: len(ids)], 0)
    return np.sin(sums) @ normal(WIDTH, 12), ids


def save_chat_model(folder, template=TEMPLATE):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "EOS"}')
    if template:
        (folder / "chat_template.jinja").write_text(template)
    path = save(folder, summing_decoder(), CHAT_WORDS)
    tokenizer = require_tokenizers().Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(CHAT_WORDS[8:])
    tokenizer.save(str(folder / "tokenizer.json"))
    return path
