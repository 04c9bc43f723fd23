"""What a run says of its engine, so that every flag can be traced and weighed."""

from .engines import EngineSpec


def model_warnings(spec: EngineSpec, threshold: float) -> list[str]:
    tuned = spec.bundle.is_tuned_to(threshold)
    standing = spec.standing(threshold)
    return spec.bundle.manifest.warnings + ["untuned"] * (not tuned) + [standing] * (standing != "verified")


def hashes(spec: EngineSpec) -> dict[str, str | None]:
    manifest = spec.bundle.manifest
    return {
        "checkpoint": manifest.checkpoint_sha256,
        "preprocessing": manifest.preprocessing.sha256,
        "graph": spec.graph_sha256,
        "calibration": manifest.calibration.used.sha256 if manifest.calibration and spec.precision == "int8" else None,
        "engine": spec.built().sha256,
        "tuning": manifest.threshold.used.sha256 if manifest.threshold else None,
    }
