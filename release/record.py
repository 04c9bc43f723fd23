"""The release record: a page for a reviewer to sign, its JSON, and each frame's scores.

It names cases and shows lost frames, so it is written beside the bundle, never in it.
"""

import json
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..edge import Bundle
from ..edge.bundle.folder import short_name
from ..edge.core.clock import utc_now
from ..edge.core.files import make_folder, sha256_file, write_atomically
from ..edge.rendering.pages import new_plot, plot_png, render
from ..evaluation.roc import Curve, roc_curve
from ..evaluation.scoring import reference_spec
from ..evaluation.verification import Verification
from ..export.preprocessing import in_words
from .frame_scores import write_frame_scores
from .scope import case_parts, criteria_rows, data_parts, not_checked, shortcut_rows

_MOST_PICTURES = 200
_MOST_POINTS = 5000


def _thinned(curve: Curve) -> Curve:
    """Recordings give millions of points. Those kept lie evenly along the curve."""
    if len(curve.fpr) <= _MOST_POINTS:
        return curve
    kept = np.unique((curve.fpr + curve.tpr).searchsorted(np.linspace(0, 2, _MOST_POINTS)))
    return Curve(curve.fpr[kept], curve.tpr[kept], curve.thresholds[kept])


def _curves(gate: Verification) -> dict[str, Curve]:
    sides = {"reference": gate.reference, "engine": np.where(np.isfinite(gate.engine), gate.engine, -1e30)}
    return {side: _thinned(roc_curve(gate.frames.truth, log_odds)) for side, log_odds in sides.items()}


def _roc_plot(gate: Verification, synthetic: bool) -> bytes:
    axes = new_plot("ROC (synthetic model)" if synthetic else "ROC", "false flag rate", "sensitivity")
    for (side, curve), metrics, style in zip(
        _curves(gate).items(), (gate.comparison.reference, gate.comparison.engine), ("-", "--"), strict=True
    ):
        name = gate.reference_name if side == "reference" else gate.subject
        (line,) = axes.plot(
            curve.fpr, curve.tpr, style, label=f"{name}, AUC {metrics['auc'].value:.4f}; the dot is the threshold"
        )
        axes.plot(
            1 - (metrics["specificity"].value or 0), metrics["sensitivity"].value or 0, "o", color=line.get_color()
        )
    return plot_png(axes)


def _lost_pictures(gate: Verification) -> list[bytes]:
    return [gate.frames.picture(place) for place in gate.lost()[:_MOST_PICTURES]]


def describe_release(
    bundle: Bundle, gates: Sequence[Verification], warnings: Sequence[str], cases: Iterable[str | None] = ()
) -> dict[str, Any]:
    manifest, last = bundle.manifest, gates[-1]
    entries = [gate.describe() | {"criteria_reached": criteria_rows(gate)} for gate in gates]
    untuned = [] if bundle.is_tuned_to(last.record.threshold) else ["untuned threshold"]
    backends = (reference_spec(bundle).backend, last.spec.backend)
    return {
        "verdict": last.verdict,
        "backend": last.record.backend,
        "precision": entries[-1]["precision"],
        "device": last.record.processor,
        "threshold": last.record.threshold,
        "bundle": short_name(bundle.path),
        "labels": last.frames.name,
        "sensitivity": last.comparison.engine["sensitivity"].value,
        "specificity": last.record.specificity,
        "false_flags_per_hour": last.false_flags_per_hour,
        "compared_with_itself": last.compared_with_itself,
        "crop": last.record.crop,
        "created": utc_now(),
        "model": manifest.model_name,
        "model_name": manifest.name or manifest.network.name,
        "model_version": manifest.version,
        "flagged": manifest.classes.flagged,
        "synthetic": manifest.synthetic,
        "warnings": [*manifest.warnings, *untuned, *warnings, *last.warnings],
        "criteria": entries[-1]["criteria_reached"],
        "loosened": manifest.loosened,
        "shortcuts": shortcut_rows(bundle, last),
        "findings": entries[-1]["findings"],
        "non_inferiority": entries[-1]["non_inferiority"],
        "preprocessing": {
            name: {"value": value, "origin": origin} for name, (value, origin) in in_words(manifest).items()
        },
        "scores_reproduced": manifest.reproduced,
        "not_checked": not_checked(manifest, last),
        "system": platform.platform(),
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("hanet-edge", "numpy", "onnx")},
            **{backend.name: backend.version() for backend in backends},
        },
        "hashes": {
            "checkpoint": manifest.checkpoint_sha256,
            "preprocessing": manifest.preprocessing.sha256,
            "reference": (last.against or bundle).graph("fp32").sha256,
        },
        "data": data_parts(manifest, last),
        "cases": case_parts(manifest, last, cases),
        "tuning": manifest.threshold and manifest.threshold.model_dump(exclude={"used"}),
        "float_layers": manifest.calibration.float_layers if manifest.calibration else (),
        "verifications": entries,
    }


def write_record(
    bundle: Bundle,
    gates: Sequence[Verification],
    folder: Path,
    warnings: Sequence[str] = (),
    cases: Iterable[str | None] = (),
) -> dict[str, Any]:
    """Write a new record, of which the last gate gives the verdict. Returns its content, with its files' paths.

    `cases` are any names that the caller knows, by which the record can name the cases of earlier steps.
    """
    record = describe_release(bundle, gates, warnings, cases)
    stem = "release-" + re.sub(r"[-:.]|\+.*", "", record["created"]) + "Z"
    paths = {f"record_{kind}": folder / f"{stem}.{kind}" for kind in ("html", "json", "csv")}
    make_folder(folder)
    write_frame_scores(gates[-1], paths["record_csv"])
    record["frame_scores"] = {"file": paths["record_csv"].name, "sha256": sha256_file(paths["record_csv"])}
    page = render(
        "hanet.release",
        "release.html",
        record=record,
        gates=gates,
        curves=[_roc_plot(gate, record["synthetic"]) for gate in gates],
        pictures=[_lost_pictures(gate) for gate in gates],
    )
    roc = [
        {side: {"fpr": c.fpr.tolist(), "tpr": c.tpr.tolist()} for side, c in _curves(gate).items()} for gate in gates
    ]
    write_atomically(paths["record_html"], page)
    write_atomically(paths["record_json"], json.dumps(record | {"roc": roc}, indent=1, allow_nan=False).encode())
    return record | {name: str(path) for name, path in paths.items()}
