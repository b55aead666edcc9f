"""Word files: raised and hidden text, symbols, form fields, comments, headers and footers."""

from collections.abc import Iterator

from lxml import etree

from kvfold.documents.converters import notation
from kvfold.documents.converters.markdown import markdown
from kvfold.documents.converters.packages import (
    Element,
    Package,
    attribute,
    build,
    link_id,
    local_name,
    paragraphs_text,
)


def convert(data: bytes, unread: list[str]) -> str:
    package = Package(data)
    root = package[main := package.main_part("word/document.xml")]
    styles = {attribute(x, "styleId"): x for part in package.roots(main, "styles") for x in part.iter("{*}style")}
    comments = {attribute(each, "id"): each for part in package.roots(main, "comments") for each in part}
    list(package.roots(main, "numbering"))  # anydoc would pass over a damaged part in silence
    _bring_in_margins(root, package, main)
    unknown_symbols = 0
    for part in (root, *package.roots(main, "footnotes", "endnotes")):
        _simplify(part)
        for run in list(part.iter(str(root.tag).replace("}document", "}r"))):
            unknown_symbols += _spell_out(run, comments)
            _apply_look(run, styles)
    unread += package.unread()
    if unknown_symbols:
        unread.append(f"{notation.counted(unknown_symbols, 'symbol')} of a picture font, read as \ufffd")
    if root.find(".//{*}altChunk") is not None:
        unread.append("content in another format, from which nothing is read. Open it in Word and save it again")
    return markdown(package, "docx")


def _bring_in_margins(root: Element, package: Package, main: str) -> None:
    """Each different header once before the body, and each footer after it."""
    body, parts, seen = root.find("{*}body"), package.related(main, "header", "footer"), set()
    has_even = any(_is_on(part.find("{*}evenAndOddHeaders")) for part in package.roots(main, "settings"))
    margins: dict[str, list[Element]] = {"header": [], "footer": []}
    for link in root.iter("{*}headerReference", "{*}footerReference"):
        is_shown = {"first": _is_on(link.getparent().find("{*}titlePg")), "even": has_even}
        if link_id(link) not in parts or not is_shown.get(attribute(link, "type"), True):
            continue
        part, kind = package[parts[link_id(link)]], local_name(link).removesuffix("Reference")
        part.extend(build(root, "p/r/t", x.get("string")) for x in part.findall(".//{*}textpath[@string]"))  # watermark
        if (text := paragraphs_text(part)) and text not in seen:
            seen.add(text)
            for element in part.iter():  # its links' ids would mean other things in the body
                for key in [key for key in element.attrib if "relationships}" in key]:
                    del element.attrib[key]
            margins[kind] += [build(root, "p/r/t", f"Page {kind}:"), *part]
    if margins["header"]:
        body[:0] = [*margins["header"], build(root, "p/r/t", "Page body:")]
    body.extend(margins["footer"])


def _simplify(part: Element) -> None:
    for control in part.findall(".//{*}tbl/{*}sdt") + part.findall(".//{*}tbl/{*}customXml"):  # repeating rows
        for row in control.xpath("*[local-name()='tr'] | .//*[local-name()='sdtContent']/*[local-name()='tr']"):
            control.addprevious(row)
    for mark in part.findall(".//{*}pPr/{*}rPr/{*}del") + part.findall(".//{*}pPr/{*}rPr/{*}moveFrom"):
        properties = mark.getparent().getparent()
        if properties.getparent() is not None:  # a deleted clause takes no number
            etree.strip_elements(properties, "{*}numPr", "{*}pStyle")


def _spell_out(run: Element, comments: dict[str, Element]) -> int:
    """Puts text in place of the run's other content. Returns how many symbols are unknown."""
    unknown = 0
    for child in list(run):
        match local_name(child):
            case "noBreakHyphen":
                text = "-"
            case "sym":
                code = int(attribute(child, "char", "0"), 16)
                font = notation.SYMBOL_FONTS.get(attribute(child, "font"), {})
                text = font.get(code & 0xFF, chr(code) if 0xFF < code < 0xD800 else "\ufffd")
                unknown += text == "\ufffd"
            case "ruby":
                text = f"{paragraphs_text(child.find('{*}rubyBase'))}({paragraphs_text(child.find('{*}rt'))})"
            case "commentReference" if (note := comments.get(attribute(child, "id"))) is not None:
                text = notation.comment(paragraphs_text(note), attribute(note, "author"))
            case "fldChar" if (box := child.find("{*}ffData/{*}checkBox")) is not None:
                state = box.find("{*}checked")
                text = notation.checkbox(_is_on(box.find("{*}default") if state is None else state))
            case "fldChar" if entries := child.findall("{*}ffData/{*}ddList/{*}listEntry"):
                chosen = int(attribute(child.find(".//{*}result"), "val", "0"))
                text = attribute(entries[min(chosen, len(entries) - 1)], "val")
            case _:
                continue
        child.addprevious(build(run, "t", text))
    return unknown


def _apply_look(run: Element, styles: dict[str, Element]) -> None:
    looks = list(_looks(run, styles))
    if not looks:
        return
    setting = {local_name(each): each for look in reversed(looks) for each in look}.get

    if _is_on(setting("vanish")):
        etree.strip_elements(run, "{*}t")
    height = attribute(setting("position"), "val")  # in half points; a little only adjusts a line
    steps = int(height) if height.removeprefix("-").isdecimal() else 0
    by_height = notation.RAISED if steps >= 6 else notation.LOWERED if steps <= -4 else None
    marks = {"superscript": notation.RAISED, "subscript": notation.LOWERED}.get(attribute(setting("vertAlign"), "val"))
    for text in run.findall("{*}t"):
        words = notation.in_font(text.text or "", attribute(setting("rFonts"), "ascii"))
        text.text = notation.shifted(words, marks or (by_height if len(words) < 10 else None))


def _looks(run: Element, styles: dict[str, Element]) -> Iterator[Element]:
    """The run's own properties, then its style's, then its paragraph's style's. A style may be based on others."""
    yield from run.findall("{*}rPr")
    paragraph = next(run.iterancestors("{*}p"), run)
    for link in (run.find("{*}rPr/{*}rStyle"), paragraph.find("{*}pPr/{*}pStyle")):
        name, seen = attribute(link, "val"), set()
        while name in styles and name not in seen:
            seen.add(name)
            yield from styles[name].findall("{*}rPr")
            name = attribute(styles[name].find("{*}basedOn"), "val")


def _is_on(switch: Element) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")
