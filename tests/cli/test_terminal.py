"""No escape sequence reaches the terminal, and the chat is a good one to type in."""

import json
import os
import pty
import select
import sys
import warnings

import pytest
from models import pair, prompt

from kvfold import PrefixStore
from kvfold.cli import output
from kvfold.progress import progress_bar
from kvfold.serving.answers import Answering

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m"


def assert_harmless(printed):
    assert "\\x1b" in printed
    assert not {"\x1b", "\x9b"} & set(printed)


def test_an_answer_in_pieces_and_a_warning(cli, chat_model, monkeypatch):
    def answer(self, show, show_reasoning, wait=Answering.wait):
        warnings.warn(HOSTILE, stacklevel=1)
        for piece in HOSTILE:
            show(piece)
        return wait(self)._replace(text=HOSTILE)

    monkeypatch.setattr(Answering, "wait", answer)
    _, out, err = cli("ask", "--model", chat_model, "-q", HOSTILE, stdin="Text")
    assert_harmless(out)
    assert_harmless(err)
    assert json.loads(cli("ask", "--model", chat_model, "-q", "Why?", "--json", stdin="Text")[1])["answer"] == HOSTILE


def test_a_terminal_gets_no_control_character_at_all(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.show("a\rb\b\a\tc\né")
    assert capsys.readouterr().out == "a\\x0db\\x08\\x07\tc\né"


def test_names_cells_and_usage_errors(cli, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / HOSTILE).touch()
    (tmp_path / "jobs.csv").write_text(f"file,question\n{HOSTILE.replace(';', '')}.txt,Why?\n")
    assert_harmless(cli("ask", tmp_path / "folder", "-q", "Why?")[2])
    assert_harmless(cli("ask", tmp_path / HOSTILE, "-q", "Why?")[2])
    assert_harmless(cli("batch", tmp_path / "jobs.csv", "-o", tmp_path / "out")[2])
    code, _, err = cli("store", "list", HOSTILE)
    assert (code, err[:6]) == (2, "Usage:")
    assert_harmless(err)


def test_store_labels_and_progress(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(model := pair("llama")[1], "name_or_path", f"{HOSTILE}\nforged row")
    PrefixStore(tmp_path).prefill(model, prompt(20))
    assert_harmless(out := cli("store", "list", "--store", tmp_path)[1])
    assert len(out.splitlines()) == 3
    (bar := progress_bar(True)).add_task(f"[/red]{HOSTILE}")
    assert_harmless(bar.columns[0].render(bar.tasks[0]).plain)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("stdin_is_taken", [False, True])
def test_the_chat_edits_recalls_helps_and_leaves(stdin_is_taken, tmp_path):
    program = (
        "import os, sys; from kvfold.cli.chat import Chat, Keyboard;"
        "from kvfold.storage.prefixes.choice import StoreChoice; from types import SimpleNamespace as Any;"
        f"os.dup2(os.open({str(tmp_path / 'answers')!r}, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1);"
        + "os.dup2(os.open(os.devnull, os.O_RDONLY), 0);" * stdin_is_taken
        + "chat = Chat(Any(context=None), None, None, lambda turns: Any(answer=print(turns[-1])));"
        + f"chat.run(Keyboard({stdin_is_taken}, StoreChoice({str(tmp_path / 'store')!r}, None).memos()))"
    )
    settings = {"HOME": str(tmp_path), "TERM": "xterm", "INPUTRC": os.devnull}

    def chat(*lines):
        child, terminal = pty.fork()
        if not child:
            os.execve(sys.executable, [sys.executable, "-c", program], os.environ | settings)
        screen = b""
        try:
            for count, line in enumerate(lines, 1):
                while screen.count(b"> ") < count:
                    assert select.select([terminal], [], [], 30)[0], screen
                    screen += os.read(terminal, 4096)
                os.write(terminal, line.encode())
            assert os.waitpid(child, 0)[1] == 0
        finally:
            os.close(terminal)
        return screen.decode()

    up, left = "\x1b[A", "\x1b[D"
    screen = chat(f"Wy?{left}{left}h\r", f"{up}!\r", "/help\r", "/halp\r", "/etc/hosts?\r", "/exit\r")
    assert "Recall earlier questions" in screen
    assert "no command /halp" in screen
    chat(f"{up}{up}\r", "\x04")
    assert (tmp_path / "answers").read_text() == "Why?\nWhy?!\n/etc/hosts?\n/etc/hosts?\n"
