"""Excel files: dates as they are shown, raised text, formulas with no value, and the text around the cells."""

import re

from xlfmt import format_value

from kvfold.documents.converters import notation
from kvfold.documents.converters.markdown import markdown
from kvfold.documents.converters.packages import Element, Package, attribute, build, link_id, paragraphs_text

_TRUE = "1", "true"
# Formats that a file names by number. Those that depend on the reader's country are left to anydoc: 2024-03-15.
_DATE_FORMATS = {"15": "d-mmm-yy", "16": "d-mmm", "17": "mmm-yy", "18": "h:mm AM/PM", "19": "h:mm:ss AM/PM"}
_DATE_FORMATS |= {"20": "h:mm", "45": "mm:ss"}
_MARGIN_CODE = re.compile(r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|[A-Z])')


def convert(data: bytes, unread: list[str]) -> str:
    package = Package(data)
    book = package[main := package.main_part("xl/workbook.xml")]
    parts, formats = package.related(main, "worksheet"), _date_formats(package, main)
    is_1904 = attribute(book.find("{*}workbookPr"), "date1904") in _TRUE
    for strings in package.roots(main, "sharedStrings"):
        _apply_looks(strings)
    names, remarks, hidden, uncomputed = [], [], [], 0
    for entry in book.iterfind("{*}sheets/{*}sheet"):
        if entry.get("state", "visible") != "visible":
            hidden.append(entry.get("name"))
            continue
        names.append(entry.get("name"))
        if part := parts.get(link_id(entry)):
            _apply_looks(sheet := package[part])
            uncomputed += _show_cells(sheet, formats, is_1904)
            if any(x.get("hidden") in _TRUE for x in sheet.iter("{*}row", "{*}col")):
                hidden.append(f"part of {entry.get('name')}")
            remarks += [f"{entry.get('name')}, {remark}" for remark in _around_the_cells(package, part)]
    unread += package.unread()
    if charts := sum(bool(re.search(r"charts/chart(Ex)?\d+\.xml$", name)) for name in package.files):
        unread.append(f"{notation.counted(charts, 'chart')}, from which nothing is read")
    if hidden:
        unread.append(f"hidden sheets, rows or columns, from which nothing is read: {notation.listed(hidden)}")
    if uncomputed:
        formulas = notation.counted(uncomputed, "formula")
        unread.append(f"{formulas} with no saved value. Open it in a spreadsheet program and save it again")
    cells = markdown(package, "xlsx")
    title = [f"## {names[0]}"] if len(names) == 1 and cells else []  # anydoc names them only if there are several
    return "\n\n".join([*title, cells, *remarks])


def _date_formats(package: Package, main: str) -> dict[str, str]:
    """By the number of a cell's style."""
    formats = {}
    for styles in package.roots(main, "styles"):
        codes = _DATE_FORMATS | {x.get("numFmtId"): x.get("formatCode") for x in styles.iterfind("{*}numFmts/*")}
        for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
            code = codes.get(style.get("numFmtId"), "")
            if re.search("[dmyhs]", re.sub(r'"[^"]*"|\[[^]]*]|[\\_*].', "", code), re.IGNORECASE):
                formats[str(number)] = code
    return formats


def _show_cells(sheet: Element, formats: dict[str, str], is_1904: bool) -> int:
    """Returns how many formulas have no value. They are read as formulas."""
    uncomputed = 0
    for cell in sheet.iter("{*}c"):
        if cell.get("t", "n") != "n":
            continue
        value, formula = cell.findtext("{*}v"), cell.findtext("{*}f")
        if not value and formula is not None:
            text, uncomputed = f"={formula}", uncomputed + 1
        elif value and cell.get("s") in formats:
            try:
                text = str(format_value(float(value), formats[cell.get("s")], date1904=is_1904))
            except (ValueError, OverflowError):  # no date has that number
                continue
        else:
            continue
        cell.attrib.pop("s", None)
        cell.set("t", "inlineStr")
        cell.append(build(cell, "is/t", text))
    return uncomputed


def _apply_looks(part: Element) -> None:
    for font in part.iter("{*}rFont"):
        for text in font.getparent().getparent().findall("{*}t"):
            text.text = notation.in_font(text.text or "", font.get("val"))
    for height in part.iter("{*}vertAlign"):
        marks = {"superscript": notation.RAISED, "subscript": notation.LOWERED}.get(height.get("val"))
        for text in height.getparent().getparent().findall("{*}t"):
            text.text = notation.shifted(text.text or "", marks)


def _around_the_cells(package: Package, part: str) -> list[str]:
    remarks = []
    for margin in package[part].iterfind("{*}headerFooter/*"):
        words = "&".join(_MARGIN_CODE.sub(" ", piece) for piece in (margin.text or "").split("&&")).split()
        if words and words != ["Page"]:
            remarks.append(f"page {'header' if 'Header' in margin.tag else 'footer'}: {' '.join(words)}")
    for drawing in package.roots(part, "drawing"):
        remarks += [f"text box: {text}" for box in drawing.iter("{*}txBody") if (text := paragraphs_text(box))]
    for notes in package.roots(part, "comments"):
        remarks += [f"{x.get('ref')}:{notation.comment(paragraphs_text(x))}" for x in notes.iter("{*}comment")]
    return remarks
