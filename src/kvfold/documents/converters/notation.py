"""How every format's text spells what plain text cannot show."""

import re
from collections.abc import Iterable, Sequence

# Noncharacters, which no document has. They last until the pieces of a raised or lowered text have been joined.
RAISED, LOWERED = "\ufdd0\ufdd1", "\ufdd2\ufdd3"

_SHIFTED = re.compile("([\ufdd0\ufdd2])([^\ufdd0-\ufdd3]*)[\ufdd1\ufdd3](?=(\\w?))")
_PLAIN_WHEN_RAISED = {"", "st", "nd", "rd", "th", "®", "™", "©", "°", "*", "†", "‡"}
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408

_GREEK = "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ"
# These fonts draw other characters than their codes say.
SYMBOL_FONTS = {
    "Symbol": dict(zip(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ", _GREEK, strict=True))
    | dict(zip(b"-\xa3\xa5\xac\xae\xb0\xb1\xb3\xb4\xb7\xb8\xb9\xbb\xd6\xe5", "-≤∞←→°±≥×•÷≠≈√∑", strict=True))  # noqa: RUF001
    | {code: chr(code) for code in b" !#%&()+,./0123456789:;<=>?[]_{|}"},
    "Wingdings": dict(zip(b"o\xa8\xa7\xdf\xe0\xfb\xfc\xfd\xfe", "☐☐▪←→✗✓☒☑", strict=True)),
}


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


def in_font(text: str, font: str, only_private: bool = False) -> str:
    """Office also stores a symbol as a private character, 0xF000 above its code."""
    if not (symbols := SYMBOL_FONTS.get(font)):
        return text
    private = {0xF000 + code: symbol for code, symbol in symbols.items()}
    return text.translate(private if only_private else private | symbols)


def numeral(number: int, scheme: str, is_upper: bool) -> str:
    """In digits, unless the scheme's name has "roman" or "alpha" in it."""
    label = ""
    if "roman" in scheme and number < 4000:
        for letters, value in _ROMAN.items():
            label, number = label + letters * (number // value), number % value
    elif "alpha" in scheme:
        while number > 0:
            number, letter = divmod(number - 1, 26)
            label = chr(ord("a") + letter) + label
    return (label.upper() if is_upper else label) or str(number)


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
