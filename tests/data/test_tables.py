"""Tables as people save them."""

import json

import numpy as np
import pytest

import legato
from legato.data.delimited import read_delimited
from tests import language
from tests.classifier import model_of, normal

CLEAN = 'text,label\nred cat,pet\n"café , blue",place\nowl,pet\n'


def losses(folder, content, name="data.csv", **flags):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    model = language.save(folder, language.encoder())
    return legato.train(model, folder / name, head="classify", epochs=2, **flags)[1].losses


ROWS = [("red cat", "pet"), ("café , blue", "place"), ("owl", "pet")]
COLUMNS = dict(zip(("text", "label"), map(list, zip(*ROWS))))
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
    "windows.csv": CLEAN.encode("cp1252"),
    "late-accent.csv": CLEAN.replace("cat,", "cat" + " " * 100_000 + ",").encode("cp1252"),
    "title.csv": "Tickets of May\n" + CLEAN,
    "padded-title.csv": "Tickets of May,\n,\n" + CLEAN,
    "wide-title.csv": 'Exported by, "Ann\n' + CLEAN,
    "comments.csv": "# columns: id,text,label\n# It's 12\" long\n" + CLEAN,
    "hint.csv": "sep=:\ntext:label\n" + "".join(f"{text}:{label}\n" for text, label in ROWS),
    "list.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
    "long.json": json.dumps([{"text": t + " " * 100_000, "label": label} for t, label in ROWS]),
    "lines.json": "\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "invisible.csv": CLEAN.replace("owl,pet", "owl,pet\u200b"),
}


@pytest.mark.parametrize("name", SAME)
def test_it_reads_as_the_clean_table(tmp_path, name):
    assert losses(tmp_path, SAME[name], name) == losses(tmp_path, CLEAN)


def classes_and_losses(folder, data):
    model = language.save(folder, language.encoder())
    tuned, history = legato.train(model, data, head="classify", epochs=2)
    return json.loads(tuned.metadata["labels"]), history.losses


@pytest.mark.parametrize("form", ["columns", "arrays", "rows", "frame", "parquet"])
def test_columns_in_memory_and_parquet_read_as_the_clean_table(tmp_path, form):
    data = COLUMNS
    if form == "arrays":
        data = {name: np.array(cells) for name, cells in COLUMNS.items()}
    elif form == "rows":
        data = [{"text": text, "label": label} for text, label in ROWS]
    elif form in ("frame", "parquet"):
        data = pytest.importorskip("pyarrow").table(COLUMNS)
    if form == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(data, data := tmp_path / "a.parquet")
    assert classes_and_losses(tmp_path, data) == (["pet", "place"], losses(tmp_path, CLEAN))


@pytest.mark.parametrize("spelling", ["PET", "Pet.", "ｐｅｔ"])
def test_a_word_is_one_class_in_any_letter_case(tmp_path, spelling):
    def trained(last):
        labels = ["pet", "place", "pet", last]
        return classes_and_losses(tmp_path, {"text": ["red", "cat", "owl", "dog"], "label": labels})

    with pytest.warns(legato.LegatoWarning, match="sample 3: .* is taken for the class 'pet'"):
        assert trained(spelling) == trained("pet")


def test_single_letters_are_classes_apart(tmp_path):
    assert classes_and_losses(tmp_path, COLUMNS | {"label": ["a", "A", "a"]})[0] == ["A", "a"]


