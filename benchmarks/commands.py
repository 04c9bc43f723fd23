"""The plan behind a row of the report: its standing, and what an engineer runs to get it."""

import shlex
from collections.abc import Sequence
from typing import Any

from ..edge import Bundle, Reading
from ..edge.inference.engines import EngineSpec
from ..edge.pipeline.plan import resolve_plans, standing_of
from .results import Accuracy

FALLS_SHORT = "fails on this data"


def plan_facts(
    bundle: Bundle, specs: Sequence[EngineSpec], fps: float, screened: bool, accuracy: Accuracy | None = None
) -> dict[str, Any]:
    """A row is timed on every frame, unless it is `screened`. No pass on other data outweighs a failure here."""
    named = [{"backend": spec.backend.name, "precision": str(spec.precision)} for spec in specs]
    given: dict[str, Any] = named[0] if all(each == named[0] for each in named) else {}
    plans = resolve_plans(bundle, **given, reading=Reading(fps), prefilter=screened)
    standing: str = standing_of(plans)
    if screened and not plans[0].screen and standing == "verified":
        standing = "unverified"
    if standing == "verified" and accuracy and accuracy.verdict == "fail":
        standing = FALLS_SHORT
    path, options = shlex.quote(str(bundle.path)), "".join(f" --{name} {value}" for name, value in given.items())
    if fps != Reading().fps:
        options += f" --fps {fps:g}"
    if any(each.manifest.screen or each.manifest.prefilter for each in bundle.models) and not screened:
        options += " --no-prefilter"
    gate = [] if standing == "verified" else [f"hanet verify {path} DATA{options}"]
    return {"standing": standing, "commands": [*gate, f"hanet stream {path} SOURCE --out STUDY{options}"]}
