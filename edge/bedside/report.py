"""The physician's report: one HTML file, with the findings beside it as CSV and JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from ..core.errors import counted
from ..core.files import refuse_foreign, write_atomically
from ..rendering.pages import render
from ..rendering.spreadsheets import csv_bytes
from ..study.database import NEIGHBOURS, Study
from ..study.events import explain
from ..study.overview import Overview
from ..study.reading_time import SECONDS_PER_FLAG, clock_time, duration, manual_seconds
from .marks import marked
from .pictures import decode_jpeg, heat_overlay, shrunk
from .timeline import timeline

ILLUSTRATED = 300
"""The findings that get a heat map and neighbours. The others get a small key frame, or the file would open slowly."""
GAPS_LISTED = 200
_COLUMNS = (
    *("study", "id", "first_time_s", "last_time_s", "first_index", "last_index", "flags", "peak_score", "peak_index"),
    *("peak_name", "mark", "note", "marked_utc", "warnings", "label"),
)


def study_state(study: Study, overview: Overview) -> Literal["recording", "interrupted", "finished"]:
    if study.is_recording():
        return "recording"
    summary = overview.runs[-1].summary if overview.runs else None
    return "finished" if summary and summary.ended != "interrupted" else "interrupted"


def study_warnings(overview: Overview) -> list[str]:
    warnings = [warning for run in overview.runs for warning in run.start.warnings]
    for run in overview.runs:
        warnings += [f"from frame {run.first_index}, {change}" for change in run.start.changes]
    return list(dict.fromkeys(warnings))


def describe(study: Study, overview: Overview) -> dict[str, Any]:
    """All that the report says, but for its pictures."""
    marks = study.marks()
    frames, state = overview.counts.total(), study_state(study, overview)
    unscored = frames - overview.counts["scored"] - overview.counts["skipped"]
    unvouched = unscored + len(overview.unfamiliar_times)
    shares = [run.summary.unexamined_share or 0 for run in overview.runs if run.summary]
    return {
        "study": study.id,
        "title": study.title,
        "created": study.created,
        "state": state,
        "complete": state == "finished" and overview.complete,
        "warnings": study_warnings(overview),
        "duration_s": overview.end_s,
        "frames": frames,
        "counts": dict(overview.counts),
        "unscored": unscored,
        "flagged": overview.flagged,
        "unfamiliar": dict(overview.unfamiliar.most_common()),
        "unfamiliar_unflagged": len(overview.unfamiliar_times),
        "unexamined_share": max(shares, default=None),
        "gaps": [asdict(gap) for gap in sorted(overview.gaps, key=lambda gap: gap.from_s)],
        "reading_s": {
            "findings": SECONDS_PER_FLAG * len(overview.findings) + manual_seconds(unvouched),
            "flags": SECONDS_PER_FLAG * overview.flagged + manual_seconds(unvouched),
            "everything": manual_seconds(frames),
        },
        "runs": [
            {"began": run.began, "start": run.start.model_dump(), "summary": run.summary and run.summary.model_dump()}
            for run in overview.runs
        ],
        "findings": [
            marked(overview, number, marks.get(number)) | {"peak_name": overview.flagged_names.get(finding.peak_index)}
            for number, finding in overview.findings.items()
        ],
    }


def _illustrated(study: Study, findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The findings with their pictures and their rank by score."""
    by_score = sorted(findings, key=lambda finding: -finding["peak_score"])
    shown: dict[int, dict[str, Any]] = {
        f["id"]: f | {"rank": rank, "key": None, "full": False, "around": {}} for rank, f in enumerate(by_score)
    }
    deserving = sorted(by_score, key=lambda f: ("confirmed", None, "dismissed").index(f["mark"]))
    full = {finding["id"] for finding in deserving[:ILLUSTRATED]}
    for number, index, jpeg, cam in study.key_frames(list(shown)):
        frame = decode_jpeg(jpeg)
        if number in full:
            shown[number] |= {"key": shrunk(frame, 360, 80), "heat": heat_overlay(cam, frame), "full": True}
            shown[number]["around"] = study.neighbours(index)
        else:
            shown[number]["key"] = shrunk(frame, 80, 60)
    return list(shown.values())


def write_report(study: Study, page: Path, order: str = "score") -> dict[str, Any]:
    """Write the page, and the CSV and JSON of the same name. Returns what the JSON holds."""
    refuse_foreign(page, b"<title>Capsule study", "report")
    refuse_foreign(page.with_suffix(".csv"), ",".join(_COLUMNS[:4]).encode(), "report")
    refuse_foreign(page.with_suffix(".json"), b'{\n "study": ', "report")
    overview = Overview.read(study)
    facts = describe(study, overview)
    findings = _illustrated(study, facts["findings"])
    if order == "time":
        findings.sort(key=lambda finding: finding["id"])
    html = render(
        "hanet.edge.bedside",
        "report.html",
        **facts | {"findings": findings},
        order=order,
        timeline=timeline(overview, 0, overview.end_s),
        limits={"illustrated": ILLUSTRATED, "gaps": GAPS_LISTED, "neighbours": NEIGHBOURS},
        clock_time=clock_time,
        duration=duration,
        counted=counted,
        explained=map(explain, facts["warnings"]),
    )
    warnings = facts["warnings"] if facts["complete"] else [*facts["warnings"], "incomplete"]
    if unfamiliar := facts["unfamiliar_unflagged"]:
        warnings = [*warnings, counted(unfamiliar, "unfamiliar frame")]
    context = {"study": study.title, "warnings": "; ".join(warnings)}
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, html)
    write_atomically(page.with_suffix(".csv"), csv_bytes(_COLUMNS, (f | context for f in facts["findings"])))
    write_atomically(page.with_suffix(".json"), json.dumps(facts, indent=1).encode())
    return facts
