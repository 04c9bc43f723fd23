"""`hanet report`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from ..edge import HanetError, Study
from ..edge.core.errors import counted, listing
from ..edge.hospital.dicom_report import dicom_files
from ..edge.report.files import dicom_folder
from ..edge.report.words import incomplete_in_words
from ..edge.report.writing import write_report
from ..edge.study.reading_time import duration
from .bedside import StudyPath
from .command import command
from .hospital import HospitalOption
from .terminal import Terminal


def _destination(out: Path) -> tuple[Path, Path | None]:
    """The page, and the PDF if that is what `out` names."""
    if (kind := out.suffix.lower()) in (".html", ".htm"):
        return out, None
    if kind == ".pdf":
        return out.with_suffix(".html"), out
    if re.fullmatch(r"\.[a-z]{2,4}", kind) and not out.is_dir():
        raise HanetError(
            f"--out names a {out.suffix} file; expected an .html or .pdf file, or a folder. The CSV and the JSON are "
            f"written beside it. If {out.name} is meant as a folder, make it first"
        )
    return out / "report.html", None


@command("hanet report study --sort time")
def report(
    terminal: Terminal,
    study: StudyPath,
    hospital: HospitalOption,
    out: Annotated[
        Path | None, Option(help="An .html or .pdf file, or a folder; by default STUDY/report.html.")
    ] = None,
    sort: Annotated[str, Option(help="The order of the findings when it opens: score or time.")] = "score",
    confirmed_only: Annotated[bool, Option("--confirmed-only", help="Leave out the other findings.")] = False,
    pdf: Annotated[
        bool | None, Option("--pdf/--no-pdf", help="Also write it as a PDF; by default if the last report had one.")
    ] = None,
) -> None:
    """Write the physician's report. It is one HTML file, with its findings as CSV and JSON beside it."""
    if sort.lower() not in ("score", "time"):
        raise HanetError(f"--sort is {sort!r}; expected score or time")
    html, named_pdf = _destination(out) if out else (study / "report.html", None)
    if named_pdf and pdf is False:
        raise HanetError(f"--out names the PDF {named_pdf.name}, but --no-pdf asks for none")
    twins = {kind: str(html.with_suffix(f".{kind}")) for kind in ("csv", "json")}
    opened = Study(study)
    facts = write_report(
        opened,
        html,
        sort.lower(),
        confirmed_only=confirmed_only,
        pdf=named_pdf or pdf,
        identity=hospital.identity(opened),
        dicom=dicom_files,
        progress=terminal,
    )
    terminal.warn(filter(None, [*facts["warnings"], *facts["budgets_reached"], facts["pdf_warning"]]))
    if not facts["complete"]:
        terminal.say(incomplete_in_words(facts), "yellow")
    if removed := facts["removed"]:
        named = listing(sorted(removed, key=lambda path: path.endswith(".dcm")), 3)
        terminal.say(f"Removed, as part of the earlier report that was not asked for again: {named}", "yellow")
    findings = counted(sum(facts["marks"].values()), "finding")
    terminal.say(
        f"The study has {findings} in {counted(facts['frames'], 'frame')}. Reading "
        f"the findings takes about {duration(facts['reading_s']['findings'])}, and reading every frame about "
        f"{duration(facts['reading_s']['everything'])}.\nReport: {html}"
        + (f" and {facts['pdf']}" if "pdf" in facts else "")
    )
    files = [dicom_folder(html) / name for name in facts.get("dicom_files", [])]
    sent = hospital.deliver(terminal, files) if files else {}
    terminal.result({"html": str(html), **twins, **sent, **facts})
