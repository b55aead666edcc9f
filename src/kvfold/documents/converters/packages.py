"""A ZIP file of XML parts, as Office, OpenDocument and EPUB files are."""

import io
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from lxml import etree

from kvfold.documents.converters.notation import counted

Element: TypeAlias = Any  # lxml's

MAX_UNPACKED, MAX_MARKUP, MAX_PARTS = 1 << 30, 128 << 20, 50_000

_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".svg", ".emf", ".wmf", ".svm")
_MEDIA = (*_PICTURES, ".mp3", ".mp4", ".m4a", ".mov", ".wav", ".wmv", ".avi", ".bin", ".ttf", ".otf", ".odttf")
_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)


class LimitExceeded(Exception):
    pass


class Package:
    """Parts that have been parsed may be changed in place. Pictures and other media are never unpacked."""

    def __init__(self, data: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            markup = [member for member in members if not member.filename.lower().endswith(_MEDIA)]
            # zipfile unpacks no more than the size that a member declares.
            for counts, limit in ((members, MAX_UNPACKED), (markup, MAX_MARKUP)):
                if sum(member.file_size for member in counts) > limit:
                    raise LimitExceeded(f"it unpacks to more than {limit >> 20:,} MiB")
            if len(members) > MAX_PARTS:
                raise LimitExceeded(f"it has more than {MAX_PARTS:,} parts")
            self.files = {member.filename: b"" for member in members}
            for member in markup:
                with archive.open(member) as file:
                    self.files[member.filename] = file.read(member.file_size)
        self._parsed: dict[str, Element] = {}

    def __getitem__(self, name: str) -> Element:
        if name not in self._parsed:
            try:
                self._parsed[name] = etree.fromstring(self.files[name], _PARSER)
            except KeyError:
                raise ValueError(f"it lacks {name}") from None
            except etree.XMLSyntaxError as error:
                if error.code == etree.ErrorTypes.ERR_NO_MEMORY:
                    raise MemoryError from error
                if "XML_PARSE_HUGE" in str(error):
                    raise LimitExceeded(f"{name} has too long or too deep an element") from error
                raise ValueError(f"{name}: {error}") from error
        return self._parsed[name]

    def main_part(self, usual: str) -> str:
        return next(iter(self.related("", "officeDocument").values()), usual)

    def related(self, name: str, *kinds: str) -> dict[str, str]:
        """The parts of those kinds that a part of an Office file links to, by the link's id."""
        folder, base = posixpath.split(name)
        if (links := posixpath.join(folder, "_rels", f"{base}.rels")) not in self.files:
            return {}
        return {
            link.get("Id"): self.resolve(name, link.get("Target"))
            for link in self[links]
            if link.get("Type", "").rpartition("/")[2] in kinds and link.get("TargetMode") != "External"
        }

    def roots(self, name: str, *kinds: str) -> Iterator[Element]:
        """Some programs link to parts that they have no need to write."""
        return (self[part] for part in self.related(name, *kinds).values() if part in self.files)

    def resolve(self, name: str, link: str) -> str:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), link)).lstrip("/")
        return path if path in self.files else unquote(path)

    def unread(self) -> list[str]:
        names = [name.lower() for name in self.files if "thumbnail" not in name.lower()]
        pictures = sum(name.endswith(_PICTURES) for name in names)
        objects = sum("/embeddings/oleobject" in name or name.startswith("objectreplacements/") for name in names)
        counts = {"picture": pictures, "embedded object": objects}
        return [f"{counted(count, noun)}, from which nothing is read" for noun, count in counts.items() if count]

    def to_bytes(self) -> bytes:
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, content in self.files.items():
                root = self._parsed.pop(name, None)
                archive.writestr(name, content if root is None else etree.tostring(root, encoding="utf-8"))
        return data.getvalue()


def local_name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element, name: str, default: str = "") -> str:
    """In any namespace, since each format has a strict and a transitional set of them. The element may be None."""
    found = () if element is None else (x for key, x in element.items() if key.rpartition("}")[2] == name)
    return str(next(iter(found), default))


def link_id(element: Element) -> str:
    return str(next((value for key, value in element.items() if key.endswith("relationships}id")), ""))


def build(like: Element, path: str, text: str = "") -> Element:
    """Nested elements such as "p/r/t" in the namespace of `like`, with the text in the innermost."""
    space, (first, *others) = str(like.tag).rpartition("}")[0] + "}", path.split("/")
    inner = outer = like.makeelement(space + first)
    for name in others:
        inner = etree.SubElement(inner, space + name)
    inner.text = text
    inner.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    return outer


def wrap(element: Element, before: str, after: str) -> None:
    """Puts text around the element's content."""
    element.text = before + (element.text or "")
    if len(element):
        element[-1].tail = (element[-1].tail or "") + after
    else:
        element.text += after


def replace_with_text(element: Element, text: str = "") -> None:
    """The text that follows the element stays."""
    previous, parent, text = element.getprevious(), element.getparent(), text + (element.tail or "")
    if previous is not None:
        previous.tail = (previous.tail or "") + text
    else:
        parent.text = (parent.text or "") + text
    parent.remove(element)


def paragraphs_text(element: Element) -> str:
    """Of an Office part, whose text is in `t` elements."""
    paragraphs = list(element.iter("{*}p")) or [element]
    return " ".join("".join(text.text or "" for text in each.iter("{*}t")) for each in paragraphs).strip()
