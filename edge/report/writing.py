"""The physician's report: one HTML file, with the findings beside it as CSV and JSON."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ..core.clock import clock_was_set, utc_now
from ..core.errors import counted, missing, require
from ..core.files import refuse_existing
from ..core.progress import SILENT, Progress
from ..rendering.pages import render
from ..rendering.pdf import as_pdf, unprintable
from ..rendering.spreadsheets import csv_bytes
from ..study.changes import LandmarkName, Review
from ..study.database import NEIGHBOURS, Study
from ..study.events import explain
from ..study.overview import Overview
from ..study.patient import UNCONFIRMED, joined
from ..study.reading_time import SECONDS_PER_FLAG, clock_time, duration, manual_seconds
from . import words as report_words
from .files import dicom_folder, earlier_files, replace_files
from .identity import Identity, examined_utc, source_patient
from .illustrations import illustrated
from .joined_studies import StudyPart, join
from .marks import all_findings
from .timeline import timeline
from .transit import Transit

ILLUSTRATED, ILLUSTRATED_IN_PRINT = 300, 100
"""The findings that get a heat map and neighbours. The others get a small key frame, or the file would open slowly."""
GAPS_LISTED = 200
UNSET_CLOCK = "this machine's clock was not set, so the study's dates and the length of any pause may be wrong"
SCREEN_FAULT = "the screen had a fault, so frames that it skipped may show lesions"
UNTIMED_BREAK = "a break is of unknown length, so the times after it are too early"
UNTIMED_GAP = "a gap is of unknown length, so the times after it may be too early"
_COLUMNS = (
    *("study", "id", "first_time_s", "last_time_s", "first_index", "last_index", "flags", "peak_score", "peak_index"),
    *("peak_name", "mark", "note", "marked_utc", "warnings", "label", "place", "reviewer", "origin", "part"),
)
DicomFiles: TypeAlias = Callable[[Sequence[Study], Identity, dict[str, Any], Path], Mapping[Path, bytes]]


def study_state(recording: bool, overview: Overview) -> Literal["recording", "interrupted", "finished"]:
    if recording:
        return "recording"
    summary = overview.runs[-1].summary if overview.runs else None
    return "finished" if summary and summary.ended != "interrupted" else "interrupted"


def study_warnings(overview: Overview) -> list[str]:
    warnings = [warning for run in overview.runs for warning in run.start.warnings]
    for run in overview.runs:
        warnings += [f"from frame {run.first_index}, {change}" for change in run.start.changes]
    if any(fault.kind == "screen" for fault in overview.other_faults):
        warnings.append(SCREEN_FAULT)
    if not all(clock_was_set(run.began) for run in overview.runs):
        warnings.append(UNSET_CLOCK)
    return list(dict.fromkeys(warnings))


def _reviewed(parts: Sequence[StudyPart]) -> dict[str, Any]:
    """The findings, and what the reader made of them, with their times from the examination's start."""
    landmarks: dict[LandmarkName, dict[str, Any]] = {}
    findings: list[dict[str, Any]] = []
    history, conclusions = [], []
    for number, part in enumerate(parts, 1):
        review = Review.read(part.study)
        history += [change.model_dump() | {"utc": utc, "part": number} for change, utc in review.history]
        if review.conclusion and (text := review.conclusion[0].value.strip()):
            written, utc = review.conclusion
            conclusions.append({"text": text, "reviewer": written.reviewer, "utc": utc, "part": number})
        for name, index in sorted(review.landmarks.items(), key=lambda landmark: landmark[1]):
            if frame := part.overview.frames.frame(index):
                landmarks.setdefault(name, {"index": index, "time_s": frame["time_s"] + part.from_s, "part": number})
        for each in all_findings(part.overview, review):
            times = {name: each[name] + part.from_s for name in ("first_time_s", "last_time_s")}
            findings.append(
                each | times | {"part": number, "peak_name": part.overview.flagged_names.get(each["peak_index"])}
            )
    transit = Transit({name: at["time_s"] for name, at in landmarks.items()})
    spanned = sorted(at["part"] for at in landmarks.values()) or [0]
    timed = all(part.break_s is not None for part in parts[spanned[0] : spanned[-1]])
    for finding in findings:
        place = transit.place(finding["first_time_s"])
        finding["place"] = place if timed else place and place.partition(",")[0]  # Without its share of the transit.
    return {
        "conclusions": conclusions,
        "caecum_reached": "caecal" in landmarks or None,
        "landmarks": landmarks,
        "landmarks_disordered": transit.disordered,
        "transit_s": transit.durations if timed else {},
        "history": history,
        "findings": findings,
    }


