"""What a reviewer's marks mean, and their export as a labelled set."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import HanetError
from ..core.files import staged_folder
from ..rendering.spreadsheets import csv_bytes
from ..sources import SYNTHETIC_RECORDING
from ..study.changes import ADDED, Review
from ..study.database import Study
from ..study.overview import Overview


def _added(overview: Overview, number: int, review: Review) -> dict[str, Any]:
    index, change = number - ADDED, review.latest.get(("added", number - ADDED))
    frame = overview.frames.frame(index) or {"time_s": 0.0, "score": None}
    return {
        "id": number,
        "state": "closed" if change and change.value else "removed",
        **dict.fromkeys(("first_index", "last_index", "peak_index"), index),
        **dict.fromkeys(("first_time_s", "last_time_s"), frame["time_s"]),
        "flags": 0,
        "peak_score": frame["score"] or 0.0,
        "label": (change and change.value) or "",
    }


def marked(overview: Overview, number: int, review: Review) -> dict[str, Any]:
    """A finding with its mark. That lapses if the finding then gets a flag, since nobody has looked at that frame."""
    mark, lapsed = review.marks.get(number), False
    finding = (
        _added(overview, number, review) if number >= ADDED else overview.findings[number].model_dump(exclude={"type"})
    )
    if mark and mark.decision and number < ADDED:
        if mark.last_index is None:
            grew = mark.utc < overview.last_flag_utc[number]
        else:
            grew = mark.last_index < finding["last_index"]
        lapsed = grew or mark.frame_index != finding["peak_index"]
    return finding | {
        "added": number >= ADDED,
        "mark": mark.decision if mark and not lapsed else None,
        "mark_lapsed": lapsed,
        "dismissal_lapsed": lapsed and mark is not None and mark.decision == "dismissed",
        "note": mark.note if mark else "",
        "marked_utc": mark.utc if mark else None,
        "reviewer": review.reviewer(number),
    }


def all_findings(overview: Overview, review: Review) -> list[dict[str, Any]]:
    """The model's, and then those that a reader has added."""
    added = sorted(ADDED + index for index, label in review.added().items() if label)
    return [marked(overview, number, review) for number in (*overview.findings, *added)]


def export_marks(studies: Sequence[Study], out: Path) -> dict[str, Any]:
    """Write the frames that were marked or added, and `labels.csv`. Each study is one case, named by a hash."""
    rows, left_out, synthetic = {}, 0, False
    with staged_folder(out) as folder:
        for study in {study.id: study for study in studies}.values():
            review, overview = Review.read(study), Overview.read(study)
            made_up = any(SYNTHETIC_RECORDING in run.start.warnings for run in overview.runs)
            synthetic |= made_up
            for finding in all_findings(overview, review):
                if not (mark := review.marks.get(finding["id"])) or not mark.decision:
                    continue
                if not (picture := study.picture(mark.frame_index)):
                    left_out += 1
                    continue
                (folder / (name := f"study-{study.id}-frame-{mark.frame_index:06}.jpg")).write_bytes(picture[0])
                label = finding["label"] if mark.decision == "confirmed" else "normal"
                rows[name] = {"file": name, "label": label, "case": f"{'synthetic' if made_up else 'study'}-{study.id}"}
        if not rows:
            raise HanetError("no key frame has been confirmed or dismissed: mark the findings with `hanet review`")
        (folder / "labels.csv").write_bytes(csv_bytes(["file", "label", "case"], rows.values()))
    counts = Counter(row["label"] for row in rows.values())
    return {
        "labels": str(out / "labels.csv"),
        "counts": {"ulcer": 0, "normal": 0, **counts},
        "left_out": left_out,
        "synthetic": synthetic,
    }
