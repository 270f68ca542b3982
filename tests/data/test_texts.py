"""Texts: tokens, padding, and how batches of unequal length weigh."""

import numpy as np
import pytest

import legato
from tests import language
from tests.classifier import model_of, stored

TEXTS = ["red cat", "blue dog green owl red cat dog", "owl owl red", "green", "cat dog cat dog"]


def mean_surprisal(texts):
    found = []
    for text in texts:
        logits, ids = language.decoder_logits(stored(language.decoder()), text)
        found += [np.log(np.exp(row).sum()) - row[i] for row, i in zip(logits, ids[1:])]
    return np.mean(found)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data.csv").write_text("\n".join(["text", *TEXTS]))
    return language.save(tmp_path, language.decoder()), tmp_path / "data.csv"


def test_each_token_counts_once_in_an_epoch_and_in_validation(job):
    _, history = legato.train(*job, lr=0, batch_size=2, training=False, validate=job[1])
    epoch, expected = history.epochs[0], mean_surprisal(TEXTS)
    assert history.objective == "next-token on 'logits'"
    assert (epoch.loss, epoch.validation_loss) == pytest.approx((expected, expected), rel=1e-5)


def test_accumulated_batches_of_unequal_length_equal_one(job):
    flags = {"optimizer": "sgd", "lr": 0.5, "training": False, "epochs": 2}
    whole = stored(legato.train(*job, batch_size=5, **flags)[0].to_onnx())
    parts = stored(legato.train(*job, batch_size=2, accumulate=3, **flags)[0].to_onnx())
    for name, weight in whole.items():
        np.testing.assert_allclose(parts[name], weight, atol=1e-5)


def test_a_batch_is_padded_to_its_longest_and_the_cache_is_empty(job):
    shapes = legato.train(*job, batch_size=1, dry_run=True)[1].plan.shapes
    assert (shapes["input_ids"], shapes["past_key"]) == ((1, 2), (1, 1, 0, 8))


def test_a_plain_text_is_cut_into_windows(job, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfred cat\r\nblue dog owl green red")
    scores = legato.evaluate(job[0], tmp_path / "notes.txt", max_length=3)
    assert scores.samples == 2
    assert scores.loss == pytest.approx(mean_surprisal(["red cat blue", "dog owl green"]), rel=1e-5)


def test_arrays_of_tokens_get_their_other_inputs_and_their_labels(job):
    scores = legato.evaluate(job[0], language.padded(TEXTS), loss="next-token")
    assert scores.loss == pytest.approx(mean_surprisal(TEXTS), rel=1e-5)


def test_what_the_model_cannot_take_is_named_before_the_first_step(job, tmp_path):
    with pytest.raises(legato.LegatoError, match="past the model's 16 tokens"):
        legato.train(*job, max_length=17, dry_run=True)
    with pytest.raises(legato.LegatoError, match="'input_ids' holds 10 at sample 1"):
        legato.train(job[0], {"input_ids": [[1, 2], [3, 10]]}, loss="next-token", dry_run=True)
    language.save(tmp_path, language.decoder(), [*language.WORDS[:7], *"abcd", "owl"])
    with pytest.raises(legato.LegatoError, match="line 3: token 11 is out of range"):
        legato.train(*job, dry_run=True)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(legato.LegatoError, match="--tokenizer"):
        legato.train(*job)


def test_a_later_interface_of_tokenizers_is_refused_with_the_cure(job, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(legato.LegatoError, match='pip install "tokenizers<1"'):
        legato.train(*job, dry_run=True)


def test_a_head_without_a_mask_is_warned_of_padding(tmp_path):
    model = language.encoder()
    del model.graph.input[1]
    (tmp_path / "data.csv").write_text("text,label\nred cat,a\nowl,b")
    with pytest.warns(UserWarning, match="pools over the padding"):
        legato.train(
            language.save(tmp_path, model), tmp_path / "data.csv", head="classify", dry_run=True
        )


def test_a_mask_named_for_the_encoder_is_filled_if_there_are_no_other_tokens(job):
    scored = model_of("""g (int64[n, t] input_ids, int64[n, t] encoder_attention_mask) => (float y)
        { tokens = ReduceSum <keepdims = 0> (encoder_attention_mask)
          y = Cast <to = 1> (tokens) }""")
    scores = legato.evaluate(scored, job[1], loss="mean", tokenizer=job[0].parent)
    assert scores.loss == len(" ".join(TEXTS).split())
