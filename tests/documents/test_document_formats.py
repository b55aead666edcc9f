"""Each format reads as it looks."""

import json
import zipfile
from io import BytesIO

import pytest
from document_files import archive, docx, epub, odt, paragraph, pptx, run, shape, slide_run, word, xlsx
from hypothesis import given
from hypothesis import strategies as st

from kvfold import InvalidInput
from kvfold.documents.conversion import document_text
from kvfold.documents.converters import notation, packages
from kvfold.documents.converters.__main__ import convert
from kvfold.documents.kinds import KINDS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def text_of(kind, data):
    result = convert(kind, data.encode() if isinstance(data, str) else data)
    assert result["unread"] == []
    return result["text"]


def with_files(data, **files):
    package = zipfile.ZipFile(BytesIO(data))
    return archive({name: package.read(name) for name in package.namelist()} | files)


def inline(words):
    return f't="inlineStr"><is><t>{words}</t></is>'


def slide(*runs):
    return pptx(shape(f"<a:p>{''.join(runs)}</a:p>"))


def odt_style(name, properties):
    return f'<style:style style:name="{name}" style:family="text"><style:text-properties {properties}/></style:style>'


UP, DOWN = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
STYLED = f'<w:styles><w:style w:styleId="a"><w:basedOn w:val="b"/></w:style><w:style w:styleId="b"><w:rPr>{UP}</w:rPr>'
HTML_SHIFTS = '<p>10<sup>-</sup><span class="up">5</span> H<span style="vertical-align: sub">2</span>O</p>'
CSS = ".other, span.up { vertical-align: super }"
RICH = "".join(
    f'<r><rPr><vertAlign val="{height}"/></rPr><t>{words}</t></r>'
    for words, height in [("10", ""), ("-5", "superscript"), (" H", ""), ("2", "subscript"), ("O", "baseline")]
)
SHIFTED = {
    "docx": word(
        paragraph(run("10") + run("-", UP) + run("5", '<w:rStyle w:val="a"/>') + run(" H") + run("2", DOWN) + run("O")),
        styles=f"{STYLED}</w:style></w:styles>",
    ),
    "pptx": slide(*map(slide_run, ["10", "-5", " H", "2", "O"], ["", 'baseline="30000"', "", 'baseline="-25%"', ""])),
    "xlsx": xlsx([['t="s"><v>0</v>']], strings=f"<si>{RICH}</si>"),
    "odt": odt(
        '<text:p>10<text:span text:style-name="U">-5</text:span> H<text:span text:style-name="D">2</text:span>'
        '<text:span text:style-name="N">O</text:span></text:p>',
        "".join(
            odt_style(x, f'style:text-position="{y} 58%"') for x, y in zip("UDN", ["super", "-33%", "0%"], strict=True)
        ),
    ),
    "epub": epub(HTML_SHIFTS, **{"b/a.css": CSS}),
    "html": f"<style>{CSS}</style>{HTML_SHIFTS}",
}


@pytest.mark.parametrize("kind", SHIFTED)
def test_raised_and_lowered_text(kind):
    assert "10^{-5} H_{2}O" in text_of(kind, SHIFTED[kind])


def test_how_raised_text_is_spelled():
    page = "1<sup>st</sup> 10<sup>12</sup> x<sup>y<sup>2</sup></sup> a<sup>2 </sup>b 2<sup>3</sup>4 c<sub></sub>"
    assert text_of("html", page) == "1st 10^12 x^{y^2} a^2 b 2^{3}4 c"


def word_cell(words, merge=""):
    return f"<w:tc><w:tcPr>{merge}</w:tcPr>{paragraph(words)}</w:tc>"


def grid(table, row, cell, down, across, covered=("", "")):
    rows = [cell("N", down) + cell("1") + cell("2"), covered[0] + cell("") + cell("4")]
    rows.append(cell("T", across) + covered[1] + cell("6"))
    return f"<{table}>{''.join(f'<{row}>{each}</{row}>' for each in rows)}</{table}>"


