"""CSV files in which a user's text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from ..core.files import staged_file

_FORMULA_SIGNS = ("=", "+", "-", "@")


def _cell(value: object) -> object:
    is_formula = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_SIGNS) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value


def _write(text: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    table = csv.writer(text)
    table.writerow(columns)
    table.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def csv_bytes(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    _write(text := io.StringIO(), columns, rows)
    return text.getvalue().encode(errors="replace")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """The same, with one row in memory at a time."""
    with staged_file(path) as staged, staged.open("w", encoding="utf-8", errors="replace", newline="") as text:
        _write(text, columns, rows)
