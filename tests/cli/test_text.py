import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvfold
from kvfold.documents import files as text
from kvfold.documents.files import read_text

CLEAN = "Café — “naïve” 5 €\n\nsecond line\n"


def read(tmp_path, data, *arguments):
    (tmp_path / "file").write_bytes(data)
    return read_text(tmp_path / "file", *arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    assert read(tmp_path, CLEAN.replace("\n", line_end).encode(encoding)) == CLEAN


def test_windows_text_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(tmp_path, CLEAN.encode("cp1252")) == CLEAN


@pytest.mark.parametrize(("content", "encoding"), [("Привет, мир", "cp1251"), ("これは文書です", "shift_jis")])
def test_other_scripts_need_their_encoding_named(tmp_path, content, encoding):
    with pytest.raises(kvfold.InvalidInput, match="--encoding"):
        read(tmp_path, content.encode(encoding))
    assert read(tmp_path, content.encode(encoding), encoding) == content


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"%PDF-1.7\n1 0 obj", "binary"),
        (bytes(range(256)) * 4, "binary"),
        ("café".encode() + b"\xff", "not valid"),
    ],
)
def test_files_that_are_not_text(tmp_path, data, message):
    with pytest.raises(kvfold.InvalidInput, match=message):
        read(tmp_path, data)


def test_missing_files_folders_and_the_size_limit(tmp_path, monkeypatch):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(kvfold.InvalidInput, match="Cannot read"):
            read_text(path)
    monkeypatch.setattr(text, "MAX_BYTES", 10)
    with pytest.raises(kvfold.InvalidInput, match="limit"):
        read(tmp_path, b"x" * 11)


@pytest.mark.parametrize("content", ["\x1b[31mred\x1b[0m\n" * 9, "BMI,ID3\n", "a\bab\bb\f"])
def test_utf8_is_never_taken_for_binary(tmp_path, content):
    assert read(tmp_path, content.encode()) == content


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Zażółć gęślą jaźń, powiedział właściciel małego sklepu.".encode("cp1250"), "looks like Windows-1250"),
        (("The café’s “menu” is short. " * 9).encode() + b"caf\xe9", "damaged, or mixes"),  # noqa: RUF001
    ],
)
def test_text_that_windows_1252_would_garble_is_refused(tmp_path, data, message):
    with pytest.raises(kvfold.InvalidInput, match=message):
        read(tmp_path, data)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1a")), st.integers(0, 50))
def test_any_utf8_is_read_as_it_is(content, padding):
    content = f"a{content}{' and so on' * padding}"
    assert text.text_of(content.encode(), "a") == content
