"""EPUB: each chapter is prepared as any HTML is."""

import re
from html.entities import html5

import lxml.html
from lxml import etree

from kvfold.documents.converters.html import as_shown
from kvfold.documents.converters.markdown import markdown
from kvfold.documents.converters.packages import Element, Package, attribute


def convert(data: bytes, unread: list[str]) -> str:
    package = Package(data)
    book = package[name := attribute(package["META-INF/container.xml"].find(".//{*}rootfile"), "full-path")]
    paths = {item.get("id"): package.resolve(name, item.get("href", "")) for item in book.iter("{*}item")}
    styles = "".join(text.decode(errors="replace") for path, text in package.files.items() if path.endswith(".css"))
    shifting = "}".join(rule for rule in styles.split("}") if "vertical-align" in rule) + "}"
    locked = package.files.get("META-INF/encryption.xml", b"")
    for path in dict.fromkeys(paths.get(entry.get("idref")) for entry in book.iter("{*}itemref")):
        if path is None or path not in package.files:
            raise ValueError(f"it lacks the chapter {path}")
        if path.encode() in locked:
            raise ValueError("it needs a password")
        if package.files[path].strip():
            package.files[path] = as_shown(_chapter(package.files[path]), shifting)
    unread += package.unread()
    return markdown(package, "epub")


def _chapter(data: bytes) -> Element:
    """A chapter should be XML, in which <title/> is whole. Reading systems also accept HTML."""

    def numbered(entity: re.Match[bytes]) -> bytes:
        return b"".join(b"&#%d;" % ord(letter) for letter in html5.get(entity[1].decode(), "")) or entity[0]

    try:
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
        return etree.fromstring(re.sub(rb"&(\w+;)", numbered, data), parser)
    except etree.XMLSyntaxError:
        closed = re.sub(rb"<(title|script|style)\b[^<>]*/>", b"", data)
        return lxml.html.document_fromstring(closed, lxml.html.HTMLParser(encoding="utf-8", remove_comments=True))
