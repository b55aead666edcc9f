"""The smallest files of each format that hold what a test needs."""

import io
import zipfile

OOXML = "http://schemas.openxmlformats.org"
RELATIONS = f"{OOXML}/officeDocument/2006/relationships"
PICTURE = "200 0 0 200 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
HELVETICA = "/BaseFont/Helvetica/Encoding/WinAnsiEncoding"


def line(x, y, words, size=10):
    return f"BT /F {size} Tf {x} {y} Td ({words}) Tj ET\n"


def stream(content, keys=""):
    return f"<</Length {len(content)}{keys}>>\nstream\n{content}\nendstream"


def drawn_pdf(pages, page_keys="", catalog_keys="", font=HELVETICA, more=(), trailer=""):
    """Objects 1 to 3 are the catalog, the page tree and the font. `more` are numbered from 4."""
    kids = " ".join(f"{4 + len(more) + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog_keys}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects += [f"<</Type/Font/Subtype/Type1{font}>>", *more]
    for page in pages:
        keys = f"/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R{page_keys}"
        objects += [f"<</Type/Page/Parent 2 0 R{keys}>>", stream(page)]
    body, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + end).encode("cp1252")


def pdf(*pages, encrypted=False):
    """A page that is None holds only a picture."""
    key = "ab" * 32
    lock = f"/ID[<{key}><{key}>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{key}>/U<{key}>>>" * encrypted
    return drawn_pdf([PICTURE if text is None else line(50, 700, text, 12) for text in pages], trailer=lock)


