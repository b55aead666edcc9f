"""Writes what anydoc has read as Markdown. Its own writer escapes the text, and puts bullets before clause numbers."""

from collections.abc import Iterable
from typing import Any

import anydoc

from kvfold.documents.converters import notation
from kvfold.documents.converters.packages import Package

_LONGEST_REPEATED_CELL = 200


def markdown(package: Package, kind: anydoc.Format) -> str:
    document, writer = anydoc.to_document(package.to_bytes(), kind), _Writer()
    parts = [writer.blocks(document.blocks)]
    parts += [f"[^{writer.note_number(note.id)}]: {writer.blocks(note.blocks)}" for note in document.notes]
    return notation.spell_shifts("\n\n".join(parts))


class _Writer:
    def __init__(self) -> None:
        self._notes: dict[str, int] = {}

    def note_number(self, note: str) -> int:
        return self._notes.setdefault(note, len(self._notes) + 1)

    def blocks(self, blocks: Iterable[Any], separator: str = "\n\n") -> str:
        return separator.join(text for block in blocks if (text := self._block(block)).strip())

    def _block(self, block: Any) -> str:
        match block.kind:
            case "heading":
                return f"{'#' * block.level} {' '.join(self._inlines(block.content).split())}"
            case "paragraph":
                return self._inlines(block.content).strip()
            case "list":
                return self._list(block.list)
            case "table":
                return self._table(block.table)
            case "block_quote":
                return "> " + self.blocks(block.blocks).replace("\n", "\n> ")
            case "code_block":
                return "```\n" + str(block.text).strip("\n") + "\n```"
            case "math":
                return f"$${block.text}$$"
        return ""

    def _list(self, listing: Any) -> str:
        lines = []
        for number, item in enumerate(listing.items, listing.start):
            text = self.blocks(blocks := item.blocks, "\n").replace("\n", "\n  ")
            if blocks and blocks[0].kind == "list":  # it only holds a deeper level
                lines.append(f"  {text}")
            elif text or listing.marker != "bullet":
                lines.append(f"{item.marker_label or _label(listing.marker, number)} {text}")
        return "\n".join(lines)

    def _table(self, table: Any) -> str:
        """A cell that is merged downwards is repeated, so that each row can be read alone."""
        rows: list[list[str]] = []
        for slots in table.grid:
            rows.append(row := [])
            for column, slot in enumerate(slots):
                if slot.kind == "origin":
                    row.append(self.blocks(slot.cell.blocks))
                else:
                    above = rows[slot.origin_row][column] if slot.origin_col == column else ""
                    row.append(above if len(above) <= _LONGEST_REPEATED_CELL else "(as above)")
        if all(len(row) == 1 for row in rows):  # a frame
            return "\n\n".join(row[0] for row in rows if row[0])
        return notation.table(rows)

    def _inlines(self, inlines: Iterable[Any]) -> str:
        return "".join(map(self._inline, inlines))

    def _inline(self, inline: Any) -> str:
        match inline.kind:
            case "text":
                return f"~~{inline.text}~~" if inline.style.strike and inline.text.strip() else str(inline.text)
            case "link":
                text, target = self._inlines(inline.content), inline.target
                is_news = target.kind == "external" and text.strip() and text.strip() not in target.value
                return f"[{text}]({target.value})" if is_news else text
            case "image":
                return f"![{' '.join(inline.alt.split())}]()" if inline.alt.strip() else ""
            case "note_ref":
                return f"[^{self.note_number(inline.note_id)}]"
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return notation.checkbox(inline.checked) + " "
        return ""


def _label(marker: str, number: int) -> str:
    return "-" if marker == "bullet" else f"{notation.numeral(number, marker, marker.startswith('upper'))}."
