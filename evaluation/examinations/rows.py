"""The rows of a label file for recordings: each one's recording, frames and labels."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ...edge import HanetError, Reading
from ...edge.bundle.model import Classes
from ...edge.core.errors import listing
from ...edge.sources import is_image, visible_files
from ..label_columns import LabelColumns
from ..label_rows import LabelOptions, file_names
from ..labels import label_kinds
from ..places import SUFFIXES
from ..tables import TABLE_SUFFIXES, key, read_table
from .numbering import as_positions
from .spans import FIRST, FRAME, NOTHING, TIME, Spans

_RECORDING = (
    *("recording", "video", "videoid", "videoname", "videofile", "videopath", "exam", "examination"),
    *("file", "filename", "path", "source"),
)
_LESION = ("lesion", "lesionid", "lesionname", "lesionnumber")
_CASE = ("case", "caseid", "patient", "patientid", "subject")
_CHOICES = {"rest": ("normal", "unlabelled"), "times": ("capsule", "player"), "frame_numbers": ("names", "positions")}


@dataclass(frozen=True)
class LesionOptions:
    labels: LabelOptions = field(default_factory=LabelOptions)
    rest: str | None = None
    """`normal` or `unlabelled`: the frames that no row names."""
    times: str | None = None
    """`capsule` or `player`: whose clock the times are from."""
    skip_missing: bool = False
    frame_numbers: str | None = None
    """`names` or `positions`: what the frame numbers of a folder of images refer to."""

    def __post_init__(self) -> None:
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                if value.lower() not in known:
                    raise HanetError(f"--{name.replace('_', '-')} is {value!r}: choose from {' and '.join(known)}")
                object.__setattr__(self, name, value.lower())


@dataclass
class RecordingRow:
    number: int
    name: str
    path: Path
    span: range | None
    """Positions in the recording, from 0."""
    labels: tuple[str, ...]
    lesion: str
    case: str


@dataclass(frozen=True)
class RecordingRows:
    name: str
    rows: list[RecordingRow]
    missing: list[str]
    """The recording of each row that is left out, since that was not found."""
    single: bool
    """Whether each row is one frame."""
    label_columns: str
    """Empty if the table has no labels."""
    labels: set[tuple[str, ...]]
    """Of every row, also those that are left out."""
    notes: list[str]

    @property
    def blank(self) -> list[int]:
        """The rows that have frames and lack a label."""
        return [row.number for row in self.rows if self.label_columns and row.span and not row.labels]


class _Recordings:
    """Finds a recording among those given. With none, by its path from the root or by its name anywhere below."""

    def __init__(self, root: Path, given: Sequence[Path] = ()) -> None:
        self._root, self._given = root, given
        self.find = functools.cache(lambda cell: next(filter(None, map(self._find, file_names(cell))), None))

    @functools.cached_property
    def _by_name(self) -> dict[str, set[Path]]:
        index = defaultdict(set)
        for path in self._given or visible_files(self._root):
            if is_image(path) and not self._given:
                index[path.parent.name.casefold()].add(path.parent)
            elif path.suffix.lower() not in TABLE_SUFFIXES:
                for name in (path.name, path.stem):
                    index[name.casefold()].add(path.absolute() if self._given else path)
        return index

    def _find(self, name: str) -> Path | None:
        written = PurePosixPath(name)
        if not self._given and (self._root / written).exists():
            return (self._root / written).resolve()
        found = sorted(self._by_name.get(written.name.casefold(), ()))
        closer = [path for path in found if path.parent.name.casefold() == written.parent.name.casefold()]
        if len(found := closer or found) > 1:
            advice = "write its folder too" if self._given else "narrow it with --root"
            raise HanetError(f"the recording {name!r} could be any of {listing(found)}: {advice}")
        return found[0].resolve() if found else None


def names_recordings(path: Path, options: LabelOptions) -> bool:
    """Whether a label file is for recordings that are at hand, and not for single images."""
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        return False
    try:
        table = read_table(path, (*FIRST, *FRAME, *TIME), options.sheet)
    except HanetError:
        return False
    column, find = table.column(_RECORDING, "the recording"), _Recordings(options.root or path.parent).find
    if column is None or table.column(FIRST, "the first frame") is not None:
        return column is not None
    if table.column(FRAME, "the frame") is None and any(is_image(PurePosixPath(c)) for c in table.rows[0].cells):
        return False
    return any(
        (found := find(name)) and found.is_file() and not is_image(found)
        for name in {row[column] for row in table.rows}
    )


def read_rows(
    path: Path,
    classes: Classes,
    reading: Reading,
    options: LesionOptions,
    recordings: Sequence[Path] = (),
    *,
    ranges: bool = True,
) -> RecordingRows:
    """The rows for these `recordings` or, if none are given, for those that the table leads to."""
    if reading.sample:
        raise HanetError("labels count a file's frames, and --sample leaves some out")
    given = options.labels
    headings = (*FRAME, *TIME, *FIRST) if recordings else _RECORDING
    table = read_table(path, [key(given.file_column)] if given.file_column else headings, given.sheet)
    recording = table.column(_RECORDING, "--file-column", given.file_column)
    if recording is None and len(recordings) != 1:
        raise HanetError(f"{table.name} needs a `recording` column, since there are {len(recordings)} recordings")
    if recording is not None and (nameless := [row.number for row in table.rows if not row[recording]]):
        raise HanetError(f"{table.name} names no recording in rows {listing(nameless)}")
    spans = Spans(table, reading, options.times, ranges=ranges)
    case, lesion = table.column(_CASE, "--case-column", given.case_column), table.column(_LESION, "the lesion")
    # Where no recording has a second lesion, their numbers look like a column of 0 and 1.
    numbered = lesion if all(row[lesion] in ("", "1") for row in table.rows) else None
    known = dict.fromkeys(map(key, classes.names), "other") | label_kinds(given)
    labels = LabelColumns(table, known, (recording, case, numbered, *spans.columns), given.label_column, given.normal)
    if labels.unread:
        raise HanetError(labels.unread)
    lesion = None if lesion in labels.columns else lesion

    find, rows, missing = _Recordings(given.root or path.parent, recordings).find, [], []
    for row in table.rows:
        if where := find(row[recording]) if row[recording] else recordings[0].resolve():
            rows.append((row, where))
        else:
            missing.append(row[recording])
    if recordings and not rows:
        raise HanetError(
            f"{table.name} labels {listing(list(dict.fromkeys(missing)))}, "
            f"but the recordings are {listing([each.name for each in recordings])}"
        )
    if missing and not (rows and options.skip_missing):
        names = list(dict.fromkeys(missing))
        raise HanetError(
            f"{len(names)} of the {len({row[recording] for row in table.rows})} recordings of {table.name} are "
            f"missing: {listing(names, 3)}. Name their folder with --root, or leave them out with --skip-missing"
        )

    read, notes = [], labels.notes + spans.notes
    for row, where in rows:
        name, named = row[recording] or where.name, "" if key(row[lesion]) in NOTHING else row[lesion]
        read.append(RecordingRow(row.number, name, where, spans.of(row, where), labels.of(row), named, row[case]))
    timed = {row.number for row in table.rows if spans.timed(row)}
    by_number = [(row.number, row.path, row.span) for row in read if row.span and row.number not in timed]
    positions = as_positions(table.name, by_number, options.frame_numbers, notes)
    for each in read:
        each.span = positions.get(each.number, each.span)
    every = set(map(labels.of, table.rows))
    columns = str(labels) if labels.is_one_hot or any(every) else ""
    return RecordingRows(table.name, read, missing, spans.single, columns, every, notes)
