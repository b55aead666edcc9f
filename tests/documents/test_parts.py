"""Cutting documents into parts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold import InvalidInput
from kvfold.documents.parts import cut_into_parts, part_text
from kvfold.documents.sources import Source

TEXTS = st.lists(st.sampled_from(["word ", "x" * 30, ". ", "\n", "\n\n", "\n# Head\n", "é"]), min_size=1, max_size=60)
FILES = st.lists(TEXTS.map("".join).map(str.strip).filter(bool), min_size=1, max_size=12)


def named(texts):
    return [Source(f"d{index // 4}/f{index}", text) for index, text in enumerate(texts)]


@given(FILES, st.integers(20, 400))
def test_parts_fit_and_lose_nothing(texts, limit):
    parts = cut_into_parts(sources := named(texts), len, limit)
    assert all(len(part_text(part)) <= limit for part in parts)
    for source in sources:
        pieces = [piece.text for part in parts for piece in part if piece.name == source.name]
        assert "".join("".join(pieces).split()) == "".join(source.text.split())
        assert len(pieces) == 1 or len(part_text([source])) > limit


@given(st.lists(st.integers(1, 90), min_size=2, max_size=30), st.data())
def test_a_file_that_grows_leaves_the_other_parts_alone(sizes, data):
    before = cut_into_parts(sources := named("x" * size for size in sizes), len, 200)
    changed = sources[index := data.draw(st.integers(0, len(sizes) - 1))]
    sources[index] = changed._replace(text=changed.text + "y" * data.draw(st.integers(1, 80)))
    after = cut_into_parts(sources, len, 200)
    assert all(part in after for part in before if changed not in part)


def test_a_long_file_is_cut_before_its_headings():
    sections = [f"# Part {n}\n\nOne two three.\n\nFour five six." for n in range(4)]
    parts = cut_into_parts([Source("a", "\n\n".join(sections))], len, 75)
    assert [part[0].text for part in parts] == sections


@pytest.mark.parametrize(("name", "row"), [("a.xlsx", "| {} | {} |"), ("a.csv", "{},{}")])
def test_each_piece_of_a_table_has_its_header(name, row):
    header, rows = row.format("Pier", "Fee"), [row.format(n, n * n) for n in range(60)]
    pieces = [part[0].text.split("\n") for part in cut_into_parts([Source(name, "\n".join([header, *rows]))], len, 120)]
    assert {piece[0] for piece in pieces} == {header}
    assert [each for piece in pieces for each in piece[1:]] == rows


def test_too_small_a_part_is_refused():
    with pytest.raises(InvalidInput, match="--part-tokens"):
        cut_into_parts([Source("name", "Some text")], len, 5)
