"""`ask --in-parts`, and a chat's commands."""

import json
from types import SimpleNamespace

import pytest

from kvfold.cli import output
from kvfold.documents.sources import Source
from kvfold.hf.caching.stats import CacheStats
from kvfold.serving.answers import Answer
from kvfold.serving.in_parts import answer_in_parts


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abc":
        (tmp_path / "in" / f"{name}.txt").write_text(f"Pier {name} opens at six. " * 40)
    return tmp_path / "in"


def test_each_part_is_read_once(cli, chat_model, folder):
    command = "ask", folder, "--model", chat_model, "--max-new-tokens", 2, "--json", "-q", "When?", "-q", "Why?"
    code, _, err = cli(*command)
    assert (code, "--in-parts" in err) == (1, True)
    code, out, err = cli(*command, "--in-parts")
    assert (code, "3 parts (0 reused)" in err) == (0, True)
    for record in map(json.loads, out.splitlines()):
        assert record["cache"]["reused_tokens"] > 3 * 40 * len("Pier a opens at six. ")
        assert set(record["files"]) <= {"a.txt", "b.txt", "c.txt"}
    assert "3 parts (3 reused)" in cli(*command, "--in-parts")[2]
    (folder / "a.txt").write_text("Pier a is shut. " * 55)
    assert "3 parts (2 reused)" in cli(*command, "--in-parts")[2]


def test_what_does_not_go_with_parts(cli, chat_model, folder):
    command = "ask", folder, "-q", "When?", "--in-parts"
    assert cli(*command, "--server", "127.0.0.1:1")[0] == 2
    assert "less than the model's context" in cli(*command, "--model", chat_model, "--part-tokens", 5000)[2]
    assert "lower --part-tokens" in cli(*command, "--model", chat_model, "-q", "Why? " * 300)[2]


class Scripted:
    """An answerer that has one token for each character."""

    def __init__(self, reply, log, context=None):
        self.reply, self.log, self.asked = reply, log, []
        self.prompts = SimpleNamespace(context=context, conversation="".join)

    def submit(self, turns, *_):
        self.log.append("submit")
        self.asked.append(turns[-1])
        return SimpleNamespace(job=SimpleNamespace(cancel=int), wait=self.wait)

    def wait(self, show=len, _=len):
        self.log.append("wait")
        show(self.reply)
        sizes = dict.fromkeys(["tokens_seen", "tokens_held", "nbytes", "uncompressed_nbytes", "reused_tokens"], 1)
        stats = CacheStats(**sizes, clipped_values=0, fp8_scales=None, format="", backend="")
        return Answer(self.reply, "", 1, "stop", 0, None, stats, 1)


def joined(replies, joiner):
    parts = [([Source(f"{n}.txt", "")], Scripted(reply, joiner.log)) for n, reply in enumerate(replies)]
    answer, files = answer_in_parts(parts, joiner, ["When?"], 8, None, (shown := []).append, len)
    assert shown == [answer.text]
    return answer.text, files


def test_answers_are_joined_and_name_their_files():
    joiner = Scripted("Six, says 2.txt.", log := [])
    assert joined(["At five.", "NOT FOUND", "At six."], joiner) == ("Six, says 2.txt.", ["2.txt"])
    assert log[:4] == ["submit"] * 3 + ["wait"]
    assert ["At five." in joiner.asked[0], "NOT FOUND" in joiner.asked[0]] == [True, False]
    assert joined(["Not found.", "At six."], joiner) == ("At six.", ["1.txt"])
    assert joined(["NOT FOUND\n\nSorry.", "It does not say. NOT FOUND."], joiner) == (
        "No part of the text answers that.",
        [],
    )
    excuse = "The text does not say. It only lists fees. Therefore, the answer to the question is:\n\nNOT FOUND"
    assert joined([excuse, "At six."], joiner) == ("At six.", ["1.txt"])
    halves = "It opens at six. The fee is NOT FOUND.", "NOT FOUND\nSix", "It names no fee. It opens at six. NOT FOUND"
    for answer in ("It is 404 NOT FOUND.", "Not found errors are logged.", "It does not open.", *halves):
        assert joined(["NOT FOUND", answer], joiner) == (answer, ["1.txt"])


def test_more_answers_than_fit_are_joined_in_rounds():
    joiner = Scripted("Six.", [], context=500)
    assert joined(["x" * 80] * 20, joiner) == ("Six.", [f"{n}.txt" for n in range(20)])
    assert max(map(len, joiner.asked)) <= 500
    assert sum(each.count("x" * 80) for each in joiner.asked) == 20


def test_clear_and_add(cli, chat_model, folder):
    (folder / "b.txt").rename(added := folder / "b c.txt")
    options = "--model", chat_model, "-s", "exact", "--max-new-tokens", 3, "--json"
    typed = f"When?\nWhy?\n/clear\nWhen?\n/add {added}\n/add {added}\nWho?\n/clear\nWhen?\n"
    code, out, err = cli("ask", folder / "a.txt", *options, stdin=typed)
    first, second, cleared, longer, both = (
        (x["answer"], x["cache"]["tokens_seen"]) for x in map(json.loads, out.splitlines())
    )
    assert (code, cleared) == (0, first)
    assert (second[1] > first[1], longer[1] > both[1]) == (True, True)
    together = json.loads(cli("ask", folder / "a.txt", added, *options, "-q", "When?")[1])
    assert both == (together["answer"], together["cache"]["tokens_seen"])
    assert err.count("Type /clear") == 2  # the two files nearly fill the context
    assert "cut short" in err


def test_a_chat_that_is_full_says_how_to_go_on(cli, chat_model, folder):
    typed = f"{'Why? ' * 150}\n" * 2
    code, _, err = cli("ask", folder / "a.txt", "--model", chat_model, "--max-new-tokens", 1, stdin=typed)
    assert (code, "/clear" in err.splitlines()[-1]) == (1, True)


def test_a_log_gets_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(output, "_SECONDS_BETWEEN_NOTES", 0)
    with output.ReadingProgress(3000) as progress:
        progress.end(1000, reused=1000)
        progress.begin("Reading part 2 of 3")
        progress.reach(500)
        progress.reach(1000)
    assert "Reading part 2 of 3: 1,000 of 2,000 tokens, about 0:00:" in capsys.readouterr().err
