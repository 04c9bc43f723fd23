"""`handover`: a verified engine, for a program that runs it without this toolkit."""

import json
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import fromarray

from ..edge import Bundle, CheckFailedError, HanetError, Policy, Progress, Reading
from ..edge.backends.base import Engine, Prediction
from ..edge.backends.cpu import CpuEngine
from ..edge.bundle.int8_weights import with_weights
from ..edge.bundle.readout import REGION_AT
from ..edge.core.files import refuse_occupied, sha256_file, staged_folder
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import crop_text
from ..edge.pipeline.plan import Plan, resolve_plan
from ..edge.rendering.spreadsheets import csv_bytes
from ..evaluation.synthetic import labelled_frames

CONTRACT, GRAPH, TESTS = "contract.json", "model.onnx", "test-frames"
_TESTS = 8
_TOLERANCE = 0.05
"""In log odds, for the engine on its own kind of processor. It allows for another library's rounding in scaling."""
_SHIFTED = (
    "1 / (1 + exp(-m)), where m is the largest of each flagged class's log odds plus its shift. "
    "The classes' own logits begin at logits[2]. Unless they are multi_label, a class's log odds are its logit "
    "less the log-sum-exp of the others"
)
_SCALING = {
    "area": "OpenCV's INTER_AREA down, and INTER_LINEAR up",
    "bilinear": "while the side is at least twice the size, drop any odd last row and column and halve it with "
    "OpenCV's INTER_AREA; then INTER_LINEAR",
}


def _verified_plan(
    bundle: Bundle, target: dict[str, Any], reading: Reading, policy: Policy, progress: Progress
) -> Plan:
    plan = resolve_plan(bundle, **target, reading=reading, prefilter=False, policy=policy, progress=progress)
    if plan.engine.backend.suffix is None:
        raise HanetError(f"{plan.engine.backend.name} has no engine file to hand over: name another --backend")
    if plan.standing != "verified" or not any(verdict.sealed_by_gate for verdict in plan.passes):
        raise CheckFailedError(
            f"no engine of {bundle.path} that may be handed over has passed the gate here, with no prefilter and with "
            "this --crop and --fps. An inconclusive gate is no pass: `hanet info` says what is left to do"
        )
    return plan


def _test_frames(plan: Plan, engine: Engine, folder: Path) -> Iterator[dict[str, Any]]:
    """Half are the engine's own size. The others are larger and wider, so they test the cut and the scaling too."""
    view = plan.bundle.manifest.preprocessing
    (folder / TESTS).mkdir()
    for number, (large, _, _) in enumerate(labelled_frames(3, 1, _TESTS, 10 * view.size // 7)):
        picture = np.pad(large, ((0, 0), (16, 16), (0, 0)), constant_values=255)
        frame = view.prepare(picture)
        fromarray(frame if number < _TESTS // 2 else picture).save(folder / (file := f"{TESTS}/synthetic-{number}.ppm"))
        answer = engine.infer(frame[None])
        yield {"file": file, "score": float(answer.scores[0]), "log_odds": float(answer.log_odds[0])}


def _tensors(plan: Plan, answer: Prediction) -> dict[str, Any]:
    manifest, size = plan.bundle.manifest, plan.engine.size
    outputs = {name: each for name, each in vars(answer).items() if each is not None}
    return {
        "input": {"name": "frame", "type": "uint8", "shape": [1, size, size, 3], "channels": "RGB"},
        "outputs": [{"name": name, "type": "float32", "shape": each.shape} for name, each in outputs.items()],
        "score": _SHIFTED if manifest.readout.by_class else "1 / (1 + exp(logits[0] - logits[1]))",
        "class_shifts": manifest.readout.shifts,
        "region_at": REGION_AT[output] if (output := manifest.readout.output) else None,
        "heat_map_offset": manifest.heat_map_offset,
    }


def handover(
    bundle: Bundle, out: Path, target: dict[str, Any], reading: Reading, policy: Policy, progress: Progress
) -> dict[str, Any]:
    """Returns the contract. It holds nothing of a patient. Of several models, each gets a folder and a contract."""
    refuse_occupied(out)
    plans = [_verified_plan(model, target, reading, policy, progress) for model in bundle.models]
    if not plans[1:]:
        return _write(plans[0], out, progress)
    with staged_folder(out, public=True) as folder:
        models = [{"folder": p.bundle.path.name} | _write(p, folder / p.bundle.path.name, progress) for p in plans]
        contract = {"format_version": 1, "flagged": "if any model flags it", "models": models}
        (folder / CONTRACT).write_text(json.dumps(contract, indent=1, allow_nan=False))
    return contract


def _write(plan: Plan, out: Path, progress: Progress) -> dict[str, Any]:
    bundle, manifest, reading = plan.bundle, plan.bundle.manifest, plan.reading
    spec, view, verdict = plan.engine, manifest.preprocessing, plan.passes[-1]
    with spec.open(progress) as engine, staged_folder(out, public=True) as folder:
        if isinstance(engine, CpuEngine) and not engine.takes_frames:
            raise CheckFailedError(
                f"an earlier release built {spec} with another input than `frame`: run `hanet build`, and verify again"
            )
        shutil.copyfile(bundle.path / spec.built().file, built := folder / f"engine{spec.backend.suffix}")
        (folder / GRAPH).write_bytes(with_weights(onnx.load(bundle.graph_path(spec.precision)), 7).SerializeToString())
        tests = list(_test_frames(plan, engine, folder))
        (folder / TESTS / "scores.csv").write_bytes(csv_bytes(list(tests[0]), tests))
        contract = {
            "format_version": 1,
            "created_by": f"hanet-edge {version('hanet-edge')}",
            "model": manifest.model_name,
            "warnings": manifest.warnings,
            "engine": {
                "file": built.name,
                "backend": spec.backend.name,
                "backend_version": spec.backend.version(),
                "precision": spec.precision,
                "processor": spec.backend.processor(),
            },
            "graph": GRAPH,
            "tensors": _tensors(plan, engine.infer(np.zeros((1, view.size, view.size, 3), np.uint8))),
            "preprocessing": {
                "crop": crop_text(reading.crop),
                "cut": "the centre square, beginning at half of the excess, rounded down",
                "size": view.size,
                "scaling": view.scaling,
                "scaling_means": _SCALING[view.scaling],
                "inside_the_engine": view.model_dump(exclude={"size", "scaling"}),
            },
            "classes": manifest.classes.model_dump(),
            "threshold": plan.threshold,
            "thresholds": plan.thresholds,
            "alarm_rule": plan.alarm and plan.alarm.model_dump(),
            "criteria": manifest.criteria_in_force.model_dump(),
            "verdict": verdict.model_dump(include={"verdict", "time", "frames_sha256", "reached"}),
            "hashes": plan.hashes | {"signer": plan.signer},
            "test_frames": {"synthetic": True, "log_odds_tolerance": _TOLERANCE, "expected": tests},
            "files": {str(f.relative_to(folder)): sha256_file(f) for f in sorted(folder.rglob("*")) if f.is_file()},
        }
        (folder / CONTRACT).write_text(json.dumps(contract, indent=1, allow_nan=False))
    return contract