def test_two_unicode_spellings_are_one_class(tmp_path):
    data = COLUMNS | {"label": ["caf\u00e9", "the", "cafe\u0301"]}
    assert classes_and_losses(tmp_path, data) == (["caf\u00e9", "the"], losses(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("name", "rows", "texts"),
    [
        ("a.tsv", '"Hi" she said\t0\n"No"\t1\n', ['"Hi" she said', '"No"']),
        ("a.tsv", '"a\t0\nb\t1\n12"\t0\n', ['"a', "b", '12"']),
        ("a.tsv", '"a\t0\n12"\t1\nb\t0\nc\t1\n', ['"a', '12"', "b", "c"]),
        ("a.tsv", '"a\t0\nb\t1\n', ['"a', "b"]),
        ("a.tsv", '"say ""hi"""\t0\n"two\nlines"\t1\n', ['say "hi"', "two\nlines"]),
        ("a.csv", '"Hi, Ann\nthanks",0\n#1 fan,1\n', ["Hi, Ann\nthanks", "#1 fan"]),
    ],
)
def test_quotes_lose_no_rows_and_no_characters(tmp_path, name, rows, texts):
    header = "text\tlabel\n" if name == "a.tsv" else "text,label\n"
    (tmp_path / name).write_text(header + rows)
    assert [row.cells[0] for row in read_delimited(tmp_path / name, {"text"}).rows()] == texts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"columns": "label=more", "loss": "next-token"}, "'more' as the label"),
        ({"columns": "positive=more"}, "'more' as the positive"),
        ({"columns": "text=text,text=more"}, "both 'text' and 'more'"),
    ],
)
def test_a_named_column_is_read_or_refused(tmp_path, flags, message):
    model = language.save(tmp_path, language.decoder())
    with pytest.raises(legato.LegatoError, match=message):
        legato.evaluate(model, {"text": ["red cat"], "more": ["owl"]}, **flags)


def test_columns_may_have_other_names(tmp_path):
    renamed = CLEAN.replace("text,label", "Body,topic")
    assert losses(tmp_path, renamed, columns="text=body,label=topic") == losses(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode() + b"\n" * 300_000 + b"\xe9,pet", "line 300005 is not text"),
        ("a.csv", b"PK\3\4\0\0\0", "not text in UTF-8"),
        ("a.csv", "dog,pet\n" + CLEAN, "line 1 looks like a row"),
        (
            "a.csv",
            CLEAN + '"dog,pet\nowl,place\n12",pet\n',
            "line 5: a quote joins the lines up to 7",
        ),
        ("a.tsv", 'text\tlabel\n"dog\t0.5\n12"\t0.7\n', "line 2: a quote joins"),
        ("a.csv", "text,label\nred,AA\nowl,Aa\n", "line 3: 'label' is 'Aa', and elsewhere 'AA'"),
        ("a.csv", CLEAN + "dog,nan\n", "line 5: 'label' is 'nan', a missing value"),
        ("a.csv", "text,label\nred,0\nowl,1\ndog,NA\n", "line 4: 'label' is 'NA', a missing"),
        (
            "a.json",
            '[{"text": "red", "label": "a"}, {"text": "x", "label": NaN}]',
            "row 2: .*empty",
        ),
        ("a.json", '[{"text": NaN, "label": "a"}]', "row 1: 'text' is empty"),
        ("a.json", '[{"text": "red", "label": 1},\n{"text": "x"', "row 2, on line 2, is not one"),
        ("a.json", '[{"text": "red", "label": 1}]\n[]', "line 2 comes after the list"),
        ("a.jsonl", '{"text": "red", "Text": "owl", "label": 1}', "line 1 names a column twice"),
        ("a.parquet", CLEAN, "[Pp]arquet"),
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
        ("a;b;label\n1;2;1,500\n", "line 2: 'label' holds '1,500'.*decimal point"),
        ("a,b,label\n1,1e39,0.5\n", "line 2: 'b' holds 1e39, which does not fit in float32"),
        ("a,b,label\n1,2,1e39\n", "'labels' holds 1e.39 at line 2, which does not fit"),
        ("1,2,3\n4,5,6\n", "line 1 holds numbers, and there is no header"),
        ("a,b,label\n1,nan,0.5\n", "line 2: 'b' holds 'nan'"),
        ("id,a,b,label\n0,1,2,0.5\n", "takes 2 columns.*id, a, b"),
    ],
)
def test_bad_numbers_are_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(linear(), tmp_path / "a.csv")
