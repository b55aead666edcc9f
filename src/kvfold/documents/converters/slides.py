"""PowerPoint files: the slides' numbers, the order of their shapes, raised text, footers and comments."""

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

_Box = tuple[tuple[int, int], tuple[int, int]]  # from top to bottom, and from left to right


def convert(data: bytes, unread: list[str]) -> str:
    package = Package(data)
    slides = package.related(main := package.main_part("ppt/presentation.xml"), "slide")
    for number, entry in enumerate(package[main].findall("{*}sldIdLst/{*}sldId"), 1):
        slide = package[name := slides[link_id(entry)]]
        layouts = list(package.related(name, "slideLayout").values())
        patterns = [root for layout in layouts for root in (package[layout], *package.roots(layout, "slideMaster"))]
        tree = slide.find("{*}cSld/{*}spTree")
        for shape in list(tree.iter("{*}sp")):
            if _is_hidden(shape) or _role(shape) == "sldNum":
                shape.getparent().remove(shape)
        for group in (tree, *tree.iter("{*}grpSp")):
            _put_in_reading_order(group, patterns)
        for placeholder in tree.findall(".//{*}ph"):
            if placeholder.get("type") in ("ftr", "dt"):
                placeholder.getparent().remove(placeholder)
        for part in (slide, *package.roots(name, "notesSlide")):
            _mark_shifts(part)
        tree.insert(0, _text_box(slide, f"# Slide {number}" + " (hidden)" * (slide.get("show") in ("0", "false"))))
        for part in package.roots(name, "comments"):
            for note in part.iter("{*}cm"):
                tree.append(_text_box(slide, notation.comment(note.findtext("{*}text") or paragraphs_text(note))))
    unread += package.unread()
    return markdown(package, "pptx") if slides else ""


def _mark_shifts(part: Element) -> None:
    for look in part.iterfind(".//{*}r/{*}rPr[@baseline]"):
        height, text = float(look.get("baseline").rstrip("%")), look.getparent().find("{*}t")
        if height and text is not None:
            text.text = notation.shifted(text.text or "", notation.RAISED if height > 0 else notation.LOWERED)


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
    if (own := shape.find("*/{*}nvPr/{*}ph")) is not None:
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


def _role(shape: Element) -> str:
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "type")


def _is_hidden(shape: Element) -> bool:
    return attribute(shape.find("*/{*}cNvPr"), "hidden") in ("1", "true")


def _text_box(slide: Element, text: str) -> Element:
    shape = build(slide, "sp/txBody")
    shape[0].append(build(_DRAWING, "p/r/t", text))
    return shape
