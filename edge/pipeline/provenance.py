"""What a run says of its engine, so that every flag can be traced and weighed."""

from ..bundle.manifest import Manifest
from ..core import machine
from ..core.files import sha256_text
from ..inference.engines import EngineSpec


def model_warnings(spec: EngineSpec, threshold: float, crop: str | None = None) -> list[str]:
    warnings, standing = spec.bundle.manifest.warnings, spec.standing(threshold)
    if not spec.bundle.is_tuned_to(threshold):
        warnings.append("untuned")
    crops = [verdict.crop for verdict in spec.passes(threshold)]
    if standing != "verified":
        warnings.append(standing)
    elif crop not in crops:
        warnings += ["unverified", f"the gate ran with {_crop_words(crops[-1])}, and this run has {_crop_words(crop)}"]
    if problem := machine.gpu_problem():
        warnings.append(problem)
    return warnings


def _crop_words(crop: str | None) -> str:
    return f"--crop {crop}" if crop else "no --crop"


def model_hashes(manifest: Manifest) -> dict[str, str]:
    """What makes a model the same one, whichever engine runs it."""
    return {
        "checkpoint": manifest.checkpoint_sha256,
        "weights": manifest.weights_sha256,
        "network": sha256_text(manifest.network.model_dump_json()),
        "preprocessing": manifest.preprocessing.sha256,
    }


def hashes(spec: EngineSpec) -> dict[str, str | None]:
    manifest = spec.bundle.manifest
    return {
        **model_hashes(manifest),
        "graph": spec.graph_sha256,
        "calibration": manifest.calibration.used.sha256 if manifest.calibration and spec.precision == "int8" else None,
        "engine": spec.built().sha256,
        "tuning": manifest.threshold.used.sha256 if manifest.threshold else None,
    }
