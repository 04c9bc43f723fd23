"""Several recordings, each given as one video or image folder, and the frames in them that a table labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..edge import HanetError, Reading, Source
from ..edge.bundle.model import Classes
from ..edge.core.errors import listing
from .examinations.lesions import Examination, Truth, examinations_of
from .examinations.rows import LesionOptions, read_rows
from .examinations.spans import NOTHING
from .label_columns import NO
from .labels import label_kinds
from .tables import key


def open_recordings(paths: Sequence[str | Path]) -> dict[Path, Source]:
    """All are checked before any is read."""
    sources = {Path(path): Source(path) for path in paths}
    if not sources:
        raise HanetError("no recording was given")
    if live := [source.labels[0] for source in sources.values() if source.live]:
        raise HanetError(f"{listing(live)} is a live source, and this command reads recordings")
    if len({path.resolve() for path in sources}) < len(paths):
        raise HanetError("a recording is given twice, so it would be checked against itself")
    return sources


def read_positives(
    path: Path,
    sources: Mapping[Path, Source],
    classes: Classes,
    reading: Reading,
    frame_numbers: str | None = None,
    *,
    ranges: bool = True,
) -> tuple[dict[Path, Examination], list[str]]:
    """Each recording's labels, and warnings. A table with only one label lists positives, whatever it calls them."""
    options = LesionOptions(times="capsule", skip_missing=True, frame_numbers=frame_numbers)
    table = read_rows(path, classes, reading, options, list(sources), ranges=ranges)
    if table.blank:
        raise HanetError(f"{table.name} has no label in rows {listing(table.blank)}: fill them in, or remove the rows")
    normal = {name for name, kind in label_kinds(options.labels).items() if kind == "normal"}
    labels = {frozenset(map(key, labels)) for labels in table.labels}
    if len(labels) == 1 and (only := labels.pop()) and only.isdisjoint({*normal, *NO, *NOTHING}):
        rows = [replace(row, labels=()) if row.span else row for row in table.rows]
        table = replace(table, rows=rows, label_columns="")
    exams, left_out = examinations_of(table, classes, options)
    if not any(exam.lesions for exam in exams):
        has = f". It has {left_out}: of several labels, only a known one counts" if left_out else ""
        raise HanetError(f"{table.name} labels no {classes.lesion} in these recordings{has}")
    warnings = [*table.notes, *([f"rows with other labels are left out: {left_out}"] if left_out else [])]
    if others := list(dict.fromkeys(table.missing)):
        warnings.append(f"{len(table.missing)} labels are for other recordings, and are left out: {listing(others)}")
    by_path = {exam.path: exam for exam in exams}
    found = {each: by_path.get(each.resolve()) or Examination(each.name, each, "", Truth.NORMAL) for each in sources}
    for each, source in sources.items():
        if source.count:
            found[each].check_length(source.count)
    return found, warnings
