"""Rows of a CSV, TSV or xlsx file as people save them: any separator, a title above the header, empty rows."""

import csv
import datetime
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..edge.core.errors import HanetError, first_line, listing

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
MAX_BYTES = 256 << 20
_MAX_UNPACKED_BYTES = 512 << 20
MAX_ROWS = 2_000_000
_HEADER_WITHIN = 30
_SEPARATORS = ",;\t|"


def key(text: str) -> str:
    """A name without its letter case, spacing and punctuation, but for signs (`U>10`, `ulcer?`) and numbers."""
    text = unicodedata.normalize("NFKC", text)
    number = parse_number(text)
    return re.sub(r"(?!^-)[^\w<>+?]|_", "", text.casefold()) if number is None else f"{number:.15g}"


@dataclass(frozen=True)
class TableRow:
    number: int
    """As a spreadsheet shows it."""
    cells: Sequence[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    name: str
    header: Sequence[str]
    rows: Sequence[TableRow]

    def column(self, usual: Sequence[str], option: str, given: str | None = None) -> int | None:
        """The column that was named or, failing that, the one with the first of the usual names that is there."""
        keys = [key(name) for name in self.header]
        wanted = key(given) if given else next((name for name in usual if name in keys), None)
        if wanted is None:
            return None
        if wanted not in keys:
            raise HanetError(f"{self.name} has no column {given!r} for {option}; it has {listing(self.header, 20)}")
        if keys.count(wanted) > 1:
            raise HanetError(f"{self.name} has {keys.count(wanted)} columns called {self.header[keys.index(wanted)]!r}")
        return keys.index(wanted)


def _rows(cells: Iterable[Iterable[object]], name: str) -> list[TableRow]:
    rows = []
    for number, values in enumerate(cells, 1):
        if number > MAX_ROWS:
            raise HanetError(f"{name} is past the limit of {MAX_ROWS:,} rows")
        texts = ["" if value is None else str(value).strip() for value in values]
        if any(texts):
            rows.append(TableRow(number, texts))
    return rows


def _as_shown(cell: Any) -> object:
    """A cell that shows 6% holds 0.06. One that shows 1:30 is that text, as it would be in a CSV file."""
    if isinstance(cell.value, datetime.time) and "s" not in cell.number_format.lower():
        return f"{cell.value.hour}:{cell.value.minute:02}"
    is_percent = isinstance(cell.value, int | float) and "%" in re.sub(r'".*?"|\\.', "", cell.number_format)
    return f"{100 * cell.value:.12g}%" if is_percent else cell.value


def _workbook_rows(path: Path, sheet: str | None) -> list[TableRow]:
    import openpyxl

    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES:
                raise HanetError(
                    f"{path.name} unpacks past the limit of {_MAX_UNPACKED_BYTES >> 20} MB: save it as CSV"
                )
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            page = next((s for s in book.worksheets if sheet is None or key(s.title) == key(sheet)), None)
            if page is None:
                raise HanetError(f"{path.name} has no sheet {sheet!r}; it has {listing(book.sheetnames, 20)}")
            page.reset_dimensions()  # Some programs record the sheet's extent wrongly.
            return _rows((map(_as_shown, row) for row in page.iter_rows()), path.name)
    except (HanetError, OSError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise HanetError(f"{path.name} is not an xlsx workbook: {first_line(error)}") from error


def _text_rows(path: Path, is_heading: Callable[[str], bool], is_entry: Callable[[str], bool]) -> list[TableRow]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HanetError(f"{path.name} is not UTF-8 text: save it as 'CSV UTF-8', or as xlsx") from error
    if text.count("\n") > MAX_ROWS:  # Counted first, since parsing that many takes a gigabyte.
        raise HanetError(f"{path.name} is past the limit of {MAX_ROWS:,} rows")
    top = [line for line in text[:100_000].splitlines() if line.strip(f' "{_SEPARATORS}')][:_HEADER_WITHIN]

    def header_width(separator: str) -> tuple[int, int]:
        lines = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top]
        known = max((len(cells) for cells in lines if any(map(is_heading, cells))), default=0)
        return known, next((len(above) for above, cells in pairwise(lines) if any(map(is_entry, cells))), 0)

    reader = csv.reader([])
    try:
        reader = csv.reader(io.StringIO(text), delimiter=max(_SEPARATORS, key=header_width), skipinitialspace=True)
        rows = _rows(reader, path.name)
    except csv.Error as error:
        raise HanetError(f"{path.name} is not a table, at line {reader.line_num}: {error}") from error
    if '"' in text:
        try:
            list(csv.reader(io.StringIO(re.sub(r'" +', '"', text)), reader.dialect, strict=True))
        except csv.Error as error:
            raise HanetError(f"{path.name} has a stray or unclosed quotation mark, which would swallow rows") from error
    return rows


def read_table(
    path: Path,
    header_names: Collection[str],
    sheet: str | None = None,
    is_entry: Callable[[str], bool] = lambda cell: False,
) -> Table:
    """The rows below the header, which is the fullest early row that has one of `header_names` as a cell.

    Failing that, it is the row above the first that has a cell for which `is_entry` holds.
    """
    if not path.is_file():
        raise HanetError(f"{path} does not exist")
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise HanetError(f"{path.name} is not a table: save it as CSV, TSV or xlsx")
    if path.stat().st_size > MAX_BYTES:
        raise HanetError(f"{path.name} is past the limit of {MAX_BYTES >> 20} MB for a label file")

    def is_heading(cell: str) -> bool:
        return key(cell) in header_names

    is_workbook = path.suffix.lower().startswith(".xls")
    rows = _workbook_rows(path, sheet) if is_workbook else _text_rows(path, is_heading, is_entry)
    top = rows[:_HEADER_WITHIN]
    first = next((place for place, row in enumerate(top) if any(map(is_entry, row.cells))), 0)
    headers = [row for row in top if any(map(is_heading, row.cells))] or top[:first][-1:]
    if not headers:
        found = f"its first row is {listing(rows[0].cells, 8)}" if rows else "it is empty"
        other = " If the labels are on another sheet, name it with --sheet." if is_workbook else ""
        raise HanetError(
            f"{path.name} has no header with a column such as {listing(list(header_names), 4)}: {found}.{other}"
        )
    header = max(headers, key=lambda row: sum(map(bool, row.cells)))
    # Files that were joined end to end repeat their header.
    body = [row for row in rows if row.number > header.number and row.cells != header.cells]
    if not body:
        raise HanetError(f"{path.name} has no rows below its header")
    if wide := [row.number for row in body if any(row.cells[len(header.cells) :])]:
        raise HanetError(
            f"{path.name} has more cells than its header in rows {listing(wide)}: is a separator unquoted?"
        )
    return Table(path.name, header.cells, body)


def parse_number(text: str) -> float | None:
    """A number with a decimal point or comma; None for anything else."""
    return (
        float(text.replace(",", ".")) if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", text) else None
    )
