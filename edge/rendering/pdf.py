"""A page as a PDF, and which letters this machine cannot print."""

import itertools
import logging
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.errors import HanetError, listing
from ..core.progress import SILENT, Progress


def _parsed(page: str) -> Any:
    try:
        import weasyprint
    except OSError as error:
        raise HanetError("a PDF needs the Pango library: on Debian or Ubuntu, install libpangoft2-1.0-0") from error
    return weasyprint.HTML(string=page, url_fetcher=weasyprint.URLFetcher(allowed_protocols={"data"}))


@contextmanager
def _counting_pages(progress: Progress) -> Iterator[None]:
    """WeasyPrint tells only its log how far it is."""
    steps, thread = progress.track(itertools.count(), "Laying out the PDF's pages"), threading.get_ident()

    def step(record: logging.LogRecord) -> bool:
        if record.thread == thread and "Page" in str(record.msg):
            next(steps)
        return False

    log = logging.getLogger("weasyprint.progress")
    log.setLevel(logging.INFO)
    log.addFilter(step)
    try:
        next(steps)
        yield
    finally:
        log.removeFilter(step)
        getattr(steps, "close", lambda: None)()


def as_pdf(page: bytes, progress: Progress = SILENT) -> bytes:
    with _counting_pages(progress):
        return bytes(_parsed(page.decode()).write_pdf())


def unprintable(page: bytes) -> str | None:
    """In words: the letters of this page that no font here has, and that a PDF shows as boxes."""
    letters = {letter for letter in set(page.decode()) if not letter.isascii() and unicodedata.category(letter) != "Cc"}
    if not letters:
        return None
    (proof := _parsed(f'<p style="font-family: system-ui, sans-serif">{" ".join(letters)}').render()).write_pdf()
    missing = sorted({code for font in proof.fonts.values() for code in font.missing})
    if not missing:
        return None
    named = [f"U+{code:04X} {unicodedata.name(chr(code), '')}".strip() for code in missing]
    return (
        f"no font on this machine has {listing(named, 8)}, so the PDF shows a box for each. The HTML report has the "
        "whole text. Install the Noto fonts (on Debian or Ubuntu: fonts-noto-core, fonts-noto-cjk and "
        "fonts-noto-color-emoji), and write the PDF again"
    )
