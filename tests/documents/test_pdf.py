"""A PDF reads as it looks."""

import pytest
from document_files import PICTURE, drawn_pdf, line
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfold.documents.converters.__main__ import convert

LEFT = [
    "The north pier opens at six in the morning, and",
    "a night there costs nine pounds for any boat",
    "that is shorter than twelve metres.",
]
RIGHT = [
    "The south quay is kept for fishing boats, and",
    "landing a catch there costs forty pounds, which",
    "is paid at the gate.",
]
TURNS = ["1 0 0 1 0 0", "0 1 -1 0 792 0", "-1 0 0 -1 612 792", "0 -1 1 0 0 612"]


def text_of(*pages, **options):
    return convert("pdf", drawn_pdf(pages, **options))["text"]


def draw(rows, by_column=False, width=90):
    cells = [(column, number, text) for number, row in enumerate(rows) for column, text in enumerate(row) if text]
    return "".join(line(50 + width * x, 500 - 13 * y, text) for x, y, text in (sorted(cells) if by_column else cells))


@pytest.mark.parametrize("by_column", [False, True])
def test_columns_of_prose_stay_whole(by_column):
    text = text_of(draw(list(zip(LEFT, RIGHT, strict=True)), by_column, 260))
    assert text == "\n".join([*LEFT, "", *RIGHT])


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.sampled_from(["", "7", "1,250", "two words"]), min_size=3, max_size=3), max_size=5),
    st.booleans(),
)
def test_a_table_keeps_its_rows_and_its_empty_cells(values, by_column):
    rows = [["Item", "A", "B", "C"], *([f"Row {n}", *row] for n, row in enumerate(values)), ["Sum", "1", "", "3"]]
    assert text_of(draw(rows, by_column)) == "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_what_is_drawn_from_the_bottom_up_is_read_from_the_top():
    assert text_of("".join(line(50, 100 + 12 * n, text) for n, text in enumerate(LEFT[::-1]))) == "\n".join(LEFT)


def test_a_list_is_not_a_table():
    assert text_of(draw([["1.", "Rent"], ["(a)", "Pets"]], width=40)) == "1. Rent\n(a) Pets"


@pytest.mark.parametrize("shown", [0, 90, 180, 270])
@pytest.mark.parametrize("turn", TURNS)
def test_turned_pages_and_turned_text(turn, shown):
    page = f"{turn} cm\n" + line(50, 530, "High water is at six") + draw([["Day", "Time"], ["Monday", "14:25"]])
    text = text_of(page, page_keys=f"/Rotate {shown}")
    assert text == "High water is at six\n\n| Day | Time |\n| Monday | 14:25 |"


def test_right_to_left():
    sentence = "הנמל נפתח בשעה שש"
    letters = sorted(set(sentence) - {" "})
    names = "".join(f"/uni{ord(letter):04X}" for letter in letters)
    font = f"/BaseFont/Any/FirstChar 32/LastChar 127/Widths[{'600 ' * 96}]/Encoding<</Differences[65{names}]>>"
    glyphs = "".join(x if x == " " else chr(65 + letters.index(x)) for x in reversed(sentence))
    assert text_of(line(300, 700, glyphs), font=font) == sentence
    one_by_one = [line(300 + 6 * glyphs.index(word), 700, word) for word in glyphs.split()]
    assert text_of("".join(one_by_one), font=font) == text_of("".join(one_by_one[::-1]), font=font) == sentence
    mixed = [glyphs.split()[0], "12", "ab", "cd", glyphs.split()[-1]]
    places = [300 + 6 * len(" ".join([*mixed[:n], ""])) for n in range(len(mixed))]
    assert text_of("".join(map(line, places, [700] * 5, mixed)), font=font) == "הנמל ab cd 12 שש"
    assert text_of(line(300, 700, f"a.txt {glyphs}"), font=font) == f"{sentence} a.txt"


def test_raised_and_lowered_text():
    pieces = [
        ("It holds 10", 10, 0),
        ("5", 7, 4),
        (" litres of H", 10, 0),
        ("2", 7, -2),
        ("O, 10", 10, 0),
        ("3", 10, 4),
    ]
    page = "".join(f"/F {size} Tf {rise} Ts ({text}) Tj " for text, size, rise in pieces)
    assert text_of(f"BT 60 700 Td {page} ET") == "It holds 10^5 litres of H_{2}O, 10^3"


def test_values_stand_beside_their_labels():
    fields = {
        "Boat:": "/Widget/FT/Tx/V(Kittiwake)",
        "Paid:": "/Widget/FT/Btn/V/Yes/AS/Yes/AP<</N<</Yes 1>>>>",
        "Dog:": "/Widget/FT/Btn/V/Off/AS/Off/AP<</N<</Yes 1>>>>",
        "Pier:": "/Widget/FT/Ch/Ff 131072/V(n)/Opt[[(s)(South)][(n)(North)]]",
        "Key:": "/Widget/FT/Tx/F 2/V(hidden)",
        "Date:": "/FreeText/Contents(3 May)",
        "End": "/Text/Contents(Why?)",
    }
    page = "".join(line(60, 700 - 50 * n, label) for n, label in enumerate(fields))
    notes = [
        f"<</Type/Annot/Subtype{keys}/T(f{n})/Rect[140 {695 - 50 * n} 290 {713 - 50 * n}]>>"
        for n, keys in enumerate(fields.values())
    ]
    links = [f"{4 + n} 0 R" for n in range(len(notes))]
    form = f"/AcroForm<</Fields[{' '.join(links[:5])}]>>"
    text = text_of(page, page_keys=f"/Annots[{' '.join(links)}]", catalog_keys=form, more=notes)
    assert [" ".join(each.split()) for each in text.split("\n\n")] == [
        *("Boat: Kittiwake", "Paid: [x]", "Dog: [ ]", "Pier: North", "Key:", "Date: 3 May", "End"),
        "[Comment by f6: Why?]",
    ]


def test_a_scan_under_a_heading_is_named():
    result = convert("pdf", drawn_pdf([line(50, 700, "Text"), line(50, 700, "Scan") + f"2 0 0 2 0 0 cm {PICTURE}"]))
    assert result["unread"] == ["pictures, from which nothing is read, on pages: 2"]
