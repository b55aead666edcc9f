"""PowerPoint files: the slides' numbers and masters, the order of shapes, list numbers, raised text and comments."""

from collections.abc import Iterator
from copy import deepcopy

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

_DRAWING = etree.Element("{http://schemas.openxmlformats.org/drawingml/2006/main}p")
_SHAPES = "{*}sp", "{*}cxnSp", "{*}grpSp", "{*}graphicFrame", "{*}pic", "{*}AlternateContent"
_OFF = "0", "false"
_BRACKETS = {"ParenBoth": "({})", "ParenR": "{})", "Plain": "{}"}
_NUMBERED = "\ufdd4"  # a noncharacter, before a list item that has its number and needs no bullet

_Box = tuple[tuple[int, int], tuple[int, int]]  # from top to bottom, and from left to right


def convert(data: bytes, unread: list[str]) -> str:
    package = Package(data)
    slides = package.related(main := package.main_part("ppt/presentation.xml"), "slide")
    for number, entry in enumerate(package[main].findall("{*}sldIdLst/{*}sldId"), 1):
        slide = package[name := slides[link_id(entry)]]
        layouts = list(package.related(name, "slideLayout").values())
        patterns = [root for layout in layouts for root in (package[layout], *package.roots(layout, "slideMaster"))]
        tree = slide.find("{*}cSld/{*}spTree")
        tree.extend(_inherited_shapes(slide, patterns, number))
        for shape in list(tree.iter(*_SHAPES)):
            if _is_hidden(shape) or _role(shape) == "sldNum":
                shape.getparent().remove(shape)
        for group in (tree, *tree.iter("{*}grpSp")):
            _put_in_reading_order(group, patterns)
        for placeholder in tree.findall(".//{*}ph"):
            if placeholder.get("type") in ("ftr", "dt"):
                placeholder.getparent().remove(placeholder)
        for part in (slide, *package.roots(name, "notesSlide")):
            _apply_looks(part)
            for body in part.iter("{*}txBody"):
                _number_items(body)
        tree.insert(0, _text_box(slide, f"# Slide {number}" + " (hidden)" * (slide.get("show") in _OFF)))
        for part in package.roots(name, "comments"):
            for note in part.iter("{*}cm"):
                tree.append(_text_box(slide, notation.comment(note.findtext("{*}text") or paragraphs_text(note))))
    unread += package.unread()
    return markdown(package, "pptx").replace(f"- {_NUMBERED}", "").replace(_NUMBERED, "") if slides else ""


def _inherited_shapes(slide: Element, patterns: list[Element], number: int) -> Iterator[Element]:
    """Copies of the text that the layout and the master draw on the slide. Their placeholders are not drawn."""
    for heir, pattern in zip([slide, *patterns], patterns, strict=False):
        if heir.get("showMasterSp") in _OFF:
            return
        for shape in pattern.iterfind("{*}cSld/{*}spTree/*"):
            if shape.find(".//{*}ph") is None and paragraphs_text(shape):
                copy = deepcopy(shape)
                etree.strip_elements(copy, "{*}hlinkClick", "{*}pic")  # their links' ids mean other things in the slide
                for text in copy.iterfind(".//{*}fld[@type='slidenum']/{*}t"):
                    text.text = str(number)
                yield copy


def _apply_looks(part: Element) -> None:
    for text in part.iterfind(".//{*}r/{*}t"):
        if (look := text.getparent().find("{*}rPr")) is not None:
            words = notation.in_font(text.text or "", attribute(look.find("{*}sym"), "typeface"), only_private=True)
            words = notation.in_font(words, attribute(look.find("{*}latin"), "typeface"))
            height = float(look.get("baseline", "0").rstrip("%"))
            text.text = notation.shifted(words, notation.RAISED if height > 0 else notation.LOWERED if height else None)


