"""`hanet info`."""

import shlex
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ..edge import HanetError, Study
from ..edge.bundle.folder import CURRENT, MANIFEST
from ..edge.core.errors import counted
from ..edge.report.writing import describe
from ..edge.study.overview import Overview
from ..edge.web.worklist import study_folders
from ..release.history import HISTORY
from ..release.trend import trend
from .bundle_info import Description, describe_bundle, with_history
from .command import command
from .terminal import Terminal


def _study(study: Study, name: str) -> Description:
    facts, left = describe(study, overview := Overview.read(study)), {}
    if facts["state"] == "interrupted":
        left[f"hanet scan BUNDLE SOURCE --out {name} --resume"] = "examine the rest"
    if unmarked := sum(not finding["mark"] for finding in facts["findings"]):
        left[f"hanet review {name}"] = f"confirm or dismiss {counted(unmarked, 'finding')}"
    changes = [*(run.last_heard for run in overview.runs), *(each["utc"] for each in facts["history"])]
    written = report.stat().st_mtime if (report := study.path.with_name("report.html")).exists() else None
    if written is None or any(datetime.fromisoformat(utc).timestamp() > written for utc in changes):
        left[f"hanet report {name}"] = "write the report" if written is None else "bring the report up to date"
    said = [
        f"It is a study, {study.title or 'with no title'}, from {study.created[:10]}.",
        f"It has {counted(len(facts['findings']), 'finding')} in {counted(facts['frames'], 'frame')}.",
        f"It is {facts['state']}, and {'complete' if facts['complete'] else 'INCOMPLETE'}.",
    ]
    releases = list(dict.fromkeys(run["start"]["installed"] for run in facts["runs"] if run["start"]["installed"]))
    said += [f"It was run by the release {' and then '.join(releases)}."] if releases else []
    return Description({"kind": "study", **facts, "releases": releases}, said, left)


def _show_trend(terminal: Terminal, folders: list[str]) -> None:
    months, studies, problems = trend(folders, terminal)
    terminal.say(f"It is a folder of {studies} {'study' if studies == 1 else 'studies'}.")
    rows = [
        [
            each.month or "unknown",
            each.release,
            "\n".join(f"{name} {value:.4g}" for name, value in each.thresholds.items()) or f"{each.threshold:.4g}",
            each.studies,
            "-" if each.flags_per_hour is None else f"{each.flags_per_hour:.0f}",
            "-" if each.unfamiliar_share is None else f"{each.unfamiliar_share:.1%}",
            "-" if each.dismissed_share is None else f"{each.dismissed_share:.0%} of {each.reviewed}",
        ]
        for each in months
    ]
    terminal.table(["month", "release", "threshold", "studies", "flags/h", "unfamiliar", "dismissed"], rows)
    terminal.warn(problems)
    terminal.result({"kind": "studies", "studies": studies, "trend": list(map(asdict, months)), "warnings": problems})


@command("hanet info bundle")
def info(terminal: Terminal, path: Annotated[Path, typer.Argument(metavar="BUNDLE|STUDY|FOLDER")]) -> None:
    """Say what a bundle or a study is, and what is left to do. Of a folder of studies, how each release has fared."""
    if (path / "study.db").exists():
        told = _study(Study(path), shlex.quote(str(path)))
    elif (path / MANIFEST).exists() or (path / CURRENT).is_symlink():
        told = describe_bundle(path)
    elif (path / HISTORY).exists():
        told = with_history(Description({"kind": "releases", "warnings": []}, ["Nothing is installed in it."]), path)
    elif folders := [folder for folder, _ in study_folders(str(path))]:
        _show_trend(terminal, folders)
        return
    else:
        raise HanetError(f"{path} is neither a bundle nor a study: it has no manifest.json, and no study.db is in it")
    terminal.say("\n".join(told.said))
    terminal.warn(told.facts["warnings"])
    terminal.say("\n".join(f"To {why}, run: {line}" for line, why in told.left.items()) or "Nothing is left to do.")
    terminal.result(told.facts | {"left_to_do": list(told.left)})
