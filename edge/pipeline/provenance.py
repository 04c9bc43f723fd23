"""What a run says of its engine and its source, so that every flag can be traced and weighed."""

from importlib.metadata import version

from ..core import machine
from ..imaging.frames import crop_text
from ..inference.engines import EngineSpec
from ..inference.screens import screen_to_run
from ..sources import Source
from ..study.events import StartEvent
from .feed import Reading
from .resume import Position


def model_warnings(spec: EngineSpec, threshold: float, crop: str | None = None) -> list[str]:
    warnings, standing = spec.bundle.manifest.warnings, spec.standing(threshold)
    if not spec.bundle.is_tuned_to(threshold):
        warnings.append("untuned")
    crops = [verdict.crop for verdict in spec.passes(threshold)]
    if standing != "verified":
        warnings.append(standing)
    elif crop not in crops:
        warnings += ["unverified", f"the gate ran with {_crop_words(crops[-1])}, and this run has {_crop_words(crop)}"]
    if any(profile.embedding for profile in spec.bundle.manifest.profiles.values()) and not spec.built().embedding:
        cure = ": run hanet build, and verify again" if spec.backend.gives_embedding else ""
        warnings.append(f"this engine gives no pooled features, so another camera's frames may pass as familiar{cure}")
    if problem := machine.gpu_problem():
        warnings.append(problem)
    return warnings


def false_flag_rate(spec: EngineSpec, threshold: float) -> float | None:
    """The share of normal frames that were flagged at the gate or, failing that, in tuning."""
    verdict, tuned = spec.passing_verdict(threshold), spec.bundle.manifest.threshold
    if verdict and verdict.specificity is not None:
        return 1 - verdict.specificity
    return 1 - tuned.specificity if tuned and tuned.value == threshold else None


def _crop_words(crop: str | None) -> str:
    return f"--crop {crop}" if crop else "no --crop"


def hashes(spec: EngineSpec) -> dict[str, str | None]:
    manifest = spec.bundle.manifest
    return {
        **manifest.model_hashes,
        "graph": spec.graph_sha256,
        "calibration": manifest.calibration.used.sha256 if manifest.calibration and spec.precision == "int8" else None,
        "engine": spec.built().sha256,
        "tuning": manifest.threshold.used.sha256 if manifest.threshold else None,
    }


def start_event(
    spec: EngineSpec,
    threshold: float,
    source: Source,
    reading: Reading,
    position: Position,
    *,
    realtime: bool,
    prefilter: bool,
    signer: str | None = None,
) -> StartEvent:
    """`prefilter` is whether one is wanted. The event says whether the bundle's suits this run."""
    manifest, crop = spec.bundle.manifest, crop_text(reading.crop)
    own_times = reading.timestamps or reading.sample
    warnings = model_warnings(spec, threshold, crop) + source.warnings(None if own_times else reading.fps)
    fitted = manifest.prefilter if prefilter else None
    if fitted and not spec.bundle.prefilter(threshold, crop):
        setting = f"at the threshold {fitted.threshold:.4g}, with {_crop_words(fitted.crop)}"
        warnings.append(f"the prefilter is off: it was fitted {setting}")
        fitted = None
    screen, of_screen = screen_to_run(spec, threshold, crop) if prefilter else (None, [])
    warnings += of_screen
    alarm = spec.bundle.alarm_rule(threshold, reading.fps)
    if (tuned := manifest.threshold) and tuned.alarm and not alarm:
        warnings.append(f"the alarm rule is off: it was tuned at {tuned.value:.4g}, with --fps {tuned.alarm.fps:g}")
    return StartEvent(
        mode="stream" if realtime else "scan",
        model=manifest.model_name,
        backend=spec.backend.name,
        precision=spec.precision,
        device=spec.backend.processor(),
        threshold=threshold,
        fps=reading.fps,
        prefilter=bool(fitted or screen),
        frames=None if source.count is None or reading.sample else max(source.count - position.skip, 0),
        hashes=hashes(spec)
        | ({"screen": screen.record.sha256} if screen else {})
        | ({"signer": signer} if signer else {}),
        warnings=warnings,
        resumed_after_s=position.gap_s,
        source=source.labels,
        source_id=source.identity(),
        first_frame=position.skip + len(position.done),
        timing=reading.timing,
        release=version("hanet-edge"),
        live=source.live,
        address_id=source.address_id,
        crop=crop,
        continues=position.continues,
        changes=position.changes,
        alarm=str(alarm) if alarm else None,
        profile=bool(manifest.profiles),
        classes=list(manifest.classes.flagged),
        mask_share=manifest.preprocessing.mask_share,
        dicom=source.dicom_origin,
        screen=str(screen) if screen else None,
    )
