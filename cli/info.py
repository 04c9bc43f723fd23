"""`hanet info`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from ..edge import Bundle, HanetError, Study
from ..edge.bundle.folder import CURRENT
from ..edge.bundle.signature import is_signed
from ..edge.core.errors import counted
from ..edge.inference.engines import candidates
from ..edge.report.writing import describe
from ..edge.study.overview import Overview
from .command import command
from .terminal import Terminal

Described = tuple[dict[str, Any], list[str], dict[str, str]]
"""The facts, their sentences, and the commands that are left to run, each with its purpose."""


def _bundle(bundle: Bundle, name: str) -> Described:
    manifest, left = bundle.manifest, {}
    specs = list(candidates(bundle, next(candidates(bundle)).backend.name))
    engines = {str(spec): spec.standing(bundle.threshold) for spec in specs}
    if not manifest.calibration:
        left[f"hanet calibrate {name} FRAMES"] = "make the INT8 graph"
    if not (manifest.threshold or manifest.untrained):
        left[f"hanet tune {name} DATA"] = "choose the threshold"
    if not ("verified" in engines.values() or manifest.untrained):
        left[f"hanet verify {name} DATA"] = "pass the gate on this machine"
    gated = any(v.screen and manifest.screen and v.screen[0] == manifest.screen.sha256 for v in manifest.verdicts)
    if manifest.screen and not gated:
        left[f"hanet verify {name} DATA"] = "pass the gate with the screen"
    unmeasured = manifest.has_heat_map and not manifest.heat_map_offset
    said = [
        f"It is a bundle of the model {manifest.model_name}, for frames of {manifest.preprocessing.size} pixels.",
        f"Its threshold is {bundle.threshold:.4g}, and it has {'a' if manifest.prefilter else 'no'} prefilter.",
        *([f"It was distilled from {manifest.teacher.name}."] if manifest.teacher else []),
        *(["It has a signature, which a run checks if it is given --trust."] if is_signed(bundle) else []),
        *([f"Its screen is {manifest.screen.name}."] if manifest.screen else []),
        *([f"A flag takes {manifest.threshold.alarm}."] if manifest.threshold and manifest.threshold.alarm else []),
        *([] if manifest.profiles else ["It has no profile, so it calls no frame unfamiliar: `calibrate` makes one."]),
        *(["Its heat maps may lie beside the lesion: `calibrate` or `tune` corrects that."] if unmeasured else []),
        *(f"On this machine, {engine}: {state}." for engine, state in engines.items()),
    ]
    facts = {"kind": "bundle", "model": manifest.model_name, "threshold": bundle.threshold, "engines": engines}
    return facts | {"warnings": manifest.warnings}, said, left


def _study(study: Study, name: str) -> Described:
    facts, left = describe(study, Overview.read(study)), {}
    if facts["state"] == "interrupted":
        left[f"hanet scan BUNDLE SOURCE --out {name} --resume"] = "examine the rest"
    if unmarked := sum(not finding["mark"] for finding in facts["findings"]):
        left[f"hanet review {name}"] = f"confirm or dismiss {counted(unmarked, 'finding')}"
    if not study.path.with_name("report.html").exists():
        left[f"hanet report {name}"] = "write the report"
    said = [
        f"It is a study, {study.title or 'with no title'}, from {study.created[:10]}.",
        f"It has {counted(len(facts['findings']), 'finding')} in {counted(facts['frames'], 'frame')}.",
        f"It is {facts['state']}, and {'complete' if facts['complete'] else 'INCOMPLETE'}.",
    ]
    return {"kind": "study", **facts}, said, left


@command("hanet info bundle")
def info(terminal: Terminal, path: Annotated[Path, typer.Argument(metavar="BUNDLE|STUDY")]) -> None:
    """Say what a bundle or a study is, and what is left to do."""
    is_study, name = (path / "study.db").exists(), shlex.quote(str(path))
    if not (is_study or (path / "manifest.json").exists() or (path / CURRENT).is_symlink()):
        raise HanetError(f"{path} is neither a bundle nor a study: it has no manifest.json and no study.db")
    facts, said, left = _study(Study(path), name) if is_study else _bundle(Bundle(path), name)
    terminal.say("\n".join(said))
    terminal.warn(facts["warnings"])
    terminal.say("\n".join(f"To {why}, run: {line}" for line, why in left.items()) or "Nothing is left to do.")
    terminal.result(facts | {"left_to_do": list(left)})
