"""Label files for whole recordings: which frames show which lesion, and what is known of the rest."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from ...edge import HanetError, Reading
from ...edge.bundle.manifest import Classes
from ...edge.core.errors import listing
from ...edge.sources import is_image, visible_files
from ..label_rows import LabelOptions
from ..labels import LabelledSet, Sample, label_kinds
from ..marks import FRAME, RECORDING
from ..tables import TABLE_SUFFIXES, Table, key, read_table
from .spans import FIRST, NOTHING, Spans

_RECORDING = (*RECORDING[:4], "videofile", "videopath", "exam", "examination", *RECORDING[4:])
_LABEL = ("label", "class", "findingclass", "finding", "diagnosis", "type", "lesiontype")
_LESION = ("lesion", "lesionid", "lesionname", "lesionnumber")
_CASE = ("case", "caseid", "patient", "patientid", "subject")


class Truth(IntEnum):
    NORMAL = 0
    LESION = 1
    OTHER_DISEASE = 2
    UNLABELLED = 3


@dataclass(frozen=True)
class LesionOptions:
    labels: LabelOptions = field(default_factory=LabelOptions)
    rest: str | None = None
    """`normal` or `unlabelled`: the frames that no row names."""
    times: str | None = None
    """`capsule` or `player`: whose clock the times are from."""
    skip_missing: bool = False

    def __post_init__(self) -> None:
        for name, known in (("rest", ("normal", "unlabelled")), ("times", ("capsule", "player"))):
            if getattr(self, name) not in (None, *known):
                raise HanetError(f"--{name} is {getattr(self, name)!r}: choose from {' and '.join(known)}")


@dataclass
class Lesion:
    name: str
    label: str
    spans: list[range]

    @property
    def frames(self) -> NDArray[np.intp]:
        return np.unique(np.concatenate([np.arange(span.start, span.stop) for span in self.spans]))


@dataclass
class Examination:
    name: str
    path: Path
    case: str
    rest: Truth
    lesions: list[Lesion] = field(default_factory=list)
    stretches: list[tuple[range, Truth, int]] = field(default_factory=list)
    """Every row's frames, what they are, and the row's number."""

    def check_length(self, length: int) -> None:
        if outside := [f"row {row} (frame {span[-1]})" for span, _, row in self.stretches if span.stop > length]:
            raise HanetError(f"{self.name} has frames 0 to {length - 1}, which leaves out {listing(outside)}")

    def truth(self, length: int) -> NDArray[np.int8]:
        self.check_length(length)
        truth = np.full(length, self.rest, np.int8)
        for span, kind, _ in sorted(self.stretches, key=lambda stretch: stretch[1] == Truth.LESION):
            truth[span.start : span.stop] = kind
        return truth


@dataclass(frozen=True)
class Examinations:
    name: str
    items: list[Examination]
    notes: list[str]
    """What was assumed or left out."""


class _Recordings:
    """Finds a recording by its path from the root or, failing that, by its name anywhere below."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.find = functools.cache(self._find)

    @functools.cached_property
    def _by_name(self) -> dict[str, set[Path]]:
        index = defaultdict(set)
        for path in visible_files(self._root):
            if path.suffix.lower() not in TABLE_SUFFIXES:
                for name in (path.parent.name,) if is_image(path) else (path.name, path.stem):
                    index[name.casefold()].add(path.parent if is_image(path) else path)
        return index

    def _find(self, name: str) -> Path | None:
        written = PurePosixPath(name.replace("\\", "/"))
        if (self._root / written).exists():
            return (self._root / written).resolve()
        found = sorted(self._by_name.get(written.name.casefold(), ()))
        closer = [path for path in found if path.parent.name.casefold() == written.parent.name.casefold()]
        if len(found := closer or found) > 1:
            raise HanetError(f"the recording {name!r} could be any of {listing(found)}: narrow it with --root")
        return found[0].resolve() if found else None


def _meanings(labels: Sequence[str], options: LabelOptions, classes: Classes) -> dict[str, tuple[Truth, str]]:
    """What each label is to this model, and the flagged class of a lesion."""
    kinds = label_kinds(options)
    samples = [Sample("", "", None, label, kinds.get(key(label), "other"), None, None) for label in labels]
    chosen = [kind for kind in ("ulcer", "normal") if getattr(options, kind)]
    found = {}
    for sample in LabelledSet("", samples, chosen=chosen).for_classes(classes).samples:  # type: ignore[arg-type]
        truth = {"ulcer": Truth.LESION, "normal": Truth.NORMAL, "other": Truth.OTHER_DISEASE}[sample.kind]
        own = [name for name in sample.classes(classes.names) if name in classes.flagged]
        found[sample.label] = truth if key(sample.label) not in NOTHING else Truth.NORMAL, [*own, classes.lesion][0]
    return found | {"": (Truth.LESION, classes.lesion)}


def _label_column(table: Table, known: set[str], taken: Sequence[int | None]) -> int | None:
    """The one that holds a label which is known, whatever its heading."""
    others = (column for column in range(len(table.header)) if column not in taken)
    found = [column for column in others if any(key(row[column]) in known - {"n"} for row in table.rows)]
    if len(found) > 1:
        names = listing([repr(table.header[column]) for column in found])
        raise HanetError(f"{table.name} has labels in the columns {names}: choose one with --label-column")
    return next(iter(found), None)