def _number_items(body: Element) -> None:
    """A list starts again after anything else at its level or above. anydoc would count on through the whole box."""
    lists: dict[int, tuple[tuple[str, int], int]] = {}  # by level: the scheme and first number, and the last number
    for paragraph in filter(paragraphs_text, body.findall("{*}p")):
        level, bullet = int(attribute(paragraph.find("{*}pPr"), "lvl", "0")), paragraph.find("{*}pPr/{*}buAutoNum")
        earlier, lists = lists.get(level), {above: x for above, x in lists.items() if above < level}
        if bullet is None:
            continue
        scheme, first = kind = bullet.get("type", ""), int(bullet.get("startAt", "1"))
        lists[level] = kind, earlier[1] + 1 if earlier and earlier[0] == kind else first
        form = next((form for ending, form in _BRACKETS.items() if scheme.endswith(ending)), "{}.")
        label = form.format(notation.numeral(lists[level][1], scheme, "Uc" in scheme))
        bullet.getparent().addnext(build(paragraph, "r/t", f"{_NUMBERED}{label} "))
        bullet.getparent().replace(bullet, bullet.makeelement(bullet.tag.replace("buAutoNum", "buChar"), char="-"))


def _put_in_reading_order(group: Element, patterns: list[Element]) -> None:
    """A file has its shapes from back to front. The title goes first, and shapes with no known place last."""
    shapes = list(group.iterchildren(*_SHAPES))
    titles = [shape for shape in shapes if _role(shape) in ("title", "ctrTitle")]
    boxes = {shape: _box(shape, patterns) for shape in shapes if shape not in titles}
    # A picture or a blank shape behind the others would leave no gap between them.
    placed = {x: box for x, box in boxes.items() if box and (paragraphs_text(x) or local_name(x) == "graphicFrame")}
    group.extend([*titles, *_cut(placed), *(shape for shape in boxes if shape not in placed)])


def _cut(boxes: dict[Element, _Box]) -> list[Element]:
    """Splits at the widest gap that crosses all of the shapes, again and again."""
    ordered, pending = [], [list(boxes)]
    while pending:
        shapes, best = pending.pop(), (-1, 0, list[Element]())
        for axis in (0, 1):
            along, end = sorted(shapes, key=lambda shape: boxes[shape][axis]), None
            for index, shape in enumerate(along):
                start, stop = boxes[shape][axis]
                if end is not None and start - end > best[0]:
                    best = start - end, index, along
                end = stop if end is None else max(end, stop)
        if index := best[1]:
            pending += best[2][index:], best[2][:index]
        else:
            ordered += sorted(shapes, key=lambda shape: (boxes[shape][0][0], boxes[shape][1][0]))
    return ordered


def _box(shape: Element, patterns: list[Element]) -> _Box | None:
    """A placeholder has the place of its like in the layout, or else in the master."""
    likes = [shape]
    if (own := _placeholder(shape)) is not None:
        for pattern in patterns:
            key = "idx" if local_name(pattern) == "sldLayout" else "type"
            wanted = own.get(key, "body")
            likes += [x for x in pattern.iter("{*}sp") if attribute(x.find(".//{*}ph"), key) == wanted]
    for like in likes:
        corner, size = like.find(".//{*}xfrm/{*}off"), like.find(".//{*}xfrm/{*}ext")
        if corner is not None and size is not None:
            x, y, width, height = (int(float(v)) for v in (*map(corner.get, "xy"), size.get("cx"), size.get("cy")))
            return (y, y + height), (x, x + width)
    return None


def _placeholder(shape: Element) -> Element:
    """A shape that has an equation comes wrapped, with another for older programs."""
    return shape.find(".//{*}ph" if local_name(shape) == "AlternateContent" else "*/{*}nvPr/{*}ph")


def _role(shape: Element) -> str:
    return attribute(_placeholder(shape), "type")


def _is_hidden(shape: Element) -> bool:
    return attribute(shape.find("*/{*}cNvPr"), "hidden") in ("1", "true")


def _text_box(slide: Element, text: str) -> Element:
    shape = build(slide, "sp/txBody")
    shape[0].append(build(_DRAWING, "p/r/t", text))
    return shape
