"""The plan behind a row of the report: its standing, and what an engineer runs to get it."""

import shlex
from typing import Any

from ..edge import Reading
from ..edge.inference.engines import EngineSpec
from ..edge.pipeline.plan import resolve_plan
from .results import Accuracy

FALLS_SHORT = "fails on this data"


def plan_facts(spec: EngineSpec, fps: float, screened: bool, accuracy: Accuracy | None = None) -> dict[str, Any]:
    """A row is timed on every frame, unless it is `screened`. No pass on other data outweighs a failure here."""
    bundle, backend = spec.bundle, spec.backend.name
    plan = resolve_plan(bundle, backend=backend, precision=spec.precision, reading=Reading(fps), prefilter=screened)
    standing: str = "unverified" if screened and not plan.screen and plan.standing == "verified" else plan.standing
    if standing == "verified" and accuracy and accuracy.verdict == "fail":
        standing = FALLS_SHORT
    path, options = shlex.quote(str(bundle.path)), f"--backend {backend} --precision {spec.precision}"
    if fps != Reading().fps:
        options += f" --fps {fps:g}"
    if (bundle.manifest.screen or bundle.manifest.prefilter) and not screened:
        options += " --no-prefilter"
    gate = [] if standing == "verified" else [f"hanet verify {path} DATA {options}"]
    return {"standing": standing, "commands": [*gate, f"hanet stream {path} SOURCE --out STUDY {options}"]}
