"""`tune`: the flag threshold for a wanted sensitivity, chosen on the FP32 reference."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..edge import Bundle, CheckFailedError, Crop, HanetError, Progress, Reading
from ..edge.bundle.manifest import Threshold
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import Floats, crop_text
from ..evaluation.gate import judge, reference_problem
from ..evaluation.labels import LabelledSet
from ..evaluation.metrics import Estimate
from ..evaluation.roc import threshold_for
from ..evaluation.scoring import Frames, reference_scores
from ..evaluation.verification import refuse_overlap
from .heat_map_offset import fit_heat_map_offset, to_measure

DEFAULT_SENSITIVITY = 0.9
_SURE = 1 - 1e-9


@dataclass(frozen=True)
class Tuning:
    threshold: float
    wanted_sensitivity: float
    metrics: dict[str, Estimate]
    false_flags_per_hour: float
    """Among normal frames like these, before flags are grouped into findings."""
    sensitivity_at_least: float
    """With 95% confidence, if the lesion frames were independent."""
    counts: dict[str, int]
    warnings: list[str]
    thresholds: dict[str, float]
    """Of each flagged class."""


def check_sensitivity(sensitivity: float) -> None:
    if not 0 < sensitivity <= 1:
        raise HanetError(f"--sensitivity is {sensitivity}; expected a share above 0 and up to 1, such as 0.9")


def lesions_needed(sensitivity: float) -> float:
    """The fewest lesions that, all found, show this sensitivity with 95% confidence."""
    return math.ceil(math.log(0.05) / math.log(sensitivity)) if sensitivity < 1 else math.inf


def tune(
    bundle: Bundle,
    data: LabelledSet,
    *,
    sensitivity: float = DEFAULT_SENSITIVITY,
    fps: float = 2.0,
    crop: Crop | None = None,
    progress: Progress = SILENT,
) -> Tuning:
    """Choose the threshold and store it in the bundle, where it replaces earlier passes and the prefilter."""
    check_sensitivity(sensitivity)
    bundle.require_changeable()
    period = Reading(fps).period
    frames = Frames(data, bundle.manifest.preprocessing, progress, crop, classes=bundle.manifest.classes)
    return tune_on(bundle, frames, sensitivity, period, progress)


def _by_class(frames: Frames, log_odds: Floats, sensitivity: float) -> dict[str, float]:
    """Each class's own score must find its frames, or the easiest would decide. One with none gets the lowest."""
    columns = zip(frames.by_class.items(), log_odds.T, strict=False)
    found = {name: min(threshold_for(own, column, sensitivity), _SURE) for (name, own), column in columns if own.any()}
    return {name: found.get(name, min(found.values())) for name in frames.by_class if found}


def tune_on(bundle: Bundle, frames: Frames, sensitivity: float, period: float, progress: Progress) -> Tuning:
    from scipy.stats import beta

    refuse_overlap(frames, bundle.manifest.learnt, "train", "Tuning")
    truth, (log_odds, _, profile, own, _) = frames.truth, reference_scores(bundle, frames, progress)
    assert own is not None
    problem = reference_problem(truth, log_odds)
    if problem and problem.inverted:
        raise CheckFailedError(str(problem))
    if by_class := _by_class(frames, own, sensitivity):
        threshold = max(by_class.values())
        log_odds = replace(bundle.manifest.readout, threshold=threshold, by_class=by_class).highest(own)
    elif bundle.manifest.readout.by_class:
        raise HanetError(f"{frames.name} labels none of the model's classes by name, and each needs a threshold")
    else:
        threshold = threshold_for(truth, log_odds, sensitivity)
    judged = judge(truth, log_odds, threshold, frames.areas, frames.by_class)
    reached = judged.metrics(np.ones(len(truth)))
    lesions, found = int(truth.sum()), int((truth & judged.flags).sum())
    warnings = [str(problem)] if problem else []
    if lesions < (needed := lesions_needed(sensitivity)):
        enough = f"it takes at least {needed}" if sensitivity < 1 else "no number can"
        few = f"{lesions} {frames.classes.lesion} frames are too few"
        warnings.append(f"{few} to support a sensitivity of {sensitivity:.1%}: {enough}")
    for name, members in frames.by_class.items():
        if not members.any():
            warnings.append(f"no frame is labelled {name}, so nothing shows that this class is found")
        elif members.sum() < needed <= lesions:
            warnings.append(f"{members.sum()} {name} frames are too few to support that sensitivity: it takes {needed}")
    floors = bundle.manifest.criteria_in_force.unmet({name: reached[name] for name in ("sensitivity", "specificity")})
    warnings += [f"it will not pass the gate on frames like these: {each}" for each in floors]
    bundle.store_profile("tune", None if floors else profile)
    flagged = to_measure(np.flatnonzero(truth & judged.flags).tolist())
    fit_heat_map_offset(bundle, "tune", (frames[place] for place in flagged), len(flagged), progress)
    bundle.store_threshold(
        Threshold(
            value=threshold,
            wanted_sensitivity=sensitivity,
            sensitivity=reached["sensitivity"],
            specificity=reached["specificity"],
            used=frames.used,
            crop=crop_text(frames.crop),
            by_class=by_class,
        )
    )
    return Tuning(
        threshold,
        sensitivity,
        judged.estimates(frames.cases),
        false_flags_per_hour=(1 - reached["specificity"]) * 3600 / period,
        sensitivity_at_least=float(beta.ppf(0.05, found, lesions - found + 1)),
        counts=frames.data.counts(),
        warnings=warnings,
        thresholds=bundle.manifest.readout.thresholds_at(threshold),
    )
