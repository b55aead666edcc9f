"""How every format's text spells what plain text cannot show."""

import re
from collections.abc import Iterable, Sequence

# Noncharacters, which no document has. They last until the pieces of a raised or lowered text have been joined.
RAISED, LOWERED = "\ufdd0\ufdd1", "\ufdd2\ufdd3"

_SHIFTED = re.compile("([\ufdd0\ufdd2])([^\ufdd0-\ufdd3]*)[\ufdd1\ufdd3](?=(\\w?))")
_PLAIN_WHEN_RAISED = {"", "st", "nd", "rd", "th", "®", "™", "©", "°", "*", "†", "‡"}


def shifted(text: str, marks: str | None) -> str:
    return marks[0] + text + marks[1] if marks and text else text


def spell_shifts(text: str) -> str:
    """As in TeX: 10^5, H_{2}O."""

    def spell(found: re.Match[str]) -> str:
        words, sign = found[2].strip(), "^" if found[1] in RAISED else "_"
        if words in _PLAIN_WHEN_RAISED and (sign == "^" or not words):
            return found[2]
        is_clear = (not found[3] or found[2][-1].isspace()) and (len(words) == 1 or words.isdecimal())
        return found[2].replace(words, sign + (words if is_clear else f"{{{words}}}"), 1)

    joined = text.replace(RAISED[::-1], "").replace(LOWERED[::-1], "")
    return re.sub("[\ufdd0-\ufdd3]", "", _SHIFTED.sub(spell, _SHIFTED.sub(spell, joined)))  # twice, for x^{y^2}


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = ([re.sub(r"\n+", "<br>", cell.strip()).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells if any(row))


def checkbox(is_checked: bool) -> str:
    return "[x]" if is_checked else "[ ]"


def comment(text: str, author: str | None = None) -> str:
    return f" [Comment{f' by {author}' if author else ''}: {' '.join(text.split())}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(numbers: Sequence[object]) -> str:
    return ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
