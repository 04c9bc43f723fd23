"""`hanet report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..edge import HanetError, Study
from ..edge.bedside.report import write_report
from ..edge.bedside.report_files import dicom_folder
from ..edge.core.errors import counted
from ..edge.study.reading_time import duration
from .bedside import StudyPath
from .command import command
from .hospital import HospitalOption
from .terminal import Terminal


@command("hanet report study --sort time")
def report(
    terminal: Terminal,
    study: StudyPath,
    hospital: HospitalOption,
    out: Annotated[Path | None, Option(help="An .html file or a folder; by default STUDY/report.html.")] = None,
    sort: Annotated[str, Option(help="The order of the findings when it opens: score or time.")] = "score",
    confirmed_only: Annotated[bool, Option("--confirmed-only", help="Leave out the other findings.")] = False,
    pdf: Annotated[bool, Option("--pdf", help="Also write it as a PDF.")] = False,
) -> None:
    """Write the physician's report as one HTML file, and its findings as CSV and JSON beside it."""
    if sort.lower() not in ("score", "time"):
        raise HanetError(f"--sort is {sort!r}; expected score or time")
    html = out if out and out.suffix.lower() in (".html", ".htm") else (out or study) / "report.html"
    twins = {kind: html.with_suffix(f".{kind}") for kind in ("csv", "json", *(["pdf"] if pdf else []))}
    opened = Study(study)
    identity = hospital.identity(opened)
    facts = write_report(opened, html, sort.lower(), confirmed_only=confirmed_only, pdf=pdf, identity=identity)
    terminal.warn(facts["warnings"] + facts["budgets_reached"])
    if not facts["complete"]:
        terminal.say(
            f"INCOMPLETE: the study is {facts['state']}, with {counted(len(facts['gaps']), 'gap')} on record.", "yellow"
        )
    findings = counted(sum(facts["marks"].values()), "finding")
    terminal.say(
        f"The study has {findings} in {counted(facts['frames'], 'frame')}. Reading "
        f"the findings takes about {duration(facts['reading_s']['findings'])}, and reading every frame about "
        f"{duration(facts['reading_s']['everything'])}.\nReport: {html}" + (f" and {twins['pdf']}" if pdf else "")
    )
    files = [dicom_folder(html) / name for name in facts.get("dicom_files", [])]
    sent = hospital.deliver(terminal, files) if files else {}
    terminal.result({"html": str(html), **{kind: str(path) for kind, path in twins.items()}, **sent, **facts})
