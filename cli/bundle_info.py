"""What `hanet info` says of a bundle, or of a folder of releases."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..edge import Bundle, Crop, HanetError, Reading
from ..edge.bundle.criteria import CRITERIA
from ..edge.bundle.folder import CURRENT
from ..edge.bundle.manifest import SHORTCUT_WORDS
from ..edge.bundle.signature import check_manifest, is_signed
from ..edge.inference.engines import candidates
from ..edge.pipeline.plan import Plan, resolve_plan
from ..release.history import HistoryEntry, linked, previous_of, read_history


@dataclass
class Description:
    facts: dict[str, Any]
    said: list[str]
    left: dict[str, str] = field(default_factory=dict)
    """The commands that are left to run, each with its purpose."""


def _happened(entry: HistoryEntry) -> str:
    when = f"{entry.time[:16].replace('T', ' ')} UTC" if entry.time else "at an unknown time"
    verb = {"install": "installed", "rollback": "rolled back to", "refusal": "refused"}[entry.action]
    if entry.derived:
        return f"  {when}: {verb} {entry.release}, to judge by the folder's files"
    details = ", ".join(filter(None, (entry.model, entry.engine, entry.standing)))
    return f"  {when}: {verb} {entry.release} ({details})" + (f": {entry.reason}" if entry.reason else "")


def _replacement(folder: Path) -> str:
    return f"hanet install BUNDLE --into {shlex.quote(str(folder))} --verify DATA"


def with_history(told: Description, folder: Path) -> Description:
    history = read_history(folder)
    told.facts["history"] = [entry.model_dump(exclude={"subject", "verdicts"}) for entry in history]
    told.said += ["History:", *map(_happened, history)] if history else []
    if not (folder / CURRENT).is_symlink():
        told.left[_replacement(folder)] = "install a release"
    elif history and history[-1].action == "refusal":
        told.left.setdefault(_replacement(folder), "replace the bundle that was refused")
    return told


def _plan(bundle: Bundle) -> Plan:
    """With the crop of its latest pass, and its alarm rule's rate. No engine is built to answer a question."""
    manifest = bundle.manifest
    crop = next((verdict.crop for verdict in reversed(manifest.verdicts) if verdict.verdict == "pass"), None)
    fps = manifest.threshold.alarm.fps if manifest.threshold and manifest.threshold.alarm else Reading().fps
    return resolve_plan(bundle, reading=Reading(fps, Crop.parse(crop) if crop else None), build=False)


def _about(bundle: Bundle) -> list[str]:
    manifest, criteria = bundle.manifest, bundle.manifest.criteria_in_force
    said = [
        f"It is a bundle of the model {manifest.model_name}, for frames of {manifest.preprocessing.size} pixels.",
        *([f"It is the installed release {bundle.installed}, and is read-only."] if bundle.installed else []),
        f"Its threshold is {bundle.threshold:.4g}, and it has {'a' if manifest.prefilter else 'no'} prefilter.",
        *(f"It flags {name} from a score of {value:.4g}." for name, value in manifest.readout.by_class.items()),
        *([f"It was made from {manifest.teacher.name}."] if manifest.teacher else []),
        *([f"Its screen is {manifest.screen.name}."] if manifest.screen else []),
        *([f"A flag takes {manifest.threshold.alarm}."] if manifest.threshold and manifest.threshold.alarm else []),
    ]
    lacks = {
        "It has no profile, so it calls no frame unfamiliar": (manifest.known_profiles, "`calibrate` makes one"),
        "Its heat maps may lie beside the lesion": (
            manifest.heat_map_offset or not manifest.has_activation_map,
            "`calibrate` or `tune` corrects that",
        ),
    }
    said += [f"{lack}." if bundle.installed else f"{lack}: {cure}." for lack, (has, cure) in lacks.items() if not has]
    values = criteria.model_dump(exclude={"auc_against"}, exclude_none=True)
    said.append(f"Its criteria: {', '.join(f'{CRITERIA[name].option} {value:g}' for name, value in values.items())}.")
    return said + [f"They were loosened: {each}." for each in manifest.loosened]


def _has_changed(bundle: Bundle) -> bool:
    try:
        check_manifest(bundle)
    except HanetError:
        return True
    return False


def _to_mend(bundle: Bundle, plan: Plan | None, off: set[str], name: str) -> dict[str, str]:
    """The commands that would change the bundle."""
    manifest, left = bundle.manifest, {}
    if not manifest.calibration and not bundle.installed:
        left[f"hanet calibrate {name} FRAMES"] = "make the INT8 graph"
    if not (manifest.threshold or manifest.untrained):
        left[f"hanet tune {name} DATA"] = "choose the threshold"
    graphs = {graph.sha256: precision for precision, graph in manifest.graphs.items()}
    for failure in (v for v in manifest.verdicts if v.verdict == "fail" and v.graph_sha256 in graphs):
        if failure.weak_reference:
            left["hanet data DATA"] = "see why the model failed on its labels"
        elif failure.falls_short:
            if failure.threshold == bundle.threshold:
                left[f"hanet tune {name} DATA --sensitivity SHARE"] = "try another threshold, since this one failed"
        elif graphs[failure.graph_sha256] == "int8":
            left[f"hanet calibrate {name} --repair DATA"] = "repair INT8, which failed"
        else:
            left["hanet doctor --self-test"] = f"see why {failure.backend} failed"
    failed = {each for v in manifest.verdicts for each, (_, said) in v.shortcuts.items() if said == "fail"} & off
    if "alarm" in failed:
        left[f"hanet tune {name} RECORDINGS --false-findings-per-hour RATE"] = "replace the alarm rule, which failed"
    if "prefilter" in failed:
        left[f"hanet prefilter fit {name} RECORDING..."] = "replace the prefilter, which failed"
    if "screen" in failed:
        left[f"hanet prefilter fit {name} RECORDING... --screen SMALL"] = "replace the screen, which failed"
    return left if plan or left else {f"hanet verify {name} DATA": "pass the gate on this machine"}


