"""HTML: raised and hidden text, and the values in forms. anydoc reads it as a book of one chapter."""

import io
import re
import zipfile

import lxml.html
from lxml import etree

from kvfold.documents.converters import notation
from kvfold.documents.converters.markdown import markdown
from kvfold.documents.converters.packages import Element, LimitExceeded, Package, replace_with_text, wrap

_BOOK = {
    "META-INF/container.xml": '<container><rootfile full-path="book.opf"/></container>',
    "book.opf": '<package><item id="page" href="page.html"/><itemref idref="page"/></package>',
    "page.html": "",
}
_BLOCKS = "address article aside center dd details div dl dt fieldset figcaption figure footer header legend main nav"
_BLOCKS += " section summary form"
_HEIGHTS = {"super": notation.RAISED, "sub": notation.LOWERED}
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_NAME = re.compile(r"[a-zA-Z][\w-]*", re.ASCII)


def convert(data: bytes, unread: list[str]) -> str:
    with zipfile.ZipFile(book := io.BytesIO(), "w") as archive:
        for name, content in _BOOK.items():
            archive.writestr(name, content)
    package = Package(book.getvalue())
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    try:
        page = lxml.html.document_fromstring(b"<html>" + data, parser)
    except etree.XMLSyntaxError as error:  # any text is HTML, so nothing else can go wrong
        raise MemoryError from error
    if fatal := parser.error_log.filter_from_fatals():  # the parser has given what it had until then
        raise LimitExceeded(fatal[0].message)
    if frames := len(page.xpath("//iframe | //frame | //embed | //object")):
        unread.append(f"{notation.counted(frames, 'embedded page')}, from which nothing is read")
    package.files["page.html"] = as_shown(page, "")
    return markdown(package, "epub")


def as_shown(page: Element, styles: str) -> bytes:
    """XHTML that anydoc reads as a browser shows the page. `styles` are the style sheets that it links to."""
    _make_well_formed(page)
    classes = _shifting_classes(styles + "".join(style.text or "" for style in page.iter("style")))
    etree.strip_elements(page, "script", "iframe", "datalist", with_tail=False)
    for element in page.xpath("body//*[@hidden] | body//dialog[not(@open)]"):
        replace_with_text(element)
    for control in list(page.iter("input", "select", "textarea", "button")):
        replace_with_text(control, f" {_value(control)} ")
    for element in page.iter():
        marks = {"sup": notation.RAISED, "sub": notation.LOWERED}.get(element.tag) or _shift(element.get("style", ""))
        marks = marks or next((classes[name] for name in element.get("class", "").split() if name in classes), None)
        if marks and element.tag not in ("td", "th", "tr", "img"):
            wrap(element, *marks)
    _mend_tables(page)
    for element in page.xpath("//font | //span | //b | //i | //u"):  # old pages open hundreds, and close none
        if element.get("class") is None and not re.search("display|decoration", element.get("style", "")):
            element.tag = "unwrapped"
    etree.strip_tags(page, "unwrapped")
    for element in page.xpath("//ul/*[not(self::li)] | //ol/*[not(self::li)]"):
        if (item := element.getprevious()) is None:
            element.addprevious(item := page.makeelement("li"))
        item.append(element)
    for element in page.xpath("//pre//br"):
        replace_with_text(element, "\n")
    for element in list(page.iter(*_BLOCKS.split())):  # anydoc ends a line only at one that holds a paragraph
        element.tag = "div"
        element.append(page.makeelement("p"))
    return bytes(etree.tostring(page, encoding="utf-8"))


def _make_well_formed(page: Element) -> None:
    for element in page.iter(etree.Element):
        name = element.tag.rpartition("}")[2]
        element.tag = name if _NAME.fullmatch(name) else "span"
        kept = {key: _NOT_XML.sub("", x) for key, x in element.items() if _NAME.fullmatch(key) and key != "xmlns"}
        element.attrib.clear()
        element.attrib.update({key: value for key, value in kept.items() if not value.startswith("data:")})
        element.text, element.tail = (text and _NOT_XML.sub(" ", text) for text in (element.text, element.tail))
    if (body := page.find("body")) is None:
        page.append(body := page.makeelement("body"))
    wrap(body, "", body.tail or "")  # a browser also shows what follows the body's end
    body.tail = None
    body.extend(list(body.itersiblings()))


def _mend_tables(page: Element) -> None:
    """As in a browser, rows count whatever encloses them, and what is in no cell goes before the table."""
    for table in list(page.iter("table")):
        table.addprevious(strays := page.makeelement("div"))
        pending = [table]
        while pending:
            holder = pending.pop()
            wrap(strays, "", holder.text or "")
            for child in list(holder):
                wrap(strays, "", child.tail or "")
                child.tail = holder.text = None
                if child.tag in ("thead", "tbody", "tfoot", "tr"):
                    pending.append(child)
                elif child.tag not in ("td", "th", "caption", "table") and child.xpath("tr | td | th"):
                    child.tag = "unwrapped"
                    pending.append(child)
                elif child.tag not in ("td", "th", "caption"):
                    strays.append(child)


def _shift(declarations: str) -> str | None:
    found = re.search(r"vertical-align\s*:\s*(super|sub)\b", declarations)
    return _HEIGHTS[found[1]] if found else None


def _shifting_classes(styles: str) -> dict[str, str]:
    rules = (rule.rpartition("{") for rule in styles.split("}"))
    return {
        name: marks
        for selectors, _, declarations in rules
        if (marks := _shift(declarations))
        for name in re.findall(r"\.([\w-]+)\s*(?:,|$)", selectors)
    }


def _value(control: Element) -> str:
    kind = control.get("type", "").lower()
    if control.tag == "select":
        options = control.findall(".//option")
        chosen = [x for x in options if x.get("selected") is not None] or options[: control.get("multiple") is None]
        return ", ".join("".join(option.itertext()).strip() for option in chosen)
    if control.tag != "input":
        return "".join(control.itertext())
    if kind in ("checkbox", "radio"):
        return notation.checkbox(control.get("checked") is not None)
    return "" if kind in ("hidden", "password") else str(control.get("value", ""))