def slide_cell(words, merge=""):
    return f"<a:tc {merge}><a:txBody><a:p>{slide_run(words)}</a:p></a:txBody></a:tc>"


def odt_cell(words, merge=""):
    return f"<table:table-cell {merge}><text:p>{words}</text:p></table:table-cell>"


HTML_TABLE = grid("table", "tr", lambda x, merge="": f"<td {merge}>{x}</td>", 'rowspan="2"', 'colspan="2"')
WORD_MERGES = '<w:vMerge w:val="restart"/>', '<w:gridSpan w:val="2"/>', (word_cell("", "<w:vMerge/>"), "")
SLIDE_MERGES = 'rowSpan="2"', 'gridSpan="2"', (slide_cell("", 'vMerge="1"'), slide_cell("", 'hMerge="1"'))
ODT_MERGES = 'table:number-rows-spanned="2"', 'table:number-columns-spanned="2"', ["<table:covered-table-cell/>"] * 2
TABLES = {
    "docx": word(grid("w:tbl", "w:tr", word_cell, *WORD_MERGES)),
    "pptx": pptx(f"<p:graphicFrame>{grid('a:tbl', 'a:tr', slide_cell, *SLIDE_MERGES)}</p:graphicFrame>"),
    "xlsx": xlsx(
        [[x and inline(x) for x in row] for row in (["N", "1", "2"], ["", "", "4"], ["T", "", "6"])],
        after='<mergeCells><mergeCell ref="A1:A2"/><mergeCell ref="A3:B3"/></mergeCells>',
    ),
    "odt": odt(grid("table:table", "table:table-row", odt_cell, *ODT_MERGES)),
    "epub": epub(HTML_TABLE),
    "html": HTML_TABLE,
}


@pytest.mark.parametrize("kind", TABLES)
def test_merged_and_empty_cells_keep_their_columns(kind):
    assert text_of(kind, TABLES[kind]).endswith("| N | 1 | 2 |\n| N |  | 4 |\n| T |  | 6 |")


