"""Tables as people save them."""

import json

import numpy as np
import pytest

import legato
from tests import language
from tests.classifier import model_of, normal

CLEAN = 'text,label\nred cat,pet\n"café , blue",place\nowl,pet\n'


def losses(folder, content, name="data.csv", **flags):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    model = language.save(folder, language.encoder())
    return legato.train(model, folder / name, head="classify", epochs=2, **flags)[1].losses


ROWS = [("red cat", "pet"), ("café , blue", "place"), ("owl", "pet")]
SAME = {
    "semicolons.csv": "text;label\nred cat;pet\ncafé , blue;place\nowl;pet\n",
    "mark.csv": "\ufeff" + CLEAN,
    "utf-16.csv": CLEAN.encode("utf-16"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "empty.csv": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "header.csv": CLEAN.replace("text,label", " Text , LABEL ").replace(",p", ", p"),
    "index.csv": ',label,text,\n0,pet,red cat,\n1,place,"café , blue"\n2,pet,owl,\n',
    "tabs.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "lines.jsonl": "\r\n\r\n".join(json.dumps({"Text": t, "label": label}) for t, label in ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_it_reads_as_the_clean_table(tmp_path, name):
    assert losses(tmp_path, SAME[name], name) == losses(tmp_path, CLEAN)


def test_columns_may_have_other_names(tmp_path):
    renamed = CLEAN.replace("text,label", "Body,topic")
    assert losses(tmp_path, renamed, columns="text=body,label=topic") == losses(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 3 is not in the UTF-8 encoding"),
        ("a.csv", "Tickets of May\n" + CLEAN, "line 2 has 2 cells.*a title"),
        ("a.csv", "Tickets of May,\n" + CLEAN, "a title"),
        ("a.csv", CLEAN + "dog,red,pet\n", "line 5 has 3 cells"),
        ("a.csv", CLEAN + "dog\n", "line 5 has 1 cells"),
        ("a.csv", CLEAN + "dog,\n", "line 5: 'label' is empty"),
        ("a.csv", CLEAN + " ,pet\n", "line 5: 'text' is empty"),
        ("a.csv", CLEAN + '"dog,pet\nowl,pet\n', "line 5: .*quote"),
        ("a.csv", CLEAN + CLEAN, "line 5 repeats the header"),
        ("a.csv", "text,Text,label\na,b,c\n", "'Text' twice"),
        ("a.csv", "text,topic\nred,pet\n", "--columns label=NAME"),
        ("a.csv", "text,label\nred,pet\n", "two classes"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", '{"text": "red", "label": 1}\n{"text": "red",\n', "line 2 is not one whole"),
        ("a.jsonl", '{"text": "red", "label": 1}\n{"label": 0}\n', "line 2: 'text' is empty"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(legato.LegatoError, match=f"{name}: .*{message}"):
        losses(tmp_path, content, name)


def linear():
    return model_of("g (float[n, 2] x) => (float[n, 1] y) { y = MatMul (x, w) }", w=normal(2, 1))


def test_other_columns_are_the_input_and_are_found_again_by_name(tmp_path):
    (tmp_path / "a.csv").write_text("width,label,height\n1,0.5,2\n3,1.5,-4e-1\n")
    (tmp_path / "b.csv").write_text("Height;width;id;label\n2;1;a;0.5\n-.4;3;b;1.5\n")
    tuned, history = legato.train(linear(), tmp_path / "a.csv", lr=0)
    expected = np.mean((np.array([[1, 2], [3, -0.4]]) @ normal(2, 1) - [[0.5], [1.5]]) ** 2)
    assert history.losses == [pytest.approx(expected)]
    assert legato.evaluate(tuned, tmp_path / "b.csv").loss == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b;label\n1;2,5;0.5\n", "line 2: 'b' holds '2,5'.*decimal point"),
        ("a;b;label\n1;2;0,5\n1;2;1,5\n", "line 2: 'label' holds '0,5'.*decimal point"),
        ("a,b,label\n1,nan,0.5\n", "line 2: 'b' holds 'nan'"),
        ("id,a,b,label\n0,1,2,0.5\n", "takes 2 columns.*id, a, b"),
    ],
)
def test_bad_numbers_are_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(linear(), tmp_path / "a.csv")
