"""What a label file or a tree of class folders says, before any image is looked for."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ..edge.core.errors import HanetError, listing
from ..edge.sources import is_image, visible_files
from .label_columns import LabelColumns, column_by_contents
from .tables import Table, key, parse_number, read_table

_FILE = (
    *("file", "path", "filename", "filepath", "imagepath", "imagefile", "imagename", "image", "img", "imgpath"),
    *("framename", "framepath", "frame"),
)
_CASE = (
    *("case", "caseid", "patient", "patientid", "subject", "subjectid"),
    *("video", "videoid", "videoname", "study", "studyid", "recording"),
)
_AREA = ("area", "ulcerarea", "lesionarea", "areapercent", "ulcerareapercent")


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
    places: str | Path | None = None
    """Masks, YOLO text, COCO JSON or CVAT XML; or `none`. By default, a folder `masks` or `labels` at the root."""


@dataclass(frozen=True)
class LabelRow:
    where: str
    """For messages: `row 12`, or the file's place in its folder."""
    file: str
    labels: tuple[str, ...]
    case: str | None = None
    area: float | None = None
    uploaded_as: str | None = None
    """The name that Label Studio gave to its copy of the file."""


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


def file_names(cell: str) -> list[str]:
    """The path in a cell. For a file that was uploaded to Label Studio: its name there, and then its own."""
    if local := re.search(r"/data/local-files/?\?d=(.+)", cell):
        cell = unquote(local[1])
    elif upload := re.fullmatch(r"(?:https?://.+)?/data/upload/\d+/((?:[0-9a-f]{8}-)?(.+))", cell):
        return [unquote(name) for name in upload.groups()]
    return [str(PurePosixPath(cell.replace("\\", "/")))]


def table_rows(
    path: Path, options: LabelOptions, known: Mapping[str, str]
) -> tuple[list[LabelRow], dict[str, str], list[str]]:
    """The rows of a label file, the columns that they were read from, and notes on how those were chosen."""
    table = read_table(
        path, [key(options.file_column)] if options.file_column else _FILE, options.sheet, _names_an_image
    )
    notes: list[str] = []
    file = table.column(_FILE, "--file-column", options.file_column)
    if file is None:
        fit = {at: any(_names_an_image(row[at]) for row in table.rows) for at in range(len(table.header))}
        file = column_by_contents(table, "file", fit, notes)
    case = table.column(_CASE, "--case-column", options.case_column)
    area = table.column(_AREA, "--area-column", options.area_column)
    labels = LabelColumns(table, known, (file, case, area), options.label_column, options.normal)
    notes += [*labels.notes, f"{labels.unread}."] if labels.unread else labels.notes
    in_percent = area is not None and bool(re.search("%|percent", table.header[area].lower()))
    if nameless := [row.number for row in table.rows if not row[file]]:
        raise HanetError(f"{table.name} has no file name in rows {listing(nameless)}")

    rows = []
    for row in table.rows:
        *uploaded, name = file_names(row[file])
        size = _area(table, row.number, row[area], in_percent)
        rows.append(LabelRow(f"row {row.number}", name, labels.of(row), row[case] or None, size, *uploaded))
    roles = {"file": file, "label": next(iter(labels.columns), None), "case": case, "area": area}
    used = {role: column for role, column in roles.items() if column is not None}
    return rows, {role: str(labels) if role == "label" else table.header[at] for role, at in used.items()}, notes
