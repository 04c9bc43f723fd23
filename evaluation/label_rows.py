"""What a label file or a tree of class folders says, before any image is looked for."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..edge.core.errors import HanetError, listing
from ..edge.sources import is_image, visible_files
from .tables import Table, key, parse_number, read_table

_FILE = (
    *("file", "path", "filename", "filepath", "imagepath", "imagefile", "imagename", "image", "img", "imgpath"),
    *("framename", "framepath", "frame"),
)
_LABEL = ("label", "class", "findingclass", "finding", "diagnosis", "classname", "target", "category", "grade")
_CASE = (
    *("case", "caseid", "patient", "patientid", "subject", "subjectid"),
    *("video", "videoid", "videoname", "study", "studyid", "recording"),
)
_AREA = ("area", "ulcerarea", "lesionarea", "areapercent", "ulcerareapercent")
_BOTH = {"ulcer", "normal"}
_MARKS = {
    "1": True,
    "1.0": True,
    "1,0": True,
    "true": True,
    "0": False,
    "0.0": False,
    "0,0": False,
    "false": False,
    "": False,
}


@dataclass(frozen=True)
class LabelOptions:
    """What to do where the general rules do not fit a set."""

    root: Path | None = None
    """The folder that the file names are relative to, or lie somewhere below. By default, the label file's."""
    sheet: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    case_column: str | None = None
    area_column: str | None = None
    case_pattern: str | None = None
    """A regular expression on the file's name. Its first group, or else its whole match, is the case."""
    ulcer: Sequence[str] = ()
    normal: Sequence[str] = ()


@dataclass(frozen=True)
class LabelRow:
    where: str
    """For messages: `row 12`, or the file's place in its folder."""
    file: str
    labels: tuple[str, ...]
    case: str | None = None
    area: float | None = None


def folder_rows(folder: Path, known: Collection[str]) -> tuple[list[LabelRow], int]:
    """The images below a folder, and how many other files there are. An image's label is one of its folders' names."""
    files = visible_files(folder)
    places = [path.relative_to(folder) for path in files if is_image(path)]
    if not places:
        raise HanetError(f"{folder} holds no images")
    # The class folders are the shallowest that have a known name: some sets have splits above or sources below.
    depth = min((i for place in places for i, part in enumerate(place.parts[:-1]) if key(part) in known), default=0)
    rows = []
    for place in places:
        folders = place.parts[:-1]
        labels = folders[depth : depth + 1] or folders[-1:]
        rows.append(LabelRow(place.as_posix(), place.as_posix(), labels))
    return rows, len(files) - len(places)


def _one_hot_columns(table: Table, taken: Collection[int | None], known: Collection[str]) -> list[int]:
    columns = [
        column
        for column, name in enumerate(table.header)
        if name and column not in taken and all(row[column].lower() in _MARKS for row in table.rows)
    ]
    for column, name in enumerate(table.header):
        if key(name) in known and column not in columns and column not in taken:
            odd = [f"row {row.number} ({row[column]!r})" for row in table.rows if row[column].lower() not in _MARKS]
            raise HanetError(f"{table.name}: the column {name!r} must hold 0 or 1, and does not in {listing(odd)}")
    return columns if any(key(table.header[column]) in known for column in columns) else []


def _area(table: Table, number: int, text: str, in_percent: bool) -> float | None:
    if key(text) in ("", "na", "nan", "none", "null"):
        return None
    value = parse_number(text.removesuffix("%").strip())
    if value is not None and (in_percent or text.endswith("%")):
        value /= 100
    if value is None or not 0 <= value <= 1:
        raise HanetError(
            f"{table.name}, row {number}: the area is {text!r}; expected a share of the frame such as 0.025, or 2.5%"
        )
    return round(value, 12)


def _names_an_image(cell: str) -> bool:
    return is_image(PurePosixPath(cell))


def _by_contents(table: Table, role: str, fits: Callable[[set[str]], bool], notes: list[str]) -> int | None:
    """The one column whose values fit. Two that say the same count as one."""
    columns = [[row[column] for row in table.rows] for column in range(len(table.header))]
    found = [column for column, cells in enumerate(columns) if fits(set(cells))]
    if len({tuple(map(key, columns[column])) for column in found}) > 1:
        names = listing([repr(table.header[column]) for column in found])
        raise HanetError(f"{table.name} has {role}s in the columns {names}: choose one with --{role}-column")
    if found:
        notes.append(f"The {role}s of {table.name} are taken from the column {table.header[found[0]]!r}.")
    return next(iter(found), None)


def table_rows(
    path: Path, options: LabelOptions, known: Mapping[str, str]
) -> tuple[list[LabelRow], dict[str, str], list[str]]:
    """The rows of a label file, the columns that they were read from, and a note on each that had no usual heading.

    Labels may be one column, or one-hot.
    """
    table = read_table(
        path, [key(options.file_column)] if options.file_column else _FILE, options.sheet, _names_an_image
    )
    notes: list[str] = []
    file = table.column(_FILE, "--file-column", options.file_column)
    if file is None:
        file = _by_contents(table, "file", lambda cells: any(map(_names_an_image, cells)), notes)
    label = table.column(_LABEL, "--label-column", options.label_column)
    case = table.column(_CASE, "--case-column", options.case_column)
    area = table.column(_AREA, "--area-column", options.area_column)
    one_hot = [] if label is not None else _one_hot_columns(table, (file, case, area), known)
    if label is None and not one_hot:
        label = _by_contents(table, "label", lambda cells: {known.get(key(c)) for c in cells} >= _BOTH, notes)
    in_percent = area is not None and bool(re.search("%|percent", table.header[area].lower()))
    if nameless := [row.number for row in table.rows if not row[file]]:
        raise HanetError(f"{table.name} has no file name in rows {listing(nameless)}")

    rows = []
    for row in table.rows:
        labels = tuple(table.header[column] for column in one_hot if _MARKS[row[column].lower()])
        if len(one_hot) == 1:  # A lone `ulcer` column of 0 and 1 says of the others only what they are not.
            labels = labels or (f"not {table.header[one_hot[0]]}",)
        name = str(PurePosixPath(row[file].replace("\\", "/")))
        size = _area(table, row.number, row[area], in_percent)
        rows.append(
            LabelRow(f"row {row.number}", name, (row[label],) if row[label] else labels, row[case] or None, size)
        )
    roles = {"file": file, "label": label, "case": case, "area": area}
    columns = {role: table.header[column] for role, column in roles.items() if column is not None}
    return (
        rows,
        columns | ({"label": "one-hot: " + ", ".join(table.header[i] for i in one_hot)} if one_hot else {}),
        notes,
    )
