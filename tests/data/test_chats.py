"""Chats: which of their tokens are scored."""

import json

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


@pytest.mark.parametrize(
    ("prompt", "completion", "marked"),
    [
        ("a", " b", "▁ a ▁b* EOS*"),
        ("a\n", "b", "▁ a <0x0A> b* EOS*"),
        ("a ", "b", "▁ a ▁ b* EOS*"),
    ],
)
def test_no_space_comes_between_a_prompt_and_its_completion(prompt, completion, marked, tmp_path):
    model, tokenizer = language.save_chat_model(tmp_path, None), language.spelling_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    words = (
        language.CHAT_WORDS[tokenizer.token_to_id(name.rstrip("*"))] + "*" * name.endswith("*")
        for name in marked.split()
    )
    loss = legato.evaluate(model, [{"prompt": prompt, "completion": completion}]).loss
    assert loss == pytest.approx(np.mean(surprisals(" ".join(words))), 1e-4)


def test_a_message_that_the_template_leaves_out_is_not_lost_in_silence(tmp_path):
    def without(role):
        template = language.TEMPLATE.replace("in messages", f"in messages if m.role != '{role}'")
        return language.save_chat_model(tmp_path / role, template)

    with pytest.warns(legato.LegatoWarning, match="leaves out a message of the 'system'"):
        legato.generate(without("system"), "red", system="blue", max_new_tokens=1)
    with pytest.raises(legato.LegatoError, match="leaves out a message of the 'user'"):
        legato.evaluate(without("user"), [{"messages": MESSAGES}])


def test_a_run_is_resumed_with_the_time_that_its_template_was_told(tmp_path):
    """This template's text changes with each microsecond, as Llama 3's does with each day."""
    clock = "{% for digit in strftime_now('%f') %}{{ WORDS[digit | int] }} {% endfor %}"
    template = clock.replace("WORDS", json.dumps(language.WORDS[3:8] * 2)) + language.TEMPLATE
    job = language.save_chat_model(tmp_path, template), [{"prompt": "red", "completion": "owl"}]
    legato.train(*job, lr=1e-9, checkpoint=tmp_path, epochs=1)
    _, history = legato.train(*job, lr=1e-9, checkpoint=tmp_path, resume=True, epochs=2)
    assert history.losses[1] == pytest.approx(history.losses[0], 1e-4)


def test_a_named_tokenizer_does_not_get_the_template_of_the_one_that_it_replaces(tmp_path):
    model = language.save_chat_model(tmp_path / "model")
    other = language.save_chat_model(tmp_path / "other", None).with_name("tokenizer.json")
    other.write_text(other.read_text().replace("green", "grey"))
    loss = legato.evaluate(model, [{"prompt": "red", "completion": "owl"}], tokenizer=other).loss
    assert loss == pytest.approx(np.mean(surprisals("red owl* EOS*")), 1e-4)
