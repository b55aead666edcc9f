"""PDF: pdfium finds the words and their places, in the order in which they are drawn."""

import ctypes
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pypdfium2
from pypdfium2 import raw

from kvfold.documents.converters import notation
from kvfold.documents.converters.pdf_layout import RIGHT_TO_LEFT, Word, lay_out

_LARGE_PICTURE = 0.1  # of the page; smaller ones are mostly logos
_LINE_END_HYPHENS = 0x02, 0xFFFE
_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_NOT_COMMENTS = raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_WIDGET
_PASSWORD = 1 << 13  # a flag of text fields


def convert(data: bytes, unread: list[str]) -> str:
    document, texts = pypdfium2.PdfDocument(data), []
    document.init_forms()
    gaps: dict[str, list[int]] = {}
    for number in range(len(document)):
        with closing(document[number]) as page:
            texts.append(text := _page_text(page, document.formenv))
            if not text:
                gaps.setdefault("scanned or blank pages, from which nothing is read", []).append(number + 1)
            elif _has_large_picture(page):
                gaps.setdefault("pictures, from which nothing is read, on pages", []).append(number + 1)
            if "\ufffd" in text:
                gaps.setdefault("characters that their font does not name, on pages", []).append(number + 1)
    unread += [f"{gap}: {notation.listed(numbers)}" for gap, numbers in gaps.items()]
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        unread.append("an XFA form, from which nothing is read. Print it to a new PDF")
    if attachments := document.count_attachments():
        unread.append(f"{notation.counted(attachments, 'attached file')}, from which nothing is read")
    return "\n\n".join(filter(None, texts))


def _page_text(page: Any, form: Any) -> str:
    """Text that runs in another direction than most, such as a note up the margin, comes after the rest."""
    page.set_rotation(0)
    words = _words(page)
    turns = Counter({turn: len(each) for turn, each in words.items()})
    main = turns.most_common(1)[0][0] if turns else 0
    if main:  # pdfium orders the pieces of a line as the page is shown
        page.set_rotation(90 * main)
        words = _words(page)
    values, comments = _annotations(page, form, main)
    parts = [lay_out(words.pop(main, []), values), *(lay_out(each, []) for each in words.values()), *comments]
    return notation.spell_shifts("\n\n".join(filter(None, parts)))


def _words(page: Any) -> dict[int, list[Word]]:
    """By the number of quarter turns that their direction is anticlockwise from the page's."""
    words: dict[int, list[Word]] = {}
    matrix, x, y = raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    with closing(page.get_textpage()) as text_page:
        handle = text_page.raw
        for text, first, last, is_spaced in _pieces(handle):
            raw.FPDFText_GetMatrix(handle, first, matrix)
            turn = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4
            size = abs(raw.FPDFText_GetFontSize(handle, first)) * math.hypot(matrix.c, matrix.d)
            raw.FPDFText_GetCharOrigin(handle, first, x, y)
            edges = [*_extent(handle, first, turn), *_extent(handle, last, turn)]
            if edges[2] < edges[0] and len(text) == last + 1 - first and not RIGHT_TO_LEFT.search(text):
                # In a line from right to left, pdfium turns "a.txt" into "txt.a".
                places = {index: _extent(handle, index, turn) for index in range(first, last + 1)}
                text = "".join(text[index - first] for index in sorted(places, key=places.__getitem__))
                edges = [edge for extent in places.values() for edge in extent]
            if (width := (max(edges) - min(edges)) / len(text)) > 4 * size:  # a bitmap font has a scale of its own
                size = 2 * width
            word = Word(text, min(edges), max(edges), _turned(x.value, y.value, turn)[1], size or 1.0, is_spaced)
            words.setdefault(turn, []).append(word)
    return words


def _extent(handle: Any, index: int, turn: int) -> tuple[float, float]:
    """Of a character, along its line."""
    raw.FPDFText_GetLooseCharBox(handle, index, box := raw.FS_RECTF())
    return ((box.left, box.right), (box.bottom, box.top), (-box.right, -box.left), (-box.top, -box.bottom))[turn]


