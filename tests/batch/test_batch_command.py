import csv
import json
import os
import re
import sys

import pytest
import torch
import transformers as hf
from hypothesis import example, given
from hypothesis import strategies as st
from models import save_chat_model

from kvfold.batch import worker
from kvfold.batch.jobs import digest, read_jobs
from kvfold.batch.results import open_results
from kvfold.models.model import Model
from kvfold.text.prompts import END_OF_DOCUMENTS

HARBOUR, MILL = "The harbour opens at six. Boats leave every hour. " * 3, "The mill is shut."
QUESTIONS = ["When?", "How often do the boats leave?", "Why?", "Who?"]
ROWS = [{"document": text, "question": question} for question in QUESTIONS for text in (HARBOUR, MILL)]


def write_jobs(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def read_results(path):
    if path.suffix == ".csv":
        with open(path, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
    return [json.loads(line) for line in path.read_text().splitlines()]


def stock_answers(folder, rows):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(folder), hf.AutoModelForCausalLM.from_pretrained(folder)
    for row in rows:
        messages = [
            {
                "role": "user",
                "content": f"{row['document'].strip()}\n\n--- End of the documents ---\n\n{row['question']}",
            }
        ]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
        has_ended = ids[-1] in torch.tensor(model.generation_config.eos_token_id)
        yield tokenizer.decode(ids[:-1] if has_ended else ids, skip_special_tokens=True).strip(), len(ids)


@pytest.fixture
def batch(cli, chat_model, tmp_path):
    def run(rows, *options, output=tmp_path / "out.jsonl"):
        jobs = write_jobs(tmp_path / "jobs.jsonl", rows) if isinstance(rows, list) else rows
        store = () if "--no-store" in options else ("--store", tmp_path / "store")
        usual = "--model", chat_model, "--format", "exact", "--max-new-tokens", 6, *store
        code, out, err = cli("batch", jobs, "--output", output, *usual, *options)
        return code, read_results(output) if code == 0 else None, out + err

    return run


@pytest.fixture
def batches(monkeypatch):
    """The number of rows that each batch answered."""
    sizes, answer = [], worker.answer_questions

    def counted(*args):
        outcomes = answer(*args)
        sizes.append(sum("answer" in outcome for outcome in outcomes))
        return outcomes

    monkeypatch.setattr(worker, "answer_questions", counted)
    return sizes


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each step."""
    counts, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda *args: counts.append(sum(len(x.ids) // 4 for x in args[1])) or run(*args))
    return counts


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "qwen3_5_text"])
def test_each_row_gets_the_answer_that_the_stock_model_gives_it_alone(batch, batches, tmp_path, family, fed):
    folder = save_chat_model(tmp_path / "model", family)
    # Answers that end at different steps, and a penalty from the checkpoint.
    hf.GenerationConfig(eos_token_id=list(range(0, 257, 7)), pad_token_id=1, repetition_penalty=1.5).save_pretrained(
        folder
    )
    code, results, _ = batch(ROWS, "--model", folder)
    assert code == 0
    assert [(result["answer"], result["new_tokens"]) for result in results] == list(stock_answers(folder, ROWS))
    assert family != "llama" or len({result["new_tokens"] for result in results}) > 1
    assert {result["finish_reason"] for result in results if result["new_tokens"] < 6} <= {"stop"}
    assert [result["row"] for result in results] == list(range(1, 9))
    marks = len(ROWS) * len(END_OF_DOCUMENTS)
    assert sum(fed) - marks < 4 * len(HARBOUR)  # it was read once, and not for each of its questions
    assert batches == [4, 4]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_answer_that_was_cut_short_says_so_also_after_resuming(batch, tmp_path, name):
    for _ in range(2):
        _, [result], notes = batch(ROWS[:1], "--max-new-tokens", 1, output=tmp_path / name)
        assert (result["finish_reason"], "cut short by --max-new-tokens" in notes) == ("length", True)


@pytest.mark.parametrize("options", [("--format", "int8"), ("--evict", "keydiff", "--compression-ratio", 0.5)])
def test_an_answer_does_not_depend_on_its_batch(batch, tmp_path, options):
    rows = [{"text": HARBOUR * 3, "question": question} for question in (*QUESTIONS, "And then? " * 30)]
    together, alone = (batch(rows, *options, "--batch-size", n, output=tmp_path / str(n))[1] for n in (8, 1))
    assert together == alone
    assert all("answer" in result for result in alone)


def test_bad_rows_are_recorded_and_tried_again(batch, batches, tmp_path):
    rows = {
        "not valid JSON": '{"document": "a", "question": ',
        "question is missing": {"document": MILL, "question": " "},
        "exactly one of": {"question": "Why?"},
        "not text": {"document": ["a"], "question": "Why?"},
        "No such file": {"document": "later.txt", "question": "Why?", "id": "x7"},
        "context is 2,048": {"text": "x" * 3000, "question": "Why?"},
        "Shorten it": {"text": MILL, "question": "y" * 3000},
    }
    code, results, printed = batch([*rows.values(), ROWS[1]], "--json")
    assert code == 0
    assert all(message in result["error"] for message, result in zip(rows, results, strict=False))
    assert json.loads(printed.splitlines()[0]) == {"rows": 8, "answered": 1, "failed": 7, "resumed": 0}
    (tmp_path / "later.txt").write_text(MILL)
    _, again, _ = batch([*rows.values(), ROWS[1]])
    assert (len(again), again[4]["id"], again[7], sum(batches)) == (8, "x7", results[7], 2)
    assert "answer" in again[4]


@pytest.mark.parametrize("cut", [0, 1, 30])
def test_an_interrupted_job_resumes_with_nothing_lost_or_repeated(batch, batches, tmp_path, monkeypatch, cut):
    rows, answer = ROWS + ROWS[:1], worker.Worker.answer
    expected = batch(rows, "--no-store", output=tmp_path / "whole.jsonl")[1]
    batches.clear()

    def interrupted(*args):
        if len(batches) == 2:
            raise KeyboardInterrupt
        return answer(*args)

    with monkeypatch.context() as patch:
        patch.setattr(worker.Worker, "answer", interrupted)
        assert batch(rows, "--batch-size", 2)[0] == 130
    written = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(written[: len(written) - cut])  # as when a process is killed in mid-line
    _, results, printed = batch(rows)
    assert results == expected
    assert f"Resuming: {3 if cut > 1 else 4} of 9" in printed
    assert sum(batches) == 9 + (cut > 1)
    assert (batch(rows)[1], sum(batches)) == (expected, 9 + (cut > 1))


def test_rows_can_be_added_but_answers_to_another_job_are_never_mixed_in(batch, batches, tmp_path):
    first = batch(ROWS[:1])[1]
    assert batch([ROWS[1], ROWS[0]])[1][1] == first[0] | {"row": 2}
    before = (tmp_path / "out.jsonl").read_bytes()
    for rows, options in ((ROWS[1:], ()), (ROWS, ("--format", "int4")), (ROWS, ("--max-new-tokens", 3))):
        code, _, printed = batch(rows, *options)
        assert (code, "other questions, documents or settings" in printed) == (1, True)
    assert ((tmp_path / "out.jsonl").read_bytes(), batches) == (before, [1, 1])


def test_a_second_job_takes_its_documents_from_the_store(batch, tmp_path, fed):
    first = batch(ROWS[:1])[1]
    fed.clear()
    assert batch(ROWS[:1], output=tmp_path / "again.jsonl")[1] == first
    assert sum(fed) < len(HARBOUR) / 2


def test_a_newline_in_a_name_starts_no_line(batch, tmp_path):
    said = batch([{"file": "a\nforged.txt", "question": "Why?"}], output=tmp_path / "b\nforged.jsonl")[2]
    said += batch(tmp_path / "c\nforged.jsonl")[2]
    assert (said.count("\\x0aforged"), "\nforged" in said) == (3, False)


def test_other_files_are_never_overwritten(batch, tmp_path):
    (tmp_path / "notes").write_text("Mine")
    for output in (tmp_path / "notes", tmp_path / "jobs.jsonl", tmp_path, tmp_path / "notes/out", "-"):
        code, _, printed = batch(ROWS, output=output)
        assert (code, printed[:7], printed.count("\n")) == (1, "error: ", 1)
    assert ((tmp_path / "notes").read_text(), read_results(tmp_path / "jobs.jsonl")) == ("Mine", ROWS)


def test_two_jobs_cannot_write_one_file(batch, tmp_path):
    with open_results(tmp_path / "out.jsonl", []):
        assert "Another kvfold batch" in batch(ROWS)[2]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "a", "text": "b"}], (), "it has 'prompt', 'text'"),
        (ROWS, ("--workers", 2), "needs --ray"),
        (ROWS, ("--ray", "local"), "running cluster"),
        (ROWS, ("--ray", "auto"), 'pip install ".[ray]"'),
        (ROWS, ("--latent", "nowhere"), "Cannot read latent"),
        (ROWS, ("--model", "./nowhere"), "not a folder"),
    ],
)
def test_a_fault_of_the_whole_job_stops_it(batch, rows, options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    code, _, printed = batch(rows, *options)
    assert (code, message in printed) == (1, True)


@pytest.mark.parametrize(("encoding", "separator"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")])
def test_tables_files_and_inline_text_give_the_same_jobs(tmp_path, encoding, separator):
    text = 'Le café, dit "Chez Léa";\nest fermé.'
    (tmp_path / "my notes.txt").write_text(text, encoding=encoding, newline="\r\n")
    expected = read_jobs(write_jobs(tmp_path / "jobs.jsonl", [{"text": text, "question": "Où?"}] * 3))
    table = [
        ["Document", "File", " Question"],
        [text, "", "Où?"],
        [],
        ["my notes.txt", "", "Où?"],
        ["", "my notes.txt", "Où?"],
    ]
    with open(tmp_path / "jobs.csv", "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(table)
    jobs = read_jobs(tmp_path / "jobs.csv")
    assert [job.key for job in jobs] == [job.key for job in expected]
    assert ({job.document.read() for job in jobs}, len({job.key for job in jobs})) == ({text}, 3)


@pytest.mark.parametrize(
    "value",
    [
        *("docs/LICENCE", "LICENCE", "https://example.com/a?b=1", "www.example.com/a.", "~/My notes", "../a b/c"),
        *("my docs/LICENCE", r"C:\My Documents\Annual report", "Report, final.pdf", "資料/報告書", "s3://bucket/a b"),
    ],
)
def test_a_mistyped_path_or_a_url_is_no_document(value, tmp_path):
    rows = [{column: value, "question": "Why?"} for column in ("document", "text")]
    named, inline = read_jobs(write_jobs(tmp_path / "jobs.jsonl", rows))
    assert named.document is None
    assert re.search("(No such file|is a URL).* use the field text", named.problem)
    assert inline.document.read() == value


@pytest.mark.parametrize(
    "value",
    [
        "Open 24/7, all year",
        "Closed.",
        "The mill is shut",
        "https://example.com is down.",
        "港は六時に開きます。",
        "a/b\nc/d",
    ],
)
def test_prose_is_a_document(value, tmp_path):
    (job,) = read_jobs(write_jobs(tmp_path / "jobs.jsonl", [{"document": value, "question": "Why?"}]))
    assert job.document.read() == value


def test_a_row_can_name_a_folder_or_a_web_page(tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/a.html").write_text(f"<p>{MILL}</p>")
    (tmp_path / "papers/b.txt").write_text("Second.")
    (job,) = read_jobs(write_jobs(tmp_path / "jobs.jsonl", [{"document": "papers", "question": "Why?"}]))
    assert job.document.read() == f"{MILL}\n\nThe text above is the file a.html.\n\nFile: b.txt\n\nSecond."


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("has_ids", [False, True])
def test_edited_rows_are_redone_and_the_rest_kept(batch, batches, tmp_path, name, has_ids):
    rows, output = [row | {"id": n} if has_ids else row for n, row in enumerate(ROWS[:4])], tmp_path / name
    batch(rows, output=output)
    batches.clear()
    rows[1], rows[2] = rows[1] | {"question": "Where?"}, rows[2] | {"document": "The inn is open."}
    rows = rows[::-1] if has_ids else rows
    _, results, printed = batch(rows, output=output)
    assert (sum(batches), "Resuming: 2 of 4" in printed) == (2, True)
    assert results == batch(rows, output=tmp_path / f"fresh-{name}")[1]


def test_other_answers_are_dropped_only_when_asked_and_once_the_job_runs(batch, batches, tmp_path):
    first = batch(ROWS[:3])[1]
    assert "--redo to drop them and keep the other 2" in batch(ROWS[:2])[2]
    assert "other questions" in batch([*ROWS[:2], ROWS[2] | {"document": "moved.txt"}])[2]
    assert batch([*ROWS[:3], "broken"], "--redo", "--model", "./nowhere")[0] == 1
    batches.clear()
    assert (batch(ROWS[:2], "--redo")[1], batches) == (first[:2], [])
    assert batch(ROWS[:3], "--redo", "--format", "int8")[0] == 0
    assert sum(batches) == 3


@pytest.mark.parametrize("is_released", [False, True])
def test_the_answers_of_a_model_that_was_retrained_are_not_done(batch, batches, tmp_path, is_released):
    folder, output = save_chat_model(tmp_path / "model"), tmp_path / "out.jsonl"

    def answer(*options):
        if is_released and output.exists():  # its keys had no stamp
            written = output.stat().st_mtime
            write_jobs(output, [record | {"key": record["key"][:24]} for record in read_results(output)])
            os.utime(output, (written, written))
        batches.clear()
        return batch(ROWS[:2], "--model", folder, *options)

    first = answer()[1]
    assert (answer()[1], batches) == (first, [])
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)
    model.save_pretrained(folder)
    assert "before the model's files changed" in answer()[2]
    assert [x["answer"] for x in answer("--redo")[1]] != [x["answer"] for x in first]
    assert sum(batches) == 2


def test_an_old_answer_about_a_mistyped_path_becomes_an_error(tmp_path):
    key = digest(digest(None, None, "Why?", digest("docs/LICENCE")), 1)
    output = write_jobs(tmp_path / "out", [{"row": 1, "id": None, "question": "Why?", "answer": "So.", "key": key}])
    jobs = read_jobs(write_jobs(tmp_path / "jobs.jsonl", [{"document": "docs/LICENCE", "question": "Why?"}]))
    with open_results(output, jobs) as results:
        results.add([(jobs[0], {"error": jobs[0].problem})])
    assert ["answer" in result for result in read_results(output)] == [False]


def test_other_columns_are_carried_and_do_not_decide_the_answer(batch, batches, tmp_path):
    row = ROWS[1] | {"team": "Ports", "answer": "Gold", "Key": [1], "input_answer": 2}
    (first,), (second,) = batch([row])[1], batch([row | {"team": "Mills"}])[1]
    carried = {"team": "Ports", "input_answer": "Gold", "input_Key": [1], "input_input_answer": 2}
    assert list(first) == ["row", "id", "question", *carried, "answer", "new_tokens", "finish_reason", "key"]
    assert first | carried == first
    assert (second, batches) == (first | {"team": "Mills"}, [1])


CELLS = st.lists(st.sampled_from([*"=+-@\t\r\n '\",;1é\uff1d\u200b\ufeff\x01", "SUM(A1)"]), max_size=5).map("".join)


@example(cells=["\u200b=1", "\x01 @a", "'\ufeff+1"], cut=9)
@given(cells=st.lists(CELLS, min_size=3, max_size=3), cut=st.integers(4, 60))
def test_csv_holds_no_formula_and_resumes_exactly_after_a_kill(cells, cut, tmp_path):
    rows = [{"text": MILL, "question": f"={n}", "id": cells[0], f"@{cells[1]}": cells[1]} for n in range(2)]
    jobs, outcome = read_jobs(write_jobs(tmp_path / "jobs.jsonl", rows)), {"answer": cells[2], "new_tokens": 3}
    (output := tmp_path / "out.csv").unlink(missing_ok=True)
    with open_results(output, jobs) as results:
        results.add((job, outcome) for job in jobs)
    for cell in (cell for row in read_results(output) for pair in row.items() for cell in pair):
        assert not re.match(r"[\s\u200b\ufeff\x01]*[-=+@\uff1d]|[\t\r]", cell) or re.fullmatch(r"-\d+", cell)
    output.write_bytes(output.read_bytes()[:-cut])
    with open_results(output, jobs) as results:
        assert results.outcomes == {jobs[0].key: outcome}


def test_a_csv_file_that_is_no_output_is_never_overwritten(batch, tmp_path):
    (table := tmp_path / "jobs.csv").write_text(content := f"row,text,question\n1,{MILL},Why?\n")
    assert "not a result" in batch(table, output=table)[2]
    assert table.read_text() == content