def archive(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as package:
        for name, content in files.items():
            package.writestr(name, content)
    return data.getvalue()


def office(main, parts, **namespaces):
    """`parts` maps a path to its XML and to the parts that it links to, by kind. The kind is also the link's id."""

    def links(targets):
        each = (f'<Relationship Id="{x}" Type="{RELATIONS}/{x.rstrip("123")}" Target="{to}"/>' for x, to in targets)
        return f'<Relationships xmlns="{OOXML}/package/2006/relationships">{"".join(each)}</Relationships>'

    spaces = "".join(f' xmlns:{name}="{url}"' for name, url in (namespaces | {"r": RELATIONS}).items())
    files = {"[Content_Types].xml": f'<Types xmlns="{OOXML}/package/2006/content-types"/>'}
    files["_rels/.rels"] = links([("officeDocument", main)])
    for path, (xml, targets) in parts.items():
        folder, _, name = path.rpartition("/")
        files[path] = xml.replace(">", spaces.replace("xmlns:default", "xmlns") + ">", 1)
        files[f"{folder}/_rels/{name}.rels"] = links(targets.items())
    return archive(files)


def run(words, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{words}</w:t></w:r>'


def paragraph(words, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{words if words.startswith('<') else run(words)}</w:p>"


def word(body, **parts):
    files = {f"word/{kind}.xml": (xml, {}) for kind, xml in parts.items()}
    files["word/document.xml"] = f"<w:document><w:body>{body}</w:body></w:document>", {x: f"{x}.xml" for x in parts}
    spaces = {"w": f"{OOXML}/wordprocessingml/2006/main", "m": f"{OOXML}/officeDocument/2006/math"}
    return office("word/document.xml", files, v="urn:schemas-microsoft-com:vml", **spaces)


def docx(text):
    return word(paragraph(text))


def shape(paragraphs, placeholder="", top=0):
    names = f'<p:nvSpPr><p:cNvPr id="2" name="a"/><p:cNvSpPr/><p:nvPr>{placeholder}</p:nvPr></p:nvSpPr>'
    place = f'<p:spPr><a:xfrm><a:off x="0" y="{top}"/><a:ext cx="900" cy="90"/></a:xfrm></p:spPr>'
    return f"<p:sp>{names}{place}<p:txBody><a:bodyPr/>{paragraphs}</p:txBody></p:sp>"


def slide_run(words, attributes=""):
    return f"<a:r><a:rPr {attributes}/><a:t>{words}</a:t></a:r>"


def pptx(*slides, layout="", master="", layout_keys=""):
    """The slides are stored in the reverse of their order."""

    def part(kind, shapes, keys=""):
        return f"<p:{kind} {keys}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:{kind}>"

    links = {f"slide{n}": f"slides/slide{len(slides) + 1 - n}.xml" for n in range(1, len(slides) + 1)}
    listed = "".join(f'<p:sldId id="{256 + n}" r:id="{link}"/>' for n, link in enumerate(links))
    parts = {"ppt/presentation.xml": (f"<p:presentation><p:sldIdLst>{listed}</p:sldIdLst></p:presentation>", links)}
    for path, shapes in zip(links.values(), slides, strict=True):
        parts[f"ppt/{path}"] = part("sld", shapes), {"slideLayout": "../layout.xml"}
    parts["ppt/layout.xml"] = part("sldLayout", layout, layout_keys), {"slideMaster": "master.xml"}
    parts["ppt/master.xml"] = part("sldMaster", master), {}
    spaces = {"p": f"{OOXML}/presentationml/2006/main", "a": f"{OOXML}/drawingml/2006/main"}
    return office("ppt/presentation.xml", parts, **spaces)


def xlsx(rows, formats=(), after="", strings=""):
    """`rows` are lists of cells' XML without `<c` and the address. Style n has the nth of `formats`, from 1."""
    cells = (
        "".join(f'<c r="{"ABCDEFGH"[x]}{y}" {cell}</c>' for x, cell in enumerate(row) if cell)
        for y, row in enumerate(rows, 1)
    )
    data = "".join(f'<row r="{y}">{row}</row>' for y, row in enumerate(cells, 1))
    codes = "".join(f'<numFmt numFmtId="{164 + n}" formatCode="{code}"/>' for n, code in enumerate(formats))
    styles = "".join(f'<xf numFmtId="{164 + n}" applyNumberFormat="1"/>' for n in range(len(formats)))
    links = {"worksheet": "worksheets/sheet1.xml", "styles": "styles.xml", "sharedStrings": "sharedStrings.xml"}
    parts = {
        "xl/workbook.xml": (
            '<workbook><sheets><sheet name="Fees" sheetId="1" r:id="worksheet"/></sheets></workbook>',
            links,
        ),
        "xl/worksheets/sheet1.xml": (f"<worksheet><sheetData>{data}</sheetData>{after}</worksheet>", {}),
        "xl/styles.xml": (
            f'<styleSheet><numFmts>{codes}</numFmts><cellXfs><xf numFmtId="0"/>{styles}</cellXfs></styleSheet>',
            {},
        ),
        "xl/sharedStrings.xml": (f"<sst>{strings}</sst>", {}),
    }
    return office("xl/workbook.xml", parts, default=f"{OOXML}/spreadsheetml/2006/main")


def odt(body, automatic="", styles=""):
    names = {x: x for x in ("office", "text", "style", "table")} | {"draw": "drawing"}
    spaces = " ".join(f'xmlns:{x}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for x, name in names.items())
    content = f"<office:automatic-styles>{automatic}</office:automatic-styles>"
    content += f"<office:body><office:text>{body}</office:text></office:body>"
    return archive(
        {
            "mimetype": "application/vnd.oasis.opendocument.text",
            "content.xml": f"<office:document-content {spaces}>{content}</office:document-content>",
            "styles.xml": f"<office:document-styles {spaces}>{styles}</office:document-styles>",
        }
    )


def epub(*chapters, **more):
    """The chapters are stored in the reverse of their order."""
    names = [f"c{len(chapters) - index}" for index in range(len(chapters))]
    items = "".join(f'<item id="{x}" href="{x}.xhtml" media-type="application/xhtml+xml"/>' for x in sorted(names))
    spine = "".join(f'<itemref idref="{name}"/>' for name in names)
    space = "urn:oasis:names:tc:opendocument:xmlns:container"
    root = '<rootfiles><rootfile full-path="b/book.opf" media-type="application/oebps-package+xml"/></rootfiles>'
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body>{}</body></html>'
    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": f'<container xmlns="{space}">{root}</container>',
        "b/book.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><metadata/><manifest>{items}</manifest><spine>{spine}</spine></package>',
    }
    return archive(files | {f"b/{x}.xhtml": page.format(body) for x, body in zip(names, chapters, strict=True)} | more)
