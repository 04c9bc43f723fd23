"""What a reviewer's marks mean, and their export as a labelled set."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import HanetError
from ..core.files import staged_folder
from ..rendering.spreadsheets import csv_bytes
from ..sources import SYNTHETIC_RECORDING
from ..study.database import Mark, Study
from ..study.overview import Overview


def marked(overview: Overview, number: int, mark: Mark | None) -> dict[str, Any]:
    """A finding with its mark. That lapses if the finding then gets a flag, since nobody has looked at that frame."""
    finding, lapsed = overview.findings[number], False
    if mark and mark.decision:
        if mark.last_index is None:
            grew = mark.utc < overview.last_flag_utc[number]
        else:
            grew = mark.last_index < finding.last_index
        lapsed = grew or mark.frame_index != finding.peak_index
    return finding.model_dump(exclude={"type"}) | {
        "mark": mark.decision if mark and not lapsed else None,
        "mark_lapsed": lapsed,
        "dismissal_lapsed": lapsed and mark is not None and mark.decision == "dismissed",
        "note": mark.note if mark else "",
        "marked_utc": mark.utc if mark else None,
    }


def export_marks(studies: Sequence[Study], out: Path) -> dict[str, Any]:
    """Write the key frames that were marked, and `labels.csv`. Each study is one case, named by a hash."""
    rows, left_out, synthetic = [], 0, False
    with staged_folder(out) as folder:
        for study in {study.id: study for study in studies}.values():
            marks = {number: mark for number, mark in study.marks().items() if mark.decision}
            overview = Overview.read(study)
            made_up = any(SYNTHETIC_RECORDING in run.start.warnings for run in overview.runs)
            synthetic |= made_up
            left_out += len(marks)
            for number, index, jpeg, _ in study.key_frames(sorted(marks)):
                mark, name = marks[number], f"study-{study.id}-frame-{index:06}.jpg"
                if mark.frame_index == index and mark.decision:
                    (folder / name).write_bytes(jpeg)
                    case = f"{'synthetic' if made_up else 'study'}-{study.id}"
                    label = overview.findings[number].label if mark.decision == "confirmed" else "normal"
                    rows.append({"file": name, "label": label, "case": case})
                    left_out -= 1
        if not rows:
            raise HanetError("no key frame has been confirmed or dismissed: mark the findings with `hanet review`")
        (folder / "labels.csv").write_bytes(csv_bytes(["file", "label", "case"], rows))
    counts = Counter(row["label"] for row in rows)
    return {
        "labels": str(out / "labels.csv"),
        "counts": {"ulcer": 0, "normal": 0, **counts},
        "left_out": left_out,
        "synthetic": synthetic,
    }
