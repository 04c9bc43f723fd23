"""The release record: one page and its JSON, for an engineer to file.

It names and shows lost frames, so it is written beside the bundle, never in it.
"""

import json
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..edge import Bundle
from ..edge.core.clock import utc_now
from ..edge.core.files import make_folder, write_atomically
from ..edge.rendering.pages import new_plot, plot_png, render
from ..evaluation.roc import Curve, roc_curve
from ..evaluation.scoring import reference_spec
from ..evaluation.verification import Verification, fitted_on

_MOST_PICTURES = 200


def _curves(gate: Verification) -> dict[str, Curve]:
    sides = {"reference": gate.reference, "engine": np.where(np.isfinite(gate.engine), gate.engine, -1e30)}
    return {side: roc_curve(gate.frames.truth, log_odds) for side, log_odds in sides.items()}


def _roc_plot(gate: Verification, synthetic: bool) -> bytes:
    axes = new_plot("ROC (synthetic model)" if synthetic else "ROC", "false flag rate", "sensitivity")
    for (side, curve), metrics, style in zip(
        _curves(gate).items(), (gate.comparison.reference, gate.comparison.engine), ("-", "--"), strict=True
    ):
        name = gate.reference_name if side == "reference" else str(gate.spec)
        (line,) = axes.plot(
            curve.fpr, curve.tpr, style, label=f"{name}, AUC {metrics['auc'].value:.4f}; the dot is the threshold"
        )
        axes.plot(
            1 - (metrics["specificity"].value or 0), metrics["sensitivity"].value or 0, "o", color=line.get_color()
        )
    return plot_png(axes)


def _lost_pictures(gate: Verification) -> list[bytes]:
    return [gate.frames.picture(place) for place in gate.lost()[:_MOST_PICTURES]]


def describe_release(bundle: Bundle, gates: Sequence[Verification], warnings: Sequence[str]) -> dict[str, Any]:
    manifest, last = bundle.manifest, gates[-1]
    data = fitted_on(manifest) | {"verify": last.frames.used}
    untuned = [] if bundle.is_tuned_to(last.record.threshold) else ["untuned threshold"]
    backends = (reference_spec(bundle).backend, last.spec.backend)
    return {
        "verdict": last.verdict,
        "backend": last.record.backend,
        "precision": last.spec.precision,
        "device": last.record.processor,
        "threshold": last.record.threshold,
        "bundle": bundle.path.resolve().name,
        "labels": last.frames.name,
        "sensitivity": last.comparison.engine["sensitivity"].value,
        "specificity": last.record.specificity,
        "false_flags_per_hour": last.false_flags_per_hour,
        "compared_with_itself": last.compared_with_itself,
        "crop": last.record.crop,
        "created": utc_now(),
        "model": manifest.model_name,
        "flagged": manifest.classes.flagged,
        "synthetic": manifest.synthetic,
        "warnings": [*manifest.warnings, *untuned, *warnings, *last.warnings],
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
        "data": {
            step: {"frames": len(u.frames), "cases": len(u.cases), "sha256": u.sha256} for step, u in data.items()
        },
        "tuning": manifest.threshold and manifest.threshold.model_dump(exclude={"used"}),
        "float_layers": manifest.calibration.float_layers if manifest.calibration else (),
        "verifications": [gate.describe() for gate in gates],
    }


def write_record(
    bundle: Bundle, gates: Sequence[Verification], folder: Path, warnings: Sequence[str] = ()
) -> dict[str, Any]:
    """Write a new record, of which the last gate gives the verdict. Returns its content, with its files' paths."""
    record = describe_release(bundle, gates, warnings)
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
    stem = "release-" + re.sub(r"[-:.]|\+.*", "", record["created"]) + "Z"
    make_folder(folder)
    paths = {"record_html": folder / f"{stem}.html", "record_json": folder / f"{stem}.json"}
    write_atomically(paths["record_html"], page)
    write_atomically(paths["record_json"], json.dumps(record | {"roc": roc}, indent=1, allow_nan=False).encode())
    return record | {name: str(path) for name, path in paths.items()}