def describe(study: Study, overview: Overview, parts: Sequence[StudyPart] = ()) -> dict[str, Any]:
    """All that a report says, but for its pictures. With no `parts`, it is of this study alone."""
    parts = parts or [StudyPart(study, overview)]
    first, patient = parts[0].study, study.patient()
    frames, state = overview.counts.total(), study_state(any(part.study.is_recording() for part in parts), overview)
    unscored = frames - overview.counts["scored"] - overview.counts["skipped"]
    unvouched = unscored + len(overview.unfamiliar_times)
    warnings = [] if patient.confirmed else [UNCONFIRMED]
    warnings += [warning for part in parts for warning in study_warnings(part.overview)]
    if any(part.break_s is None for part in parts):
        warnings.append(UNTIMED_BREAK)
    if any(not gap.length_known and gap.kind != "break" and gap.from_s < overview.end_s for gap in overview.gaps):
        warnings.append(UNTIMED_GAP)
    return {
        "study": study.id,
        "title": patient.title,
        "bed": patient.bed,
        "patient_confirmed": patient.confirmed,
        "created": first.created,
        "examined": examined_utc(first),
        "parts": [
            {"study": part.study.id, "folder": part.study.path.parent.resolve().name, "from_s": part.from_s}
            for part in parts
        ],
        "state": state,
        "complete": state == "finished" and overview.complete,
        "warnings": list(dict.fromkeys(warnings)),
        "duration_s": overview.end_s,
        "frames": frames,
        "counts": dict(overview.counts),
        "unscored": unscored,
        "flagged": overview.flagged,
        "unfamiliar": dict(overview.unfamiliar.most_common()),
        "unfamiliar_unflagged": len(overview.unfamiliar_times),
        "unexamined_share": overview.outside_mask,
        "unreadable_files": overview.unreadable_names,
        "budgets_reached": [budget for part in parts for budget in part.study.budgets_reached()],
        "gaps": [asdict(gap) for gap in sorted(overview.gaps, key=lambda gap: gap.from_s)],
        "unexamined_s": overview.unexamined_s,
        "faults": [asdict(fault) for fault in sorted(overview.other_faults, key=lambda fault: fault.from_s)],
        "reading_s": {
            "findings": SECONDS_PER_FLAG * sum(len(part.overview.findings) for part in parts)
            + manual_seconds(unvouched),
            "flags": SECONDS_PER_FLAG * overview.flagged + manual_seconds(unvouched),
            "everything": manual_seconds(frames),
        },
        "runs": [
            {"began": run.began, "start": run.start.model_dump(), "summary": run.summary and run.summary.model_dump()}
            for run in overview.runs
        ],
        **_reviewed(parts),
    }


def _css_text(text: str) -> str:
    return "".join(letter if letter.isascii() and letter.isalnum() else f"\\{ord(letter):06x}" for letter in text)


def _page_values(facts: dict[str, Any], overview: Overview, patient: Identity | None) -> dict[str, Any]:
    day = facts["created"][:10] if clock_was_set(facts["created"]) else None
    named = report_words.patient_in_words(
        {name: (patient or {}).get(name, "") for name in ("PatientName", "PatientID")}
    )
    heading = f"{(facts['title'] or named or facts['parts'][0]['folder'])[:80]}, {day or 'date unknown'}"
    return facts | {
        "patient": patient,
        "screen_failed": SCREEN_FAULT in facts["warnings"],
        "timeline_style": (files(__package__) / "templates" / "timeline.css").read_text(),
        "heading": _css_text(heading if facts["patient_confirmed"] else f"PATIENT NOT CONFIRMED: {heading}"),
        "day": day,
        "written": utc_now(),
        "timeline": timeline(overview, 0, overview.end_s),
        "limits": {"gaps": GAPS_LISTED, "neighbours": NEIGHBOURS},
        "clock_time": clock_time,
        "duration": duration,
        "counted": counted,
        "words": report_words,
        "explained": [explain(warning) for warning in facts["warnings"]],
    }


