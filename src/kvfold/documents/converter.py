"""The program that turns one PDF, Word or HTML file into text. It is a process of its own so that it can be bounded.

Its arguments are the kind of file, the most bytes of memory and the most seconds. The file comes on standard input, and
one JSON object goes to standard output. It is given no path and no URL, and follows no link.
"""

import io
import json
import resource
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any


def convert(kind: str, data: bytes) -> dict[str, Any]:
    # MarkItDown would take seconds to import an inference runtime, to guess the kind, and pandas, for spreadsheets.
    sys.modules.update({name: ModuleType(name) for name in ("magika", "pandas")})
    from markitdown import StreamInfo, converters

    textless = []
    if kind == "pdf":
        import pypdfium2

        pages = pypdfium2.PdfDocument(data)
        textless = [number for number, page in enumerate(pages, 1) if not page.get_textpage().count_chars()]
    reader = {"pdf": converters.PdfConverter, "docx": converters.DocxConverter, "html": converters.HtmlConverter}[kind]
    plain = {"escape_asterisks": False, "escape_underscores": False}
    result = reader().convert(io.BytesIO(data), StreamInfo(charset="utf-8"), **plain)
    return {"text": result.markdown, "textless_pages": textless}


def main() -> None:
    kind, memory, seconds = sys.argv[1:]
    # The limit on time ends a converter whose parent was killed.
    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (int(most), int(most)))
    output, sys.stdout = sys.stdout, sys.stderr
    try:
        result = convert(kind, sys.stdin.buffer.read())
    except Exception as error:  # each parser raises its own
        result = {"error": type(error).__name__, "message": str(error)}
    json.dump(result, output)


if __name__ == "__main__":
    main()