def _pieces(handle: Any) -> Iterator[tuple[str, int, int, bool]]:
    """Characters that are drawn together with no space: their text, first and last index, and if a space precedes."""
    letters: list[str] = []
    first, last, owner, is_spaced, count = 0, 0, None, False, raw.FPDFText_CountChars(handle)
    for index in range(count + 1):
        code = raw.FPDFText_GetUnicode(handle, index) if index < count else 32
        if letters and 0x300 <= code <= 0xFFFF and unicodedata.category(chr(code)) == "Mn":
            letters.append(chr(code))  # an accent or a vowel point is drawn apart from its letter
            continue
        is_space = code in (9, 10, 13, 32, 0xA0)
        drawn_by = None if is_space else bytes(raw.FPDFText_GetTextObject(handle, index))
        if letters and drawn_by != owner:
            text = "".join(letters).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            yield text, first, last, is_spaced
            letters, is_spaced = [], False
        if is_space:
            is_spaced = is_spaced or code not in (10, 13)  # pdfium also breaks the line at some raised text
            continue
        if not letters:
            first, owner = index, drawn_by
        if code in _LINE_END_HYPHENS and raw.FPDFText_IsHyphen(handle, index):
            code = ord("-")
        elif not 32 < code <= 0x10FFFF or (raw.FPDFText_HasUnicodeMapError(handle, index) and code > 126):
            code = 0xFFFD
        letters.append(chr(code))
        last = index


def _turned(x: float, y: float, turn: int) -> tuple[float, float]:
    """To the right and downwards, for a reader of text that is turned so."""
    return ((x, -y), (y, x), (-x, y), (-y, -x))[turn]


def _annotations(page: Any, form: Any, turn: int) -> tuple[list[Word], list[str]]:
    """What has been typed on the page, each at its place, and the comments."""
    values, comments, box = [], [], raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        kind, contents = raw.FPDFAnnot_GetSubtype(note), _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
        if raw.FPDFAnnot_GetFlags(note) & _NOT_SHOWN:
            pass
        elif kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
            if text := _field_value(form, note) if kind == raw.FPDF_ANNOT_WIDGET else contents:
                raw.FPDFAnnot_GetRect(note, box)
                xs, ys = zip(_turned(box.left, box.top, turn), _turned(box.right, box.bottom, turn), strict=True)
                baseline = min(ys) + min((max(ys) - min(ys)) / 2 + 3, 14)
                values.append(Word(text, min(xs), max(xs), baseline, 10, True))
        elif contents and kind not in _NOT_COMMENTS:
            comments.append(notation.comment(contents, _string(raw.FPDFAnnot_GetStringValue, note, b"T")).strip())
        raw.FPDFPage_CloseAnnot(note)
    return values, comments


def _field_value(form: Any, field: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, field) if form else -1
    if kind < 0:  # pages that were copied out of a form keep their fields, and lose the form
        value = _string(raw.FPDFAnnot_GetStringValue, field, b"V")
        state = _string(raw.FPDFAnnot_GetStringValue, field, b"AS")
        return notation.checkbox(state != "Off") if state else value
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return notation.checkbox(raw.FPDFAnnot_IsChecked(form, field))
    if kind == raw.FPDF_FORMFIELD_PUSHBUTTON or raw.FPDFAnnot_GetFormFieldFlags(form, field) & _PASSWORD:
        return ""
    is_choice = kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
    options = range(raw.FPDFAnnot_GetOptionCount(form, field) if is_choice else 0)
    chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, field, index)]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, field, index) for index in chosen)
    return labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    getter(*arguments, buffer, size)
    return " ".join(bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").split())


def _has_large_picture(page: Any) -> bool:
    width, height = page.get_size()
    boxes = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(area > _LARGE_PICTURE * width * height)
