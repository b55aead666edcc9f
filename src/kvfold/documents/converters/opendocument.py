"""OpenDocument text: raised and hidden text, shapes, form controls, comments, headers and footers."""

from kvfold.documents.converters import notation
from kvfold.documents.converters.markdown import markdown
from kvfold.documents.converters.packages import Element, Package, attribute, build, local_name, replace_with_text, wrap

_TEXT, _DRAW = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}", "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
_INDEXES = "table-index", "object-index", "user-index"
_MARGINS = [f"{{*}}{kind}{pages}" for kind in ("header", "footer") for pages in ("", "-left", "-first")]


def convert(data: bytes, unread: list[str]) -> str:
    package = Package(data)
    if b"encryption-data" in package.files.get("META-INF/manifest.xml", b""):
        raise ValueError("it needs a password")
    content = package["content.xml"]
    shared = [package["styles.xml"]] if "styles.xml" in package.files else []
    for root in (content, *shared):  # each part has automatic styles of its own, under the same names
        _apply_styles(root, {attribute(x, "name"): x for part in (*shared, root) for x in part.iter("{*}style")})
    if (body := content.find("{*}body/{*}text")) is None:
        raise ValueError("it is not a text document")
    for styles in shared:
        _bring_in_margins(body, styles)
    _spell_out(body)
    unread += package.unread()
    return markdown(package, "odt")


def _apply_styles(root: Element, styles: dict[str, Element]) -> None:
    def setting(element: Element, key: str) -> str:
        name, seen = attribute(element, "style-name"), set()
        while name in styles and name not in seen:
            seen.add(name)
            if value := attribute(styles[name].find("{*}text-properties"), key):
                return value
            name = attribute(styles[name], "parent-style-name")
        return ""

    for element in list(root.iter(_TEXT + "span", _TEXT + "p", _TEXT + "h", _TEXT + "section")):
        height = setting(element, "text-position").partition(" ")[0]
        if "none" in (setting(element, "display"), attribute(element, "display")):
            replace_with_text(element)
        elif height.strip("0.%") and element.find(_TEXT + "note") is None:
            wrap(element, *(notation.LOWERED if height.startswith(("sub", "-")) else notation.RAISED))


def _bring_in_margins(body: Element, styles: Element) -> None:
    like, seen, headers = body.makeelement(_TEXT + "p"), set(), list[Element]()
    for margin in [x for page in styles.iter("{*}master-page") for x in page.iterchildren(*_MARGINS)]:
        if (text := _words(margin)) and text not in seen and attribute(margin, "display") != "false":
            seen.add(text)
            kind = local_name(margin).partition("-")[0]
            (headers if kind == "header" else body).extend([build(like, "p", f"Page {kind}:"), *margin])
    if headers:
        body[:0] = [*headers, build(like, "p", "Page body:")]


def _spell_out(body: Element) -> None:
    controls = {attribute(each, "id"): each for forms in body.findall("{*}forms") for each in forms.iter()}
    for note in list(body.iter("{*}annotation")):
        words = " ".join(map(_words, note.iter(_TEXT + "p")))
        replace_with_text(note, notation.comment(words, note.findtext("{*}creator")))
    for index in body.iter(*(_TEXT + name for name in _INDEXES)):
        index.tag = _TEXT + "bibliography"
    for shape in list(body.iter(_DRAW + "*")):
        if local_name(shape) == "control":
            shape.text = f" {_value(controls.get(attribute(shape, 'control')))} "
        elif local_name(shape) != "text-box" and shape.find(_TEXT + "p") is not None and _words(shape):
            box = build(shape, "text-box")
            box.extend(list(shape.iterchildren(_TEXT + "*")))
            shape.tag, shape[:] = _DRAW + "frame", [box]
    for frame in body.findall(_DRAW + "*"):  # anchored to the page, and so in no paragraph
        frame.addprevious(holder := body.makeelement(_TEXT + "p"))
        holder.append(frame)


def _value(control: Element) -> str:
    if control is None or local_name(control) == "password":
        return ""
    if local_name(control) in ("checkbox", "radio"):
        is_checked = (
            attribute(control, "current-state") == "checked" or attribute(control, "current-selected") == "true"
        )
        return f"{notation.checkbox(is_checked)} {attribute(control, 'label')}"
    chosen = [attribute(x, "label") for x in control if attribute(x, "current-selected") == "true"]
    return ", ".join(chosen) or attribute(control, "current-value") or attribute(control, "label")


def _words(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())
