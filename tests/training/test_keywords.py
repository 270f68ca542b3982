"""The keywords of `legato.train` and `legato.evaluate`."""

import inspect
import pydoc

import pytest

import legato
from legato.cli.commands import eval as eval_command
from legato.cli.commands import train as train_command
from tests import language
from tests.classifier import classifier, samples


@pytest.mark.parametrize(
    ("function", "command"),
    [(legato.train, train_command.train), (legato.evaluate, eval_command.eval)],
)
def test_the_keywords_are_the_flags(function, command):
    flags = {flag.name for flag in command.params} - {"out", "as_json", "debug", "rules"}
    assert set(inspect.signature(function).parameters) == flags | {"observer"}


def test_help_gives_each_keyword_with_its_default():
    text = pydoc.render_doc(legato.train)
    for keyword in ("optimizer: str = 'adamw'", "epochs: int = 1", "pool: str = 'mean'"):
        assert keyword in text


@pytest.mark.parametrize(
    ("function", "keyword", "message"),
    [
        (legato.train, "epoch", r"train\(\) got an unexpected .* 'epoch'; did you mean 'epochs'"),
        (legato.train, "per_sample", "unexpected keyword argument 'per_sample'"),
        (legato.evaluate, "epochs", r"evaluate\(\) got an unexpected keyword argument 'epochs'"),
    ],
)
def test_a_keyword_that_it_does_not_take_is_refused(function, keyword, message):
    with pytest.raises(TypeError, match=message):
        function(classifier(), samples(4), **{keyword: 1})


def test_a_string_serves_for_a_list_of_names(tmp_path):
    table = tmp_path / "data.csv"
    table.write_text("body,label\nred,colour\ncat dog,animal\n")
    source = language.save(tmp_path, language.encoder())
    shared = {"of": "logits", "loss": "cross-entropy", "columns": "text=body"}
    flags = shared | {"wrt": "head.*", "freeze": "head.bias", "lr": "head.*=0.1"}
    tuned, history = legato.train(source, table, head="classify", **flags)
    assert list(history.plan.trained) == ["head.weight"]
    as_lists = {name: [value] for name, value in flags.items()}
    assert legato.train(source, table, head="classify", **as_lists)[0].to_onnx() == tuned.to_onnx()
    assert legato.evaluate(tuned, table, tokenizer=tmp_path, **shared).samples == 2
