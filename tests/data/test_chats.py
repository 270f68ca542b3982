"""Chats: which of their tokens are scored."""

import numpy as np
import pytest

import legato
from tests import language

TURNS = [("user", "red"), ("assistant", "cat dog"), ("user", "blue"), ("assistant", "owl")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
# As in reasoning models, the last answer is spelled otherwise than the earlier ones.
THINKING = language.TEMPLATE.replace(
    "{{ m.content", "{{ 'green' * (loop.last and m.role == 'assistant') }} {{ m.content"
)


def surprisals(marked):
    """Of the words that a star follows."""
    logits, ids = language.summed_logits(marked.replace("*", ""))
    places = [n for n, word in enumerate(marked.split()) if word.endswith("*")]
    return [np.log(np.exp(logits[n - 1]).sum()) - logits[n - 1, ids[n]] for n in places]


@pytest.mark.parametrize(
    ("template", "row", "marked"),
    [
        (
            language.TEMPLATE,
            {"messages": MESSAGES},
            "USER red END BOT cat* dog* END* USER blue END BOT owl* END*",
        ),
        (
            language.TEMPLATE,
            {"prompt": MESSAGES[:3], "completion": "owl"},
            "USER red END BOT cat dog END USER blue END BOT owl* END*",
        ),
        (
            THINKING,
            {"messages": MESSAGES},
            "USER red END BOT cat* dog* END* USER blue END BOT green* owl* END*",
        ),
        (
            language.TEMPLATE.replace(" END", ""),
            {"prompt": "red", "completion": "red"},
            "USER red BOT red* EOS*",
        ),
        (None, {"prompt": "red cat", "completion": "owl"}, "red cat owl* EOS*"),
    ],
    ids=["turns", "completion", "thinking", "no end token", "no template"],
)
def test_only_answers_and_their_end_tokens_are_scored(template, row, marked, tmp_path):
    model = language.save_chat_model(tmp_path, template)
    assert legato.evaluate(model, [row]).loss == pytest.approx(np.mean(surprisals(marked)), 1e-4)


def test_chats_of_unequal_length_weigh_by_their_answers(tmp_path):
    rows = {"prompt": ["red cat dog", "red"], "completion": ["owl", "blue blue"]}
    texts = "USER red cat dog END BOT owl* END*", "USER red END BOT blue* blue* END*"
    loss = legato.evaluate(language.save_chat_model(tmp_path), rows).loss
    assert loss == pytest.approx(np.mean([x for text in texts for x in surprisals(text)]), 1e-4)


@pytest.mark.parametrize(
    ("messages", "flags", "message"),
    [
        (MESSAGES[:1], {}, "nothing to learn"),
        ([{"role": "asistant", "content": "red"}], {}, "did you mean 'assistant'"),
        ([{"from": "gpt", "value": "red"}], {}, 'must have a "role"'),
        (MESSAGES, {"max_length": 4}, "leaves nothing of the answer"),
    ],
)
def test_a_chat_that_teaches_nothing_is_refused(messages, flags, message, tmp_path):
    with pytest.raises(legato.LegatoError, match=message):
        legato.evaluate(language.save_chat_model(tmp_path), [{"messages": messages}], **flags)


def test_a_named_tokenizer_does_not_get_the_template_of_the_one_that_it_replaces(tmp_path):
    model = language.save_chat_model(tmp_path / "model")
    other = language.save_chat_model(tmp_path / "other", None).with_name("tokenizer.json")
    other.write_text(other.read_text().replace("green", "grey"))
    loss = legato.evaluate(model, [{"prompt": "red", "completion": "owl"}], tokenizer=other).loss
    assert loss == pytest.approx(np.mean(surprisals("red owl* EOS*")), 1e-4)
