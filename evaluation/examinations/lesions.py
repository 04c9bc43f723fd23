"""Label files for whole recordings: which frames show which lesion, and what is known of the rest."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...edge import HanetError, Reading
from ...edge.bundle.model import Classes
from ...edge.core.errors import listing
from ..label_rows import LabelOptions
from ..labels import LabelledSet, Sample, chosen_kinds, label_kinds
from ..tables import key
from .rows import LesionOptions, RecordingRows, read_rows
from .spans import NOTHING


class Truth(IntEnum):
    NORMAL = 0
    LESION = 1
    OTHER_DISEASE = 2
    UNLABELLED = 3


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

    def lesion_frames(self, length: int) -> list[int]:
        return [int(frame) for frame in np.flatnonzero(self.truth(length) == Truth.LESION)]


@dataclass(frozen=True)
class Examinations:
    name: str
    items: list[Examination]
    notes: list[str]
    """What was assumed or left out."""


def _meanings(labels: Collection[str], options: LabelOptions, classes: Classes) -> dict[str, tuple[Truth, str]]:
    """What each label is to this model, and the flagged class of a lesion."""
    kinds = label_kinds(options)
    samples = [Sample("", "", None, label, kinds.get(key(label), "other"), None, None) for label in labels]
    found = {}
    for sample in LabelledSet("", samples, chosen=chosen_kinds(options)).for_classes(classes).samples:
        truth = {"lesion": Truth.LESION, "normal": Truth.NORMAL, "other": Truth.OTHER_DISEASE}[sample.kind]
        own = [name for name in sample.classes(classes.names) if name in classes.flagged]
        found[sample.label] = truth if key(sample.label) not in NOTHING else Truth.NORMAL, [*own, classes.lesion][0]
    return found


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


def _is_unlabelled(table: RecordingRows, options: LesionOptions) -> bool:
    """Of the frames that no row names."""
    return options.rest == "unlabelled" if options.rest else table.single and bool(table.label_columns)


def _refuse_conflicts(table: RecordingRows, options: LabelOptions) -> None:
    kinds = label_kinds(options)
    for labels, number in {row.labels: row.number for row in reversed(table.rows)}.items():
        if len({kinds.get(key(label)) == "normal" for label in labels}) > 1:
            raise HanetError(f"{table.name}, row {number} has conflicting labels: {' and '.join(labels)}")


def examinations_of(table: RecordingRows, classes: Classes, options: LesionOptions) -> tuple[list[Examination], str]:
    """The table's recordings, and a list of the labels that are neither lesion nor normal to this model."""
    _refuse_conflicts(table, options.labels)
    unlabelled = _is_unlabelled(table, options)
    rest = Truth.UNLABELLED if unlabelled else Truth.NORMAL
    meanings = _meanings({label for row in table.rows for label in row.labels}, options.labels, classes)
    without_label = (rest, "") if table.label_columns else (Truth.LESION, classes.lesion)
    found: dict[Path, Examination] = {}
    lesion_rows: defaultdict[Path, list[tuple[range, str, str]]] = defaultdict(list)
    others: Counter[str] = Counter()
    for row in table.rows:
        exam = found.setdefault(row.path, Examination(row.name, row.path, row.case.casefold() or str(row.path), rest))
        shown = [meanings[label] for label in row.labels] or [without_label]
        flagged = [name for truth, name in shown if truth == Truth.LESION]
        truth = Truth.LESION if flagged else max(truth for truth, _ in shown)
        if row.span is None:
            if row.labels and truth != Truth.NORMAL:
                label = " + ".join(row.labels)
                raise HanetError(f"{table.name}, row {row.number}: {label!r} has no first and last frame")
            exam.rest = Truth.NORMAL
            continue
        if truth == Truth.OTHER_DISEASE:
            others[" + ".join(row.labels)] += 1
        for name in flagged:
            lesion_rows[row.path].append((row.span, name, row.lesion))
        exam.stretches.append((row.span, rest if unlabelled and truth == Truth.OTHER_DISEASE else truth, row.number))
    for where, rows in lesion_rows.items():
        _join(found[where], rows, table.single)
    return list(found.values()), listing([f"{count} {name!r}" for name, count in others.most_common()], 20)


def read_examinations(path: Path, classes: Classes, reading: Reading, options: LesionOptions) -> Examinations:
    table = read_rows(path, classes, reading, options)
    if table.blank and not options.rest:
        raise HanetError(
            f"{table.name} has no label in rows {listing(table.blank)}: fill them in, or say what they are with "
            "--rest normal or --rest unlabelled"
        )
    exams, left_out = examinations_of(table, classes, options)
    unlabelled = _is_unlabelled(table, options)
    truths = {truth for exam in exams for _, truth, _ in exam.stretches}
    if left_out and Truth.LESION not in truths and not (unlabelled and Truth.NORMAL in truths):
        raise HanetError(
            f"{table.name} labels no {classes.lesion}; under {table.label_columns!r} it has {left_out}. "
            "Say which count with --ulcer and --normal"
        )
    notes = [
        "Frames that no row names are unlabelled: findings there are not judged. --rest normal changes that."
        if unlabelled
        else "Frames that no row names are taken as normal. --rest unlabelled changes that.",
        *table.notes,
    ]
    if not table.label_columns:
        notes.append(f"No column holds labels, so every row with frames counts as {classes.lesion}.")
    if left_out:
        notes.append(f"Rows that this model does not flag count as neither lesion nor normal: {left_out}.")
    if missing := list(dict.fromkeys(table.missing)):
        notes.append(f"{len(missing)} recordings are missing, and left out: {listing(missing)}.")
    return Examinations(table.name, exams, notes)
