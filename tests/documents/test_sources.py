"""PDF, Word and HTML files, and folders."""

import hashlib
import os
import re
import socket
import subprocess
import sys

import pytest
from document_files import docx, pdf

from kvfold import InvalidInput
from kvfold.documents import conversion, sources
from kvfold.documents.conversion import read_document
from kvfold.documents.sources import join_sources, read_sources
from kvfold.storage.prefixes.choice import StoreChoice

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXT = "The café opens at six_o."


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.fixture
def memos(tmp_path_factory):
    return StoreChoice(str(tmp_path_factory.mktemp("store")), None).memos()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("no suffix", pdf(TEXT)),
        ("a.DOCX", docx(TEXT)),
        ("a.htm", f'<meta charset="cp850"><script>x</script><form><p>{TEXT}</p></form>'.encode("cp850")),
    ],
    ids=["pdf", "docx", "html"],
)
def test_documents_give_their_text_and_are_converted_once(name, content, tmp_path, memos, monkeypatch):
    assert read_document(path := write(tmp_path, name, content), None, memos) == TEXT
    monkeypatch.setattr(subprocess, "run", None)
    assert read_document(path, None, memos) == TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", pdf(None), "scanned"),
        ("a.pdf", pdf(TEXT, encrypted=True), "is encrypted"),
        ("a.pdf", pdf(TEXT, TEXT)[:600], "is damaged"),
        ("a.docx", docx(TEXT)[:-40], "is damaged"),
        ("a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "is encrypted"),
        ("a.pdf", b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(name, content, message, tmp_path):
    with pytest.raises(InvalidInput, match=f"{name} .*{message}"):
        read_document(write(tmp_path, name, content))


def test_scanned_pages_among_others_are_named(tmp_path):
    with pytest.warns(UserWarning, match="scanned or blank pages.*: 2, 3"):
        assert read_document(write(tmp_path, "a.pdf", pdf(TEXT, None, None))) == TEXT


def test_converting_is_bounded(tmp_path, monkeypatch):
    with pytest.raises(InvalidInput, match="too large to convert"):
        read_document(write(tmp_path, "a.docx", docx("a" * 30_000_000)))
    monkeypatch.setattr(conversion, "MAX_MEMORY", 120 << 20)
    with pytest.raises(InvalidInput, match="more than 120 MiB of memory"):
        read_document(write(tmp_path, "a.html", "<br>" * 10_000_000))
    monkeypatch.setattr(conversion, "MAX_SECONDS", 0.01)
    with pytest.raises(InvalidInput, match=r"takes more than 0\.01 s"):
        read_document(write(tmp_path, "a.pdf", pdf(TEXT)))


def test_converting_fetches_nothing(tmp_path):
    secret = write(tmp_path, "other.txt", "Another file")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        tags = f'<link rel="stylesheet" href="{url}"><img src="{url}"><iframe src="{secret.as_uri()}"></iframe>'
        with pytest.warns(UserWarning, match="1 embedded page"):
            text = read_document(write(tmp_path, "a.html", f'{tags}<script src="{url}"></script><p>{TEXT}</p>'))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert TEXT in text
    assert "Another file" not in text


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "anydoc", None)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InvalidInput, match=r"\[documents\]"):
        read_document(write(tmp_path, "a.pdf", pdf(TEXT)))
    with pytest.warns(UserWarning, match=r"\[documents\]"):
        assert read_document(write(tmp_path, "a.html", "<p>Six</p>")) == "<p>Six</p>"


def test_a_folder_is_read_by_name_and_what_is_skipped_is_said(tmp_path):
    files = {
        "b.txt": "B",
        "a/z.md": "Z",
        ".git/config": "x",
        ".env": "x",
        "empty": " \n",
        "c.png": b"\x89PNG\r\n\x1a\n\0",
    }
    for name, content in files.items():
        write(tmp_path, name, content)
    os.truncate(write(tmp_path, "film", b""), 70 << 20)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read_sources([tmp_path], report=(notes := []).append) == [("a/z.md", "Z"), ("b.txt", "B")]
    assert [note.removeprefix(f"Skipped: {tmp_path}/") for note in notes] == [
        ".env is hidden.",
        ".git is hidden.",
        "c.png is a binary file, not text.",
        "empty is empty.",
        "film is a binary file, not text.",
        "loop is a link to a folder.",
        "pipe is not a regular file.",
    ]


