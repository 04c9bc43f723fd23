"""The physician's report: one HTML file, with the findings beside it as CSV and JSON."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from ..core.clock import utc_now
from ..core.errors import counted, require
from ..core.files import refuse_existing, refuse_foreign, sha256_file, write_atomically
from ..rendering.pages import as_pdf, render
from ..rendering.spreadsheets import csv_bytes
from ..study.changes import Review
from ..study.database import NEIGHBOURS, Study
from ..study.events import explain
from ..study.key_frames import THUMBNAIL
from ..study.overview import Overview
from ..study.reading_time import SECONDS_PER_FLAG, clock_time, duration, manual_seconds
from .marks import all_findings
from .pictures import decode_jpeg, heat_overlay, shrunk
from .timeline import timeline
from .transit import Transit

ILLUSTRATED = 300
"""The findings that get a heat map and neighbours. The others get a small key frame, or the file would open slowly."""
GAPS_LISTED = 200
SCREEN_FAULT = "the screen had a fault, so frames that it skipped may show lesions"
_COLUMNS = (
    *("study", "id", "first_time_s", "last_time_s", "first_index", "last_index", "flags", "peak_score", "peak_index"),
    *("peak_name", "mark", "note", "marked_utc", "warnings", "label", "place", "reviewer", "added"),
)


def study_state(recording: bool, overview: Overview) -> Literal["recording", "interrupted", "finished"]:
    if recording:
        return "recording"
    summary = overview.runs[-1].summary if overview.runs else None
    return "finished" if summary and summary.ended != "interrupted" else "interrupted"


def study_warnings(overview: Overview) -> list[str]:
    warnings = [warning for run in overview.runs for warning in run.start.warnings]
    for run in overview.runs:
        warnings += [f"from frame {run.first_index}, {change}" for change in run.start.changes]
    if any(gap.kind == "screen" for gap in overview.gaps):
        warnings.append(SCREEN_FAULT)
    return list(dict.fromkeys(warnings))


def describe(study: Study, overview: Overview) -> dict[str, Any]:
    """All that the report says, but for its pictures."""
    review = Review.read(study)
    landmarks = {name: frame for name, at in review.landmarks().items() if (frame := overview.frames.frame(at))}
    transit = Transit({name: frame["time_s"] for name, frame in landmarks.items()})
    frames, state = overview.counts.total(), study_state(study.is_recording(), overview)
    unscored = frames - overview.counts["scored"] - overview.counts["skipped"]
    unvouched = unscored + len(overview.unfamiliar_times)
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
        "unexamined_share": overview.outside_mask,
        "unreadable_files": overview.unreadable_names,
        "budgets_reached": study.budgets_reached(),
        "landmarks": {name: {"index": frame["index"], "time_s": frame["time_s"]} for name, frame in landmarks.items()},
        "landmarks_disordered": transit.disordered,
        "transit_s": transit.durations,
        "history": [change.model_dump() | {"utc": utc} for change, utc in review.history],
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
            each
            | {
                "peak_name": overview.flagged_names.get(each["peak_index"]),
                "place": transit.place(each["first_time_s"]),
            }
            for each in all_findings(overview, review)
        ],
    }


def _illustrated(study: Study, findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The findings by score, with their pictures."""
    by_score = sorted(findings, key=lambda finding: -finding["peak_score"])
    deserving = sorted(by_score, key=lambda f: ("confirmed", None, "dismissed").index(f["mark"]))
    full = {finding["id"] for finding in deserving[:ILLUSTRATED]}
    shown: list[dict[str, Any]] = [
        f | {"rank": rank, "key": None, "full": False, "around": {}, "heat": b""} for rank, f in enumerate(by_score)
    ]
    for finding in shown:
        if not (stored := study.picture(finding["peak_index"])):
            continue
        frame, cam = decode_jpeg(stored[0]), stored[1]
        if finding["id"] in full or finding["mark"] == "confirmed":
            around = study.neighbours(finding["peak_index"]).items()
            finding["around"] = {step: shrunk(decode_jpeg(jpeg), THUMBNAIL, 75) for step, jpeg in around}
            finding["key"], finding["full"] = shrunk(frame, 480 if finding["mark"] == "confirmed" else 360, 80), True
            finding["heat"] = b"" if cam is None else heat_overlay(cam, frame)
        else:
            finding["key"] = shrunk(frame, 80, 60)
    return shown


def _css_text(text: str) -> str:
    return "".join(letter if letter.isascii() and letter.isalnum() else f"\\{ord(letter):06x}" for letter in text)


def _own_pdf(page: Path) -> Path | None:
    """The PDF beside the page, if it is the one that an earlier report wrote."""
    pdf, facts = page.with_suffix(".pdf"), page.with_suffix(".json")
    return pdf if pdf.is_file() and facts.is_file() and sha256_file(pdf).encode() in facts.read_bytes() else None


def write_report(
    study: Study, page: Path, order: str = "score", *, confirmed_only: bool = False, pdf: bool = False
) -> dict[str, Any]:
    """Write the page, and the CSV, JSON and perhaps PDF of the same name. Returns what the JSON holds."""
    refuse_foreign(page, b"<title>Capsule study", "report")
    refuse_foreign(page.with_suffix(".csv"), ",".join(_COLUMNS[:4]).encode(), "report")
    refuse_foreign(page.with_suffix(".json"), b'{\n "study": ', "report")
    earlier_pdf = _own_pdf(page)
    if pdf:
        require("pdf")
        if not earlier_pdf:
            refuse_existing(page.with_suffix(".pdf"))
    overview = Overview.read(study)
    facts = describe(study, overview)
    marks = Counter(finding["mark"] or "unreviewed" for finding in facts["findings"])
    facts["marks"] = {mark: marks[mark] for mark in ("confirmed", "dismissed", "unreviewed")}
    if confirmed_only:
        facts |= {"findings": [each for each in facts["findings"] if each["mark"] == "confirmed"], "history": []}
    findings = _illustrated(study, facts["findings"])
    if order == "time":
        findings.sort(key=lambda finding: finding["first_index"])
    html = render(
        "hanet.edge.bedside",
        "report.html",
        **facts | {"findings": findings},
        order=order,
        screen_failed=SCREEN_FAULT in facts["warnings"],
        timeline_style=(files(__package__) / "static" / "timeline.css").read_text(),
        confirmed_only=confirmed_only,
        heading=_css_text(f"{(study.title or study.path.parent.resolve().name)[:80]}, {study.created[:10]}"),
        written=utc_now(),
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
    printed = as_pdf(html) if pdf else None
    facts["pdf_sha256"] = printed and hashlib.sha256(printed).hexdigest()
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, html)
    write_atomically(page.with_suffix(".csv"), csv_bytes(_COLUMNS, (f | context for f in facts["findings"])))
    write_atomically(page.with_suffix(".json"), json.dumps(facts, indent=1).encode())
    if printed:
        write_atomically(page.with_suffix(".pdf"), printed)
    elif earlier_pdf:  # It would show the marks as they were.
        earlier_pdf.unlink()
    return facts
