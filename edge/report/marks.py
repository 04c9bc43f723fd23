"""What a reviewer's marks mean, and their export as a labelled set."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import HanetError
from ..core.files import staged_folder
from ..rendering.spreadsheets import csv_bytes
from ..sources import SYNTHETIC_RECORDING
from ..study.changes import AddedChange, DecisionChange, FindingId, Review
from ..study.database import Study
from ..study.overview import Overview


def marked(overview: Overview, name: FindingId, review: Review) -> dict[str, Any]:
    """A finding with its mark. That lapses if the finding then gets a flag, since nobody has looked at that frame."""
    change, utc = review.marks.get(name, (None, None))
    mark, lapsed = None, False
    if isinstance(change, AddedChange):
        frame = overview.frames.frame(change.subject) or {"time_s": 0.0, "score": None}
        finding = {
            "id": name,
            "state": "closed" if change.value else "removed",
            **dict.fromkeys(("first_index", "last_index", "peak_index"), change.subject),
            **dict.fromkeys(("first_time_s", "last_time_s"), frame["time_s"]),
            "flags": 0,
            "peak_score": frame["score"] or 0.0,
            "label": change.value or "",
        }
        mark = "confirmed" if change.value else None
    else:
        finding = overview.findings[int(name)].model_dump(exclude={"type"})
        if change and (mark := change.value):
            lapsed = change.last_index < finding["last_index"] or change.frame_index != finding["peak_index"]
    return finding | {
        "origin": "reader" if isinstance(change, AddedChange) else "model",
        "mark": None if lapsed else mark,
        "mark_lapsed": lapsed,
        "dismissal_lapsed": lapsed and mark == "dismissed",
        "note": review.notes.get(name, ""),
        "marked_utc": utc,
        "reviewer": change.reviewer if change else "",
    }


def all_findings(overview: Overview, review: Review) -> list[dict[str, Any]]:
    """The model's, and then those that a reader has added."""
    added = {c.subject: name for name, (c, _) in review.marks.items() if isinstance(c, AddedChange) and c.value}
    return [marked(overview, name, review) for name in (*overview.findings, *map(added.__getitem__, sorted(added)))]


def export_marks(studies: Sequence[Study], out: Path) -> dict[str, Any]:
    """Write the frames that were marked or added, and `labels.csv`. Each study is one case, named by a hash."""
    rows, left_out, synthetic = {}, 0, False
    with staged_folder(out) as folder:
        for study in {study.id: study for study in studies}.values():
            review, overview = Review.read(study), Overview.read(study)
            made_up = any(SYNTHETIC_RECORDING in run.start.warnings for run in overview.runs)
            synthetic |= made_up
            findings, at = all_findings(overview, review), defaultdict[int, list[dict[str, Any]]](list)
            for each in (each for each in findings if each["origin"] == "model"):
                for index in range(each["first_index"], each["last_index"] + 1):
                    at[index].append(each)
            for finding in findings:
                change, _ = review.marks.get(finding["id"], (None, None))
                if not (change and change.value):
                    continue
                index = change.frame_index if isinstance(change, DecisionChange) else change.subject
                dismissed = finding["origin"] == "model" and change.value == "dismissed"
                if dismissed and any(each["mark"] != "dismissed" for each in at[index] if each is not finding):
                    continue  # A frame is not normal while another model's finding on it stands.
                if not (picture := study.picture(index)):
                    left_out += 1
                    continue
                (folder / (name := f"study-{study.id}-frame-{index:06}.jpg")).write_bytes(picture[0])
                shown = {f["label"] for f in at[index] if f["mark"] == "confirmed" and f["peak_index"] == index}
                label = "normal" if dismissed else "; ".join(sorted({finding["label"], *shown}))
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
