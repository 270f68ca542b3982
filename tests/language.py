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
