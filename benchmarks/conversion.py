"""The time and memory that converting a PDF takes, at 300 pages and at ten times that.

    python benchmarks/conversion.py FILE.pdf

The file's pages are repeated to make up those lengths.
"""

import io
import resource
import sys
import time

import pypdfium2

from kvfold.documents.conversion import document_text


def main() -> None:
    source = pypdfium2.PdfDocument(sys.argv[1])
    for pages in (300, 3000):
        document = pypdfium2.PdfDocument.new()
        document.import_pages(source, [page % len(source) for page in range(pages)])
        document.save(data := io.BytesIO())
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        text = document_text(data.getvalue(), "a.pdf")
        seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        megabytes = after.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        print(f"{pages:,} pages: {len(text):,} characters in {seconds:.1f} s ({busy:.1f} s of CPU), {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