def _table(facts: dict[str, Any]) -> bytes:
    warnings = facts["warnings"] if facts["complete"] else [*facts["warnings"], "incomplete"]
    if unfamiliar := facts["unfamiliar_unflagged"]:
        warnings = [*warnings, counted(unfamiliar, "unfamiliar frame")]
    context = {"study": facts["title"], "warnings": "; ".join(warnings)}
    return csv_bytes(_COLUMNS, (finding | context for finding in facts["findings"]))


def _pdf_path(page: Path, asked: bool | Path | None, earlier: set[Path]) -> Path | None:
    before = min((path for path in earlier if path.suffix.lower() == ".pdf"), default=None)
    if not asked:
        return before if asked is None and not missing("pdf") else None
    require("pdf")
    path = asked if isinstance(asked, Path) else before or page.with_suffix(".pdf")
    if path not in earlier:
        refuse_existing(path)
    return path


def write_report(
    study: Study,
    page: Path,
    order: str = "score",
    *,
    confirmed_only: bool = False,
    pdf: bool | Path | None = None,
    identity: Identity | None = None,
    dicom: DicomFiles | None = None,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Write the page, and the CSV, JSON and perhaps PDF and DICOM of the same name.

    By default there is a PDF if the report that this replaces had one. Returns what the JSON holds, with the `pdf`'s
    path if there is one, and the earlier files that were `removed`.
    """
    studies = joined(study)
    earlier = earlier_files(page, studies, ",".join(_COLUMNS[:4]).encode())
    pdf_path = _pdf_path(page, pdf, earlier)
    parts, overview = join(studies)
    facts = describe(study, overview, parts)
    marks = Counter(finding["mark"] or "unreviewed" for finding in facts["findings"])
    facts["marks"] = {mark: marks[mark] for mark in ("confirmed", "dismissed", "unreviewed")}
    if confirmed_only:
        facts |= {"findings": [each for each in facts["findings"] if each["mark"] == "confirmed"], "history": []}
    findings = illustrated(studies, facts["findings"], ILLUSTRATED, ILLUSTRATED_IN_PRINT if pdf_path else 0, progress)
    if order == "time":
        findings.sort(key=lambda finding: finding["time_rank"])
    from_dicom = not identity and any(run.start.dicom for run in overview.runs)
    # A study's folder may be handed on as one that names nobody.
    withheld = from_dicom and any(page.resolve().is_relative_to(each.path.resolve().parent) for each in studies)
    patient = source_patient(studies) if from_dicom and not withheld else identity or {}
    values = _page_values(facts, overview, patient) | {"findings": findings, "order": order, "withheld": withheld}
    rendered = partial(render, "hanet.edge.report", "report.html", **values, confirmed_only=confirmed_only)
    contents = {page: rendered(printed=False, unprintable=None), page.with_suffix(".csv"): _table(facts)}
    facts["pdf_sha256"] = facts["pdf_warning"] = None
    if pdf_path:
        facts["pdf_warning"] = unprintable(contents[page])
        contents[pdf_path] = as_pdf(rendered(printed=True, unprintable=facts["pdf_warning"]), progress)
        facts["pdf_sha256"] = hashlib.sha256(contents[pdf_path]).hexdigest()
    if identity and dicom:
        contents |= dicom(studies, identity, facts, folder := dicom_folder(page))
        facts["dicom_files"] = [path.name for path in contents if path.parent == folder]
    contents[page.with_suffix(".json")] = json.dumps(facts, indent=1).encode()
    replace_files(page, earlier, contents)
    removed = sorted(map(str, earlier - set(contents)))
    return facts | {"removed": removed} | ({"pdf": str(pdf_path)} if pdf_path else {})
