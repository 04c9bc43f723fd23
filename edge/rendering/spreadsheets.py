"""CSV files in which a user's text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

_FORMULA_SIGNS = ("=", "+", "-", "@")


def _cell(value: object) -> object:
    is_formula = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_SIGNS) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value


def csv_bytes(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(columns)
    table.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode(errors="replace")
