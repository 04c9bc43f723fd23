"""`verify --scores`: the gate, on what another program computed."""

from dataclasses import replace
from pathlib import Path

from ..edge import Bundle, Crop, Progress, Reading
from ..edge.bundle.folder import check_threshold
from ..edge.bundle.manifest import VerdictRecord
from ..edge.core.files import sha256_file
from ..edge.imaging.frames import crop_text
from .criteria import Limits, criteria_for, store_criteria
from .labels import LabelledSet
from .score_tables import log_odds_for, read_scores
from .scoring import Frames, reference_scores, reference_spec
from .verification import Verification, compared, refuse_fitted, trial_plan


def verify_scores(
    bundle: Bundle,
    data: LabelledSet,
    scores: Path,
    *,
    threshold: float | None,
    limits: Limits | None,
    crop: Crop | None,
    progress: Progress,
) -> Verification:
    """The verdict is about that program, so the bundle's own engines neither gain nor lose by it."""
    check_threshold(threshold, bundle)
    criteria, manifest = criteria_for(bundle, limits), bundle.manifest
    rows = read_scores(scores, "--scores", unscored=True)
    frames = Frames(data, manifest.preprocessing, progress, crop, classes=manifest.classes)
    refuse_fitted(bundle, frames)
    log_odds, spec = log_odds_for(frames, rows, scores.name), reference_spec(bundle)
    plan = trial_plan(bundle, spec.backend.name, "fp32", threshold, Reading(crop=crop), False, progress)
    reference = reference_scores(bundle, frames, progress, profiled=False)
    comparison = compared(frames, reference, reference._replace(log_odds=log_odds), plan, criteria)
    record = VerdictRecord(
        verdict=comparison.verdict,
        graph_sha256=spec.graph_sha256,
        backend="another program",
        processor="its own device",
        engine_sha256=sha256_file(scores),
        threshold=plan.threshold,
        frames_sha256=frames.used.sha256,
        criteria=criteria,
        limits=criteria.model_dump(include={"auc", "ulcers", "specificity"}),
        reached=comparison.reached,
        specificity=comparison.engine["specificity"].value,
        crop=crop_text(crop),
    )
    store_criteria(bundle, criteria)
    bundle.store_gated(frames.used)
    plan = replace(plan, alarm=None)
    return Verification(plan, comparison, frames, reference.log_odds, log_odds, stored=record, scores=scores.name)
