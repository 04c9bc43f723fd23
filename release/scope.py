"""For a reviewer: what a gate judged, on which cases, and what it could not check."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..edge import Bundle
from ..edge.bundle.criteria import CRITERIA
from ..edge.bundle.manifest import SHORTCUT_WORDS, Manifest, Shortcut, Used
from ..edge.core.files import sha256_text
from ..edge.pipeline.plan import plan_for
from ..evaluation.labels import case_hash
from ..evaluation.verification import Verification, fitted_on

Rows = list[dict[str, Any]]
_FRAME_FOR_FRAME = ("auc", "ulcers", "specificity")


def criteria_rows(gate: Verification) -> Rows:
    """Each criterion, with the figure that the whole plan reached. `met` is None if it was not judged."""
    limits, reached = gate.comparison.limits, gate.record.reached
    if gate.verdict != "pass":  # The stored figures are the engine's alone.
        on_frames, on_findings = gate.comparison.reached, gate.findings.reached if gate.findings else {}
        both = {name: max(on_frames[name], on_findings[name]) for name in on_frames.keys() & on_findings.keys()}
        reached = on_frames | on_findings | both
    rows = []
    for name, criterion in CRITERIA.items():
        if name not in (_FRAME_FOR_FRAME if gate.against else ("auc_against",)):
            limit, value = getattr(limits, name), reached.get(criterion.figure)
            met = None if value is None or limit is None else not limits.unmet({criterion.figure: value})
            bound = "at least" if criterion.is_floor else "at most"
            rows.append(criterion._asdict() | {"bound": bound, "limit": limit, "reached": value, "met": met})
    return rows


def _fitted(manifest: Manifest) -> dict[Shortcut, str]:
    words: dict[Shortcut, str] = {}
    if manifest.prefilter:
        words["prefilter"] = "skips frames that show nothing new"
    if screen := manifest.screen:
        words["screen"] = f"skips frames that {screen.name} scores below {screen.cut:.3g}"
    if manifest.threshold and manifest.threshold.alarm:
        words["alarm"] = f"a flag takes {manifest.threshold.alarm}"
    return words


def shortcut_rows(bundle: Bundle, gate: Verification) -> Rows:
    """Each that is fitted: this gate's verdict on it, if any, and whether a run of this engine now uses it."""
    judged = gate.record.shortcuts
    running = plan_for(gate.spec, threshold=gate.plan.threshold, reading=gate.plan.reading)
    return [
        {
            "name": name,
            "words": words,
            "verdict": judged[name][1] if name in judged else None,
            "runs": name in running.shortcuts,
            "why_off": next((said for said in running.stage_warnings if said.startswith(SHORTCUT_WORDS[name])), None),
        }
        for name, words in _fitted(bundle.manifest).items()
    ]


def _is_of_recordings(used: Used) -> bool:
    return bool(used.videos) and not used.frames


def data_parts(manifest: Manifest, gate: Verification) -> dict[str, dict[str, Any]]:
    """How much each step has seen. A step on recordings knows each by two names, which gives no count of cases."""
    parts: dict[str, dict[str, Any]] = {
        step: {"frames": 0, "cases": 0, "recordings": len(used.videos), "sha256": sha256_text(*used.videos)}
        if _is_of_recordings(used)
        else {"frames": len(used.frames), "cases": len(used.cases), "recordings": 0, "sha256": used.sha256}
        for step, used in fitted_on(manifest).items()
    }
    frames, recordings = gate.frames, gate.findings.recordings if gate.findings else 0
    counts = {"frames": len(gate.engine), "cases": len(set(filter(None, frames.cases))), "recordings": recordings}
    return parts | {"verify": counts | {"sha256": frames.used.sha256}}


def case_parts(manifest: Manifest, gate: Verification, known: Iterable[str | None]) -> dict[str, dict[str, list[str]]]:
    """Each step's cases. A bundle holds hashes alone, so only those that are `known` to this run have names."""
    names = {case_hash(name): name for name in set(known) if name}
    parts = {
        step: {
            "names": sorted(names[case] for case in used.cases if case in names),
            "hashes": list(used.videos) if _is_of_recordings(used) else [c for c in used.cases if c not in names],
        }
        for step, used in fitted_on(manifest).items()
    }
    return parts | {"verify": {"names": sorted(set(filter(None, gate.frames.cases))), "hashes": []}}


def not_checked(manifest: Manifest, gate: Verification) -> list[str]:
    cases = set(filter(None, gate.frames.cases))
    unnamed = " or ".join(step for step, used in fitted_on(manifest).items() if not used.cases)
    gaps = {
        "The frames that the model was trained on are unknown, so nothing shows that the gate's are new to it.": (
            not manifest.trained.frames
        ),
        "The gate's set names no cases, so a patient may be in another part too, and the intervals are too narrow.": (
            not cases
        ),
        "The recordings name no cases, so each is taken for a patient of its own.": (
            gate.findings and any(Path(case).is_absolute() for case in cases)
        ),
        f"The frames that were used to {unnamed} name no cases, so their patients may be among the gate's.": unnamed,
        "This gate had no recordings, so it did not measure lesions found or false findings.": not gate.findings,
        "The preprocessing was never held to scores from your own pipeline (export --expect).": not manifest.reproduced,
        "The engine is the FP32 reference, so its losses are against itself.": gate.compared_with_itself,
        "No other engine or processor was judged by this verdict, and no deadline was.": True,
    }
    return [words for words, applies in gaps.items() if applies]
