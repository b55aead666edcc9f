"""Tables for people to read."""

from collections.abc import Iterable, Sequence

from prettytable import PrettyTable, TableStyle

from kvfold.terminal import printable


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[str]) -> str:
    """It also lines up in a terminal. The columns named in `left` are aligned left, and the others right."""
    table = PrettyTable(list(header))
    table.set_style(TableStyle.MARKDOWN)
    for name in header:
        table.align[name] = "l" if name in left else "r"
    table.add_rows([[printable(" ".join(cell.split())) for cell in row] for row in rows])
    return f"{table}\n"