def describe_bundle(path: Path) -> Description:
    """Of several models, the whole is verified when all are."""
    bundle = Bundle(path)
    folder = path if (path / CURRENT).is_symlink() else bundle.whole.path.resolve().parent.parent
    told, *others = parts = [_model(each, path if each is bundle else each.path, folder) for each in bundle.models]
    if others:
        order = "refused", "failed verification", "unverified", "verified"
        standing, said = min((part.facts["standing"] for part in parts), key=order.index), []
        for model, part in zip(bundle.models, parts, strict=True):
            part.facts["folder"] = model.path.name
            said.append(f"{model.path} flags {' and '.join(model.manifest.classes.flagged)}:")
            said += [f"  {line}" for line in part.said]
        facts = {"kind": "bundle", "model": bundle.model_name, "installed": bundle.installed, "standing": standing}
        facts |= {"warnings": bundle.warnings, "models": [part.facts for part in parts]}
        said.append(f"It is a bundle of these {len(parts)} models. As a whole: {standing}.")
        told = Description(facts, said, {line: why for part in parts for line, why in part.left.items()})
    return with_history(told, folder) if bundle.installed else told


def _model(bundle: Bundle, path: Path, folder: Path) -> Description:
    name, plan, problem = shlex.quote(str(path)), None, None
    manifest, said, tuned = bundle.manifest, _about(bundle), bundle.manifest.threshold
    try:
        plan = _plan(bundle)
    except HanetError as error:
        problem = str(error)
    if stale := is_signed(bundle) and not bundle.installed and _has_changed(bundle):
        said.append("It has changed since it was signed, so its signature no longer holds.")
    elif is_signed(bundle) and plan:
        checked = "every run checks with the installed key" if plan.signer else "a run checks if it is given --trust"
        said.append(f"It has a signature, which {checked}.")
    backend = (plan.engine if plan else next(candidates(bundle))).backend.name
    engines = {str(spec): spec.standing(bundle.threshold) for spec in candidates(bundle, backend)}
    said += [f"On this machine, {engine}: {state}." for engine, state in engines.items()]
    fitted = {"prefilter": manifest.prefilter, "screen": manifest.screen, "alarm": tuned and tuned.alarm}
    off = {each for each, record in fitted.items() if record and not (plan and each in plan.shortcuts)}
    left, runs = _to_mend(bundle, plan, off, name), None
    if bundle.installed and left:
        why = "replace a release that cannot run" if problem else f"{next(iter(left.values()))}, in a new release"
        left = {_replacement(folder): why}
        if problem and linked(folder / CURRENT) == bundle.installed and previous_of(folder, bundle.installed):
            left[f"hanet rollback {shlex.quote(str(folder))}"] = "go back to the release before"
    if plan:
        crop, fps = plan.reading.crop and plan.passes and plan.passes[-1].crop, plan.reading.fps
        given = (f" --crop {crop}" if crop else "") + (f" --fps {fps:g}" if fps != Reading().fps else "")
        stages = "".join(f", with {SHORTCUT_WORDS[each]}" for each in plan.shortcuts)
        said.append(f"A run with{given or ' no options'} takes {plan.engine}{stages}, and is {plan.standing}.")
        if plan.passes and not any("lesions_found" in verdict.reached for verdict in plan.passes):
            said.append("It passed on single frames, so --min-lesions-found was not judged: that takes recordings.")
        said += [f"{warning[0].upper()}{warning[1:]}." for warning in plan.stage_warnings]
        runs = {"engine": str(plan.engine), "shortcuts": list(plan.shortcuts), "options": given.split()}
        fastest, state = next(iter(engines.items()))
        if plan.standing != "verified" and not manifest.untrained:
            by_findings = manifest.criteria_in_force.max_false_findings_per_hour is not None or (tuned and tuned.alarm)
            data = "RECORDINGS" if by_findings else "DATA"
            if state == "verified" and fastest != str(plan.engine):  # It has passed, and is no faster.
                data += f" --precision {plan.engine.precision}"
            left[f"hanet verify {name} {data}{given}"] = "pass the gate on this machine"
        elif state == "unverified" and not manifest.untrained:
            left[f"hanet verify {name} DATA{given}"] = f"pass the gate with {fastest}"
        if off:
            data, words = "DATA" if off == {"screen"} else "RECORDINGS", [SHORTCUT_WORDS[each] for each in sorted(off)]
            left[f"hanet verify {name} {data}{given}"] = f"pass the gate with {' and '.join(words)}"
    else:
        said.append(f"A run with no options is refused: {problem}.")
    if stale:
        whole = name if bundle.whole is bundle else shlex.quote(str(bundle.whole.path))
        left[f"hanet sign {whole} --key KEY"] = "sign it again"
    facts = {
        "kind": "bundle",
        "model": manifest.model_name,
        "threshold": bundle.threshold,
        "engines": engines,
        "installed": bundle.installed,
        "plan": runs,
        "standing": plan.standing if plan else "refused",
        "problem": problem,
        "shortcuts_off": sorted(off),
        "criteria": manifest.criteria_in_force.model_dump(),
        "loosened": manifest.loosened,
        "warnings": manifest.warnings,
    }
    return Description(facts, said, left)
