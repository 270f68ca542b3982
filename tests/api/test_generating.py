"""`generate`, against the same model in NumPy."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import legato
from tests import language
from tests.commandline import legato_command
from tests.language import CHAT_WORDS

CHATS = [
    {"prompt": "red cat", "completion": "owl owl blue"},
    {"prompt": "dog", "completion": "green"},
]


def continued(text, count):
    words = text.split()
    for _ in range(count):
        words.append(CHAT_WORDS[language.summed_logits(" ".join(words))[0][-1].argmax()])
    return " ".join(words).removeprefix(text)


@pytest.mark.parametrize(
    "form", [("cache", "t"), ("cache", 1), ("ring", 1), ("plain", "t"), ("plain", 9)], ids=str
)
def test_each_form_of_decoder_goes_on_as_the_whole_text_would(form, tmp_path):
    model, pieces = language.save(tmp_path, language.summing_decoder(*form), CHAT_WORDS), []
    text = legato.generate(model, "red cat owl", max_new_tokens=6, on_text=pieces.append)
    assert text == continued("red cat owl", 6) == "".join(pieces) and len(pieces) == 6


def test_an_answer_is_cut_off_with_a_warning_where_the_positions_end(tmp_path):
    session = legato.Session(language.save(tmp_path, language.summing_decoder(), CHAT_WORDS))
    with pytest.warns(legato.LegatoWarning, match="reads only 16 tokens"):
        assert legato.generate(session, "red cat") == continued("red cat", 15)
    with pytest.raises(legato.LegatoError, match="the prompt has 17 tokens"):
        legato.generate(session, "red " * 17)


def test_sampling_follows_the_tempered_probabilities_within_the_nucleus(tmp_path):
    session = legato.Session(language.save(tmp_path, language.summing_decoder("plain"), CHAT_WORDS))
    flags = {"max_new_tokens": 1, "temperature": 2, "top_p": 0.6}
    drawn = Counter(legato.generate(session, "red", seed=n, **flags).strip() for n in range(400))
    weights = np.exp(language.summed_logits("red")[0][-1] / 2)
    nucleus = []
    for token in np.argsort(-weights):
        if weights[nucleus].sum() < 0.6 * weights.sum():
            nucleus.append(token)
    shares = {CHAT_WORDS[token]: weights[token] / weights[nucleus].sum() for token in nucleus}
    assert {word: n / 400 for word, n in drawn.items()} == pytest.approx(shares, abs=0.08)


def test_a_model_that_scores_no_tokens_is_refused(tmp_path):
    with pytest.raises(legato.LegatoError, match="no language model"):
        legato.generate(language.save(tmp_path, language.encoder()), "red cat")


def test_an_answer_cannot_drive_the_terminal(tmp_path):
    words = [word if word == "red" else f"\x1b[{n}m\n" for n, word in enumerate(CHAT_WORDS)]
    model = language.save(tmp_path, language.summing_decoder("plain"), words)
    command = "generate", model, "--prompt", "red", "--max-new-tokens", 3
    raw = legato_command(*command, "--json").json["text"]
    assert "\x1b" in raw and legato_command(*command).out == raw.replace("\x1b", r"\x1b") + "\n"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Its source is gone. The template ends an answer with a token that no config names."""
    folder = tmp_path_factory.mktemp("chat")
    source = language.save_chat_model(folder / "source")
    config = {"model": {"decoder": {"filename": "model.onnx"}}}
    source.with_name("genai_config.json").write_text(json.dumps(config))
    model, _ = legato.train(source, CHATS, lr=0.05, epochs=60, threads=1)
    shutil.rmtree(source.parent)
    return model


def test_a_model_tuned_on_chats_answers_as_taught_and_stops(tuned):
    for chat in CHATS:
        assert legato.generate(tuned, chat["prompt"]) == chat["completion"]
    assert legato.generate(tuned, [{"role": "user", "content": "dog"}]) == "green"
    assert legato.generate(tuned, "USER dog END BOT", raw=True, max_new_tokens=1) == " green"


def test_the_command_answers_where_pytorch_cannot_be_imported(tuned, tmp_path):
    tuned.save(tmp_path / "m.onnx")
    script = "import sys; sys.modules['torch'] = None; from legato.cli import main; main()"
    command = [sys.executable, "-c", script, "generate", tmp_path / "m.onnx", "--prompt", "dog"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "green\n" and "PyTorch" not in done.stderr


def test_the_folder_gets_the_files_for_onnxruntime_genai_unless_it_has_anothers(tuned, tmp_path):
    tuned.save(tmp_path / "a.onnx")
    written = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert written.keys() > {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert json.loads(written["genai_config.json"])["model"]["decoder"]["filename"] == "a.onnx"
    with pytest.warns(legato.LegatoWarning, match="a folder of its own"):
        tuned.save(tmp_path / "b.onnx")
    assert all((tmp_path / name).read_bytes() == content for name, content in written.items())