def test_a_folder_with_nothing_or_too_much_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InvalidInput, match="no file with text"):
        read_sources([tmp_path])
    for name in "abc":
        write(tmp_path, name, "Six.")
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    with pytest.raises(InvalidInput, match="Give fewer"):
        read_sources([tmp_path])
    monkeypatch.setattr(sources, "MAX_FILES", 2)
    with pytest.raises(InvalidInput, match="more than 2 files"):
        read_sources([tmp_path])


def test_new_and_changed_files_go_last(tmp_path, memos):
    text = ""
    for name in "mza":
        write(tmp_path, name, f"Text of {name}.")
        before, text = text, join_sources(read_sources([tmp_path], memory=memos))
        assert text.startswith(before)
    write(tmp_path, "z", "Changed.")
    assert [source.name for source in read_sources([tmp_path], memory=memos)] == ["m", "a", "z"]


def test_a_damaged_memo_is_a_miss_and_pruning_removes_it(tmp_path, cli):
    (memos := StoreChoice(str(tmp_path), None).memos()).put("six", "key")
    assert memos.get("key") == "six"
    (path,) = tmp_path.rglob("*.memo")
    path.write_bytes(path.read_bytes().replace(b"six", b"ten"))
    assert memos.get("key") is None
    cli("store", "prune", "--store", tmp_path, "--max-bytes", 0)
    assert not path.exists()


def test_reading_imports_no_pytorch(tmp_path):
    write(tmp_path, "in/a.txt", TEXT.encode("utf-16"))
    program = (
        "import sys, kvfold.text.prompts, kvfold.documents.corpus, kvfold.documents.sources as s;"
        "from kvfold.storage.prefixes.choice import StoreChoice as c;"
        "assert s.read_sources(['in'], memory=c('store', None).memos());"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("is_repository", [False, True])
def test_a_folder_follows_its_ignore_files(is_repository, tmp_path, cli):
    write(tmp_path, ".gitignore", "*")  # above the repository, so not its own
    files = {".gitignore": "build/\r\n*.key\r\n!open.key\r\n", "src/.gitignore": "/made.py", "~$lock.docx": "x"}
    files |= {name: f"<{name}>" for name in ("a.key", "open.key", "build/a", "build/b", "src/made.py", "src/own.py")}
    for name, content in (files | {".git/HEAD": "x"} if is_repository else files).items():
        write(folder := tmp_path / "in", name, content)
    (folder / "link").symlink_to("a.key")

    def shown(*arguments):
        code, out, err = cli("ask", *arguments, "--show-text", "--model", "./nowhere")
        assert code == 0
        return re.findall("<(.*)>", out), err

    names, err = shown(folder)
    assert (names, "Skipped 5 files" in err) == (["open.key", "src/own.py"], True)
    assert shown(folder, "--exclude", "*.py")[0] == ["open.key"]
    assert shown(folder, "--no-ignore", "--exclude", "*.key", "--exclude", "src/")[0] == ["build/a", "build/b"]
    assert shown(folder / "a.key", folder / "build", "--exclude", "*.key")[0] == ["a.key", "build/a", "build/b"]
    assert "is not a glob" in cli("ask", folder, "--show-text", "--exclude", "{a")[2]


def test_a_subfolder_follows_the_rules_of_its_repository(tmp_path):
    for name, content in {
        ".git/info/exclude": "b",
        ".gitignore": "src/a",
        "src/a": "A",
        "src/b": "B",
        "src/c": "C",
    }.items():
        write(tmp_path, name, content)
    assert read_sources([tmp_path / "src"]) == [("c", "C")]


def test_showing_the_text_keeps_nothing(tmp_path, cli):
    write(tmp_path, "in/a.docx", docx(TEXT))
    assert cli("ask", tmp_path / "in", "--show-text", "--store", tmp_path / "store")[:2] == (0, f"{TEXT}\n")
    assert not list(tmp_path.glob("store/**/*.memo"))


def test_text_from_the_first_converter_is_not_served(tmp_path, memos):
    key = "converted", "docx", hashlib.sha256(data := docx(TEXT)).hexdigest()
    memos.put({"text": "Old", "textless_pages": []}, *key)
    assert read_document(write(tmp_path, "a.docx", data), None, memos) == TEXT
