"""What an engineer runs to get a row of the report."""

import shlex

from ..edge.inference.engines import EngineSpec


def commands_for(spec: EngineSpec, standing: str, screened: bool) -> list[str]:
    bundle, engine = shlex.quote(str(spec.bundle.path)), f"--backend {spec.backend.name} --precision {spec.precision}"
    unscreened = " --no-prefilter" if spec.bundle.manifest.screen and not screened else ""
    gate = [] if standing == "verified" else [f"hanet verify {bundle} DATA {engine}"]
    return [*gate, f"hanet stream {bundle} SOURCE --out STUDY {engine}{unscreened}"]
