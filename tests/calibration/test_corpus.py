"""Text is read as people save it, and sampled evenly."""

import csv
import io
import json
import sys

import pytest
from checkpoints import encode, tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from kvfold import InvalidInput
from kvfold.documents import records
from kvfold.documents.corpus import calibration_corpus, evaluation_corpus, read_corpus, read_dataset
from kvfold.documents.records import read_rows
from kvfold.text.samples import take_samples

TEXTS = ["Café, twice; please", 'She said "no"\nand left', "Plain"]
TABLE = 'id,text\n1,"Café, twice; please"\n2,"She said ""no""\nand left"\n3,Plain\n'
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.csv", f"```csv\n{TABLE}```\n"),
        ("a.CSV", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", 'sep=;\nid;text\n1;"Café, twice; please"\n;\n2;"She said ""no""\nand left"\n3;Plain'),
        ("a.tsv", 'id\ttext\n1\tCafé, twice; please\n2\t"She said ""no""\nand left"\n3\tPlain\n'.encode("utf-16")),
        ("a.csv", "Export, March\n\n" + TABLE.replace("id,text", "ID, Text ,,") + "\n,\n4,\n"),
        ("a.csv", 'text\nCafé, twice; please\n"She said ""no""\nand left"\nPlain\n'),
        ("a.csv", TABLE.replace("3,", "id,text\n3,")),
        ("a.csv", 'text;Preis, EUR\n"Café, twice; please";1,5\n"She said ""no""\nand left";2\nPlain;3\n'),
        ("a.jsonl", "\n".join(json.dumps({"text": text, "tags": [{"a": 1}]}, indent=2) for text in TEXTS)),
        ("a.jsonl", "".join(json.dumps({"text": text}) for text in TEXTS)),
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n") + '{"text": null}'),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in TEXTS)),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    assert read_corpus([write(tmp_path, name, content)]).documents == TEXTS


@pytest.mark.parametrize("content", [TABLE, LINES])
def test_a_named_field_is_read_under_any_suffix(content, tmp_path):
    path = write(tmp_path, "export.txt", content.replace("text", "Ticket body"))
    assert read_corpus([path], "ticket_body").documents == TEXTS
    assert read_corpus([path]).documents == [path.read_text().strip()]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,x\n", "--field: 'id', 'body'"),
        ("a.csv", "id,text\n", "no rows"),
        ("a.csv", "id,text\n1,\n", "empty in every row"),
        ("a.csv", "text,text\na,b\n", "twice"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "Line 3 .* 3 cells"),
        ("a.csv", TABLE.replace('please"', 'please" '), "Line 2 .* a space after the closing quote"),
        ("a.csv", 'id,"text" \n1,a\n', "Line 1 .* a space after the closing quote"),
        ("a.jsonl", LINES + '{"text": "cut', "Line 4 .* not valid JSON"),
        ("a.json", '[{"text": "a"},', "not closed"),
        ("a.jsonl", LINES + '{"id": 2}', "Line 4 .* no field 'text'"),
        ("a.jsonl", '{"text": 5}', "Line 1 .* not text"),
        ("a.jsonl", '{"a":' * 100_000, "Line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_the_cause_is_named(name, content, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        read_corpus([write(tmp_path, name, content)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,a\n\n2,"open\n3,b\n'),
        ("a.csv", 'id,text\n1,a\n\n2,"The "Ada" , or so"\n3,"b"\n'),
        ("a.jsonl", '\n{"text": "a"}\n\n{"text": \n{"text": "b"}\n'),
        ("a.jsonl", '\n {"text": "a"}\n\n {"text": \n {"text": "b"}\n'),
        ("a.jsonl", '\n{"text": "a"}\n\n["text"]\n{"text": "b"}\n'),
    ],
)
def test_a_bad_row_spoils_no_other(name, content, tmp_path):
    rows = read_rows(write(tmp_path, name, content))
    assert [(row.line, row.fields.get("text")) for row in rows] == [(2, "a"), (4, None), (5, "b")]
    assert [bool(row.problem) for row in rows] == [False, True, False]


def test_a_quote_within_a_cell_is_text(tmp_path):
    path = write(tmp_path, "a.tsv", 'text\tid\nShe said "go".\t1\nA 5" disk\t2\n')
    assert read_corpus([path]).documents == ['She said "go".', 'A 5" disk']


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [("a.jsonl", "", '{"text": \n'), ("a.jsonl", "", '  {"text": "cut\n'), ("a.csv", "id,text\n", 'a",b,"c","d\n')],
)
def test_broken_rows_cost_linear_work_up_to_a_limit(name, start, row, tmp_path, monkeypatch):
    parsed, reader, decode = [], csv.reader, records._DECODER.raw_decode
    monkeypatch.setattr(csv, "reader", lambda lines, **x: reader((parsed.append(len(y)) or y for y in lines), **x))
    monkeypatch.setattr(records._DECODER, "raw_decode", lambda text, at: parsed.append(len(text)) or decode(text, at))
    path = write(tmp_path, name, start + row * 2000)
    assert sum(bool(row.problem) for row in read_rows(path)) == 2000
    assert 0 < sum(parsed) < 4 * path.stat().st_size
    monkeypatch.setattr(records, "MAX_BROKEN_ROWS", 10)
    with pytest.raises(InvalidInput, match="more than 10 rows"):
        read_rows(path)


@given(
    texts=st.lists(st.text('ab ,;\t|"\n\u2028é', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    columns=st.integers(1, 3),
)
def test_what_a_csv_writer_writes_is_read_back(texts, separator, quoting, columns, tmp_path):
    table = [["text", "id", "note"], *([text, str(index), ""] for index, text in enumerate(texts))]
    csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerows(x[:columns] for x in table)
    assert read_corpus([write(tmp_path, "a.csv", file.getvalue())]).documents == texts


def test_a_data_set_is_read_up_to_a_count(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    write(folder, "train.jsonl", '{"id": 0, "text": ""}\n' + LINES)
    assert read_dataset(str(folder), None, "train", None, 2).documents == TEXTS[:2]
    with pytest.raises(InvalidInput, match="--split"):
        read_dataset(str(folder), None, "test", None, 2)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InvalidInput, match=r"\[datasets\]"):
        read_dataset(str(folder), None, "train", None, 2)


def test_the_built_in_texts_share_no_paragraph():
    calibration, evaluation = (
        "\n\n".join(x().documents).split("\n\n") for x in (calibration_corpus, evaluation_corpus)
    )
    assert min(len(calibration), len(evaluation)) > 500
    assert not set(calibration) & set(evaluation)


def test_samples_come_from_all_over_the_text():
    document = "".join(letter * 1000 for letter in "abcd")
    assert take_samples(tokenizer(), [document], 4, 5) == [encode(letter * 5) for letter in "abcd"]


def test_each_sample_opens_as_the_tokenizer_opens_a_text():
    marking = tokenizer()
    marking.backend_tokenizer.post_processor = TemplateProcessing(single="^ $A", special_tokens=[("^", encode("^")[0])])
    assert take_samples(marking, ["abcde", "f"], 9, 4) == [encode("^abc"), encode("^de"), encode("^f")]