def _join(examination: Examination, rows: list[tuple[range, str, str]], single: bool) -> None:
    """Rows with one lesion name are one lesion, and so are single frames of one class that follow each other."""
    named: dict[tuple[str, str], Lesion] = {}
    latest: dict[str, Lesion] = {}
    for span, label, name in sorted(set(rows), key=lambda row: (row[0].start, row[0].stop, *row[1:])):
        before = latest.get(label)
        follows = before if single and before and before.spans[-1].stop == span.start else None
        if lesion := named.get((label, name.casefold())) if name else follows:
            lesion.spans.append(span)
        else:
            examination.lesions.append(lesion := Lesion(name or f"from frame {span.start}", label, [span]))
        named[label, name.casefold()] = latest[label] = lesion


def names_recordings(path: Path, options: LabelOptions) -> bool:
    """Whether a label file is for recordings that are at hand, and not for single images."""
    if path.is_dir():
        return False
    try:
        table = read_table(path, (*FIRST, *FRAME), options.sheet)
    except HanetError:
        return False
    column, find = table.column(_RECORDING, "the recording"), _Recordings(options.root or path.parent).find
    if column is None or table.column(FIRST, "the first frame") is not None:
        return column is not None
    return any(
        (found := find(name)) and found.is_file() and not is_image(found)
        for name in {row[column] for row in table.rows}
    )


def read_examinations(path: Path, classes: Classes, reading: Reading, options: LesionOptions) -> Examinations:
    if reading.sample:
        raise HanetError("labels count a file's frames, and --sample leaves some out")
    given = options.labels
    table = read_table(path, [key(given.file_column)] if given.file_column else _RECORDING, given.sheet)
    recording, spans = (
        table.column(_RECORDING, "--file-column", given.file_column),
        Spans(table, reading, options.times),
    )
    label, case = (
        table.column(_LABEL, "--label-column", given.label_column),
        table.column(_CASE, "--case-column", given.case_column),
    )
    lesion, find = table.column(_LESION, "the lesion"), _Recordings(given.root or path.parent).find
    if label is None:
        label = _label_column(table, {*label_kinds(given), *map(key, classes.names)}, (recording, case))
        lesion = None if lesion == label else lesion
    if nameless := [row.number for row in table.rows if not row[recording]]:
        raise HanetError(f"{table.name} names no recording in rows {listing(nameless)}")
    names = list(dict.fromkeys(row[recording] for row in table.rows))
    if (missing := [name for name in names if not find(name)]) and (missing == names or not options.skip_missing):
        raise HanetError(
            f"{len(missing)} of the {len(names)} recordings of {table.name} are missing: {listing(missing, 3)}. "
            "Name their folder with --root, or leave them out with --skip-missing"
        )
    unlabelled = options.rest == "unlabelled" if options.rest else spans.single and label is not None
    meanings = _meanings(list({row[label] for row in table.rows}), given, classes)
    found: dict[Path, Examination] = {}
    lesion_rows: defaultdict[Path, list[tuple[range, str, str]]] = defaultdict(list)
    others: Counter[str] = Counter()
    for row in table.rows:
        if (where := find(row[recording])) is None:
            continue
        rest, (truth, flagged) = Truth.UNLABELLED if unlabelled else Truth.NORMAL, meanings[row[label]]
        exam = found.setdefault(where, Examination(row[recording], where, row[case].casefold() or str(where), rest))
        if (span := spans.of(row, where)) is None:
            if row[label] and truth != Truth.NORMAL:
                raise HanetError(f"{table.name}, row {row.number}: {row[label]!r} has no first and last frame")
            exam.rest = Truth.NORMAL
            continue
        if truth == Truth.OTHER_DISEASE:
            others[row[label]] += 1
        elif truth == Truth.LESION:
            lesion_rows[where].append((span, flagged, "" if key(row[lesion]) in NOTHING else row[lesion]))
        exam.stretches.append((span, rest if unlabelled and truth == Truth.OTHER_DISEASE else truth, row.number))
    left_out = listing([f"{count} {name!r}" for name, count in others.most_common()], 20)
    if others and not lesion_rows and not unlabelled:
        raise HanetError(f"{table.name} labels no {classes.lesion}; it has {left_out}. Say which count with --ulcer")
    for where, rows in lesion_rows.items():
        _join(found[where], rows, spans.single)
    notes = [
        "Frames that no row names are unlabelled: findings there are not judged. --rest normal changes that."
        if unlabelled
        else "Frames that no row names are taken as normal. --rest unlabelled changes that."
    ]
    if label is None:
        notes.append(f"No column holds labels, so every row with frames counts as {classes.lesion}.")
    if spans.guessed:
        notes.append(f"The rows' beginnings and ends are taken as {'times' if spans.timed else 'frame numbers'}.")
    if others:
        notes.append(f"Rows that this model does not flag count as neither lesion nor normal: {left_out}.")
    if missing:
        notes.append(f"{len(missing)} recordings are missing, and left out: {listing(missing)}.")
    return Examinations(table.name, list(found.values()), notes)