def test_clause_numbers_in_word():
    levels = [("upperRoman", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)")]
    numbering = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{label}"/></w:lvl>'
        for n, (kind, label) in enumerate(levels)
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{numbering}</w:abstractNum>'
    numbering = f'<w:numbering>{numbering}<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num></w:numbering>'

    def clause(words, level, more=""):
        return paragraph(words, f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>{more}')

    body = clause("Rent", 0) + clause("Due", 1) + paragraph("Aside") + clause("Late", 1) + clause("Fee", 2)
    body += clause("<w:del/>", 0, "<w:rPr><w:del/></w:rPr>") + clause("Pets", 0)
    body += clause("Notice", 0, '<w:outlineLvl w:val="0"/>')
    lines = [line.strip() for line in text_of("docx", word(body, numbering=numbering)).splitlines() if line]
    assert lines == ["I. Rent", "I.1 Due", "Aside", "I.2 Late", "(a) Fee", "II. Pets", "# III. Notice"]


def test_all_that_word_shows():
    def field(data):
        start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
        return f'{start}<w:r><w:instrText>FORM</w:instrText></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'

    body = paragraph(run("2*3_4 [a] 5") + '<w:r><w:sym w:font="Symbol" w:char="F06D"/><w:noBreakHyphen/></w:r>')
    body += paragraph(run("Fee") + run("secret", "<w:vanish/>") + '<w:r><w:footnoteReference w:id="7"/></w:r>')
    body += paragraph(run("old", "<w:strike/>") + '<w:r><w:commentReference w:id="0"/></w:r>')
    choices = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="red"/><w:listEntry w:val="green"/></w:ddList>'
    body += paragraph(field("<w:checkBox><w:checked/></w:checkBox>") + field("<w:checkBox/>") + field(choices))
    body += paragraph(
        f"<w:r><w:pict><v:textbox><w:txbxContent>{paragraph('Box')}</w:txbxContent></v:textbox></w:pict></w:r>"
    )
    body += f"<w:tbl><w:sdt><w:sdtContent><w:tr>{word_cell('a') + word_cell('b')}</w:tr></w:sdtContent></w:sdt></w:tbl>"
    links = '<w:headerReference r:id="header"/><w:headerReference w:type="first" r:id="header2"/>'
    body += f'<w:sectPr>{links}<w:footerReference r:id="footer"/></w:sectPr>'
    parts = {
        "header": f"<w:hdr>{paragraph('Quote 7')}</w:hdr>",
        "header2": f"<w:hdr>{paragraph('Switched off')}</w:hdr>",
        "footer": f"<w:ftr>{paragraph('Until May')}</w:ftr>",
        "footnotes": f'<w:footnotes><w:footnote w:id="7">{paragraph("In cash")}</w:footnote></w:footnotes>',
        "comments": f'<w:comments><w:comment w:id="0" w:author="A">{paragraph("Why?")}</w:comment></w:comments>',
    }
    assert text_of("docx", word(body, **parts)).split("\n\n") == [
        *("Page header:", "Quote 7", "Page body:", "2*3_4 [a] 5μ-", "Fee[^1]", "~~old~~ [Comment by A: Why?]"),
        *("[x][ ]green", "Box", "| a | b |", "Page footer:", "Until May", "[^1]: In cash"),
    ]


def test_all_that_opendocument_shows():
    item = "<text:list-item><text:p>{}</text:p></text:list-item>"
    body = '<office:forms><form><checkbox id="c" label="Paid" current-state="checked"/></form></office:forms>'
    body += '<text:h text:outline-level="1">Terms</text:h>'
    body += f'<text:list text:style-name="L">{item.format("Rent")}</text:list>'
    body += '<text:p>Aside<text:span text:style-name="H">secret</text:span>'
    body += "<office:annotation><text:p>Why?</text:p></office:annotation></text:p>"
    body += f'<text:list text:style-name="L" text:continue-numbering="true">{item.format("Pets")}</text:list>'
    body += '<draw:rect><text:p>Shape</text:p></draw:rect><text:p><draw:control draw:control="c"/></text:p>'
    level = '<text:list-level-style-number text:level="1" style:num-format="a" style:num-suffix=")"/>'
    automatic = odt_style("H", 'text:display="none"') + f'<text:list-style style:name="L">{level}</text:list-style>'
    level = '<text:outline-level-style text:level="1" style:num-format="I" style:num-prefix="Part "/>'
    styles = f"<office:styles><text:outline-style>{level}</text:outline-style></office:styles>"
    styles += "<style:master-page><style:footer><text:p>Until May</text:p></style:footer></style:master-page>"
    assert text_of("odt", odt(body, automatic, styles)).split("\n\n") == [
        *("# Part I Terms", "a) Rent", "Aside [Comment: Why?]", "b) Pets", "Shape", "[x] Paid"),
        *("Page footer:", "Until May"),
    ]


def test_all_that_a_browser_shows():
    page = '<div>One</div><div>Two</div><p hidden>No</p><p style="display:none">No</p><o:p @click="a">\x01</o:p>'
    page += '<ol type="i" start="4"><li>Four</li><ul><li>Dot</li></ul></ol><pre>a<br> b</pre>'
    page += '<form><input value="Kit"><input type="password" value="No"><input type="radio" checked>'
    page += "<select><option>No<option selected>Red</select></form></body>After"
    assert text_of("html", page).split("\n\n") == [
        "One",
        "Two",
        "iv. Four\n  - Dot",
        "```\na\n b\n```",
        "Kit [x] Red",
        "After",
    ]


def test_careless_html():
    assert text_of("html", "<!-- nothing -->") == ""
    assert text_of("html", "<font>a<br>" * 400) == "\n".join("a" * 400)
    assert text_of("html", "<table><form><tr><td>a<td>b</tr></form>Stray</table>") == "Stray\n\n| a | b |"


def box(words, *more):
    return shape(f"<a:p>{slide_run(words)}</a:p>", *more)


@pytest.mark.parametrize(("keys", "last"), [("", ["Confidential"]), ('showMasterSp="0"', [])])
def test_a_slide_shows_the_text_of_its_layout_and_master(keys, last):
    prompt = box("Click to edit", '<p:ph type="title"/>')
    page = shape('<a:p><a:fld type="slidenum"><a:t>#</a:t></a:fld></a:p>', "", 700)
    patterns = {"layout": prompt + box("Risks") + page, "master": prompt + box("Confidential", "", 900)}
    text = text_of("pptx", pptx(box("Fog", "", 200), box("Ice", "", 200), layout_keys=keys, **patterns))
    assert text.split("\n\n") == ["# Slide 1", "Risks", "Fog", "1", *last, "# Slide 2", "Risks", "Ice", "2", *last]


def test_a_list_on_a_slide_starts_again_after_anything_else():
    def item(scheme="arabicPeriod", start=1, level=0, words="x"):
        bullet = f'<a:buAutoNum type="{scheme}" startAt="{start}"/>' if scheme else "<a:buNone/>"
        return f'<a:p><a:pPr lvl="{level}">{bullet}</a:pPr>{slide_run(words)}</a:p>'

    deeper = item("romanLcParenR", level=1)
    items = [item(), deeper * 2, item(words=""), item(), deeper, item(None), item(), item(start=7) * 2]
    text = text_of("pptx", pptx(shape("".join(items) + item("alphaUcParenBoth"))))
    labels = [line.removesuffix("x").rstrip() for line in text.splitlines()[1:] if line]
    assert labels == ["1.", "  i)", "  ii)", "2.", "  i)", "", "1.", "7.", "8.", "(A)"]


def test_text_in_the_symbol_font_reads_as_it_is_drawn():
    def in_font(kind, words):
        return f'<a:r><a:rPr><a:{kind} typeface="Symbol"/></a:rPr><a:t>{words}</a:t></a:r>'

    assert text_of("pptx", slide(in_font("latin", "m"), in_font("sym", "m \uf06dg"))).endswith("\nμm μg")
    cell = 't="inlineStr"><is><r><rPr><rFont val="Symbol"/></rPr><t>m</t></r><r><t>m</t></r></is>'
    assert text_of("xlsx", xlsx([[cell]])).endswith("\nμm")


def test_text_may_be_hidden_by_its_group_or_by_its_paragraph_style():
    group = f'<p:grpSp><p:nvGrpSpPr><p:cNvPr id="3" name="a" hidden="1"/></p:nvGrpSpPr>{box("Draft")}</p:grpSp>'
    assert text_of("pptx", pptx(group + box("Final"))) == "# Slide 1\n\nFinal"
    styles = '<w:styles><w:style w:styleId="a"><w:rPr><w:vanish/></w:rPr></w:style></w:styles>'
    body = paragraph(run("Draft") + run("Final", '<w:vanish w:val="0"/>'), '<w:pStyle w:val="a"/>')
    assert text_of("docx", word(body, styles=styles)) == "Final"


def test_slides_and_chapters_come_in_their_order():
    first = box("Foot", '<p:ph type="ftr"/>', 900) + box("Low", "", 500) + box("High", "", 200)
    text = text_of("pptx", pptx(first + box("Title", '<p:ph type="title"/>', 700), box("Next")))
    assert text.split("\n\n") == ["# Slide 1", "## Title", "High", "Low", "Foot", "# Slide 2", "Next"]
    assert text_of("epub", epub("<p>Caf&eacute; &lt;</p>", "<p>Not<br>XML")) == "Café <\n\nNot\nXML"


@pytest.mark.parametrize(
    ("code", "value", "shown"),
    [
        ("d mmm yyyy", 45000, "15 Mar 2023"),
        ("yyyy\\-mm\\-dd hh:mm", 45000.75, "2023-03-15 18:00"),
        ("[h]:mm", 1.5, "36:00"),
        ("0.0%", 0.256, "25.6%"),
        ("&quot;$&quot;#,##0.00", 1234.5, "$1,234.50"),
        ("00000", 42, "00042"),
        ("0;[Red](0)", -5, "(5)"),
        ("General", 0.1 + 0.2, "0.3"),
    ],
)
def test_a_cell_reads_as_it_is_shown(code, value, shown):
    rows = [[inline("a"), f's="1"><f>C1</f><v>{value}</v>']]
    assert text_of("xlsx", xlsx(rows, [code])) == f"## Fees\n\n| a | {shown} |"


def test_a_sheet_may_link_to_parts_that_were_never_written():
    package = zipfile.ZipFile(BytesIO(xlsx([[inline("a")]])))
    data = archive({name: package.read(name) for name in package.namelist() if "sharedStrings" not in name})
    assert text_of("xlsx", data) == "## Fees\n\na"


def test_notebooks():
    outputs = [
        {"output_type": "stream", "text": ["\x1b[31m2\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA", "text/plain": "<Figure>"}},
        {"output_type": "execute_result", "data": {"text/html": "<b>Bold</b>", "text/plain": "<HTML object>"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'a'"},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# A\n", "b"]},
        {"cell_type": "code", "source": "f()", "outputs": outputs},
    ]
    result = convert("ipynb", json.dumps({"cells": cells}).encode())
    shown = [f"Output:\n```\n{text}\n```" for text in ("2", "Bold", "KeyError: 'a'")]
    assert result["text"].split("\n\n") == ["# A\nb", "```\nf()\n```", *shown]
    assert result["unread"] == ["1 picture, from which nothing is read"]


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        ("docx", with_files(docx("a"), **{"word/media/a.png": "x"}), "1 picture"),
        ("docx", word(paragraph("a") + "<w:altChunk/>"), "content in another format"),
        ("docx", word(paragraph('<w:r><w:sym w:font="Webdings" w:char="F021"/></w:r>')), "1 symbol"),
        ("xlsx", xlsx([["><f>1+1</f><v/>"]]), "1 formula with no saved value"),
        ("xlsx", xlsx([[inline("a")]], after='<cols><col min="2" max="2" hidden="1"/></cols>'), "hidden sheets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(kind, data, message):
    (unread,) = convert(kind, data)["unread"]
    assert unread.startswith(message)


def test_a_damaged_or_locked_part_is_not_passed_over():
    with pytest.raises(ValueError, match=r"slide1\.xml"):
        convert("pptx", with_files(pptx(shape(""), shape("")), **{"ppt/slides/slide1.xml": "<cut"}))
    with pytest.raises(InvalidInput, match="is encrypted"):
        document_text(epub("<p>a</p>", **{"META-INF/encryption.xml": '<a URI="b/c1.xhtml"/>'}), "a.epub")


@pytest.mark.parametrize("kind", ["docx", "xlsx", "pptx", "odt", "epub"])
def test_an_archive_is_measured_before_it_is_unpacked(kind, monkeypatch):
    data = with_files(SHIFTED[kind], **{"large.xml": " " * (2 << 20)})
    monkeypatch.setattr(packages, "MAX_MARKUP", 1 << 20)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(packages.LimitExceeded, match="more than 1 MiB"):
        convert(kind, data)


def test_a_media_type_names_the_kind():
    assert document_text(docx("Six"), "upload.txt", KINDS["docx"].media_types[0]) == "Six"
    assert document_text(b"<p>Six</p>\n", "upload", "text/plain; charset=utf-8") == "<p>Six</p>"


@given(st.text("ab1 *_[]<>&\\$#|`é", min_size=1).map(lambda text: " ".join(text.split())).filter(bool))
def test_plain_text_is_not_escaped(text):
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert text_of("docx", docx(escaped)) == text_of("html", f"<p>{escaped}</p>") == notation.spell_shifts(text) == text
