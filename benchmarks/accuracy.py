"""A contender's metrics on a labelled set, with and without its bundle's prefilter."""

from collections.abc import Callable, Sequence

import numpy as np

from ..calibration.replay import replay, steps_of
from ..edge import Bundle, HanetError, Progress
from ..edge.bundle.readout import score_of
from ..edge.core.files import sha256_text
from ..edge.imaging.frames import Floats, Image
from ..edge.inference.screens import ScreenSpec
from ..edge.pipeline.familiarity import Familiarity
from ..edge.sources import natural_key
from ..evaluation.cascade import behind_screen, screened_out
from ..evaluation.gate import WORST_FIRST, compare, judge
from ..evaluation.labels import LabelledSet
from ..evaluation.metrics import Estimate, Flags
from ..evaluation.scoring import Frames, reference_log_odds
from ..evaluation.verification import was_fitted_on
from .results import Accuracy


def weakest(models: Sequence[Accuracy]) -> Accuracy:
    """Of several models, the lowest of each figure and the worst verdict."""
    if len(models) == 1:
        return models[0]
    worst = min(models, key=lambda each: WORST_FIRST.index(str(each.verdict)))

    def lowest(sets: Sequence[dict[str, Estimate]]) -> dict[str, Estimate]:
        return {name: min((own[name] for own in sets if name in own), key=lambda e: e.value or 0) for name in sets[0]}

    filtered = [each.with_prefilter or each.metrics for each in models]
    whole = {
        "metrics": lowest([each.metrics for each in models]),
        "with_prefilter": lowest(filtered) if any(each.with_prefilter for each in models) else None,
        "skipped_share": min(each.skipped_share or 0 for each in models),
        "frames_sha256": sha256_text(*sorted(each.frames_sha256 for each in models)),
        "fitted_on": any(each.fitted_on for each in models),
        "ulcer_frames": min(each.ulcer_frames or 0 for each in models),
    }
    return worst.model_copy(update=whole)


class Evaluator:
    """One bundle's frames and reference scores, which all of its contenders share."""

    def __init__(self, bundle: Bundle, data: LabelledSet, period: float, progress: Progress) -> None:
        self._bundle, self._period, self._progress = bundle, period, progress
        self.frames = Frames(data, bundle.manifest.preprocessing, progress, classes=bundle.manifest.classes)
        self._reference: Floats | None = None
        self._latest: Floats = np.empty(0)
        self._fitted_on = was_fitted_on(bundle, self.frames)

    def _metrics(self, log_odds: Floats, threshold: float | None = None) -> dict[str, Estimate]:
        frames, threshold = self.frames, threshold or self._bundle.threshold
        return judge(frames.truth, log_odds, threshold, frames.areas).estimates(frames.cases)

    def _skipped(self, scores: Floats) -> Flags | None:
        """Each case is replayed as a recording, in the natural order of its files."""
        frames, fitted = self.frames, self._bundle.prefilter(self._bundle.threshold, None)
        if fitted is None:
            return None
        skipped = np.zeros(len(scores), bool)
        by_case: dict[str | None, list[int]] = {}
        for place in sorted(range(len(scores)), key=lambda place: natural_key(frames.samples[place].name)):
            by_case.setdefault(frames.samples[place].case, []).append(place)
        for places in by_case.values():
            views = (
                (n * self._period, frames.preprocessing.small_copy(frames[p]), float(scores[p]))
                for n, p in enumerate(places)
            )
            steps = steps_of(views, frames.preprocessing.mask_share)
            skipped[places] = replay(steps, fitted.limits, fitted.threshold, self._period)
        return skipped

    def _log_odds(self, label: str, log_odds_of: Callable[[Image], float]) -> Floats:
        frames = self.frames
        log_odds = np.array(
            [log_odds_of(f) for f in self._progress.track(frames, f"Scoring with {label}", len(frames.samples))]
        )
        if not np.isfinite(log_odds).all():
            raise HanetError("it gives scores that are not finite")
        return log_odds

    def evaluate_baseline(self, label: str, log_odds_of: Callable[[Image], float]) -> Accuracy:
        """At the SVM's own boundary."""
        return Accuracy(
            data=self.frames.data.name,
            frames_sha256=self.frames.used.sha256,
            threshold=0.5,
            metrics=self._metrics(self._log_odds(label, log_odds_of), 0.5),
            margin_shift=None,
            margin_deviation=None,
        )

    def _judged(self, log_odds: Floats, prefiltered: Flags | None) -> Accuracy:
        frames, manifest, threshold = self.frames, self._bundle.manifest, self._bundle.threshold
        if self._reference is None:
            self._reference = reference_log_odds(self._bundle, frames, self._progress)
        gate = compare(
            frames.truth,
            self._reference,
            log_odds,
            threshold=threshold,
            cases=frames.cases,
            areas=frames.areas,
            limits=manifest.criteria_in_force,
            lesion=manifest.classes.lesion,
            tuned=manifest.threshold,
        )
        skipping = None if prefiltered is None else self._metrics(behind_screen(log_odds, prefiltered, threshold))
        return Accuracy(
            data=frames.data.name,
            frames_sha256=frames.used.sha256,
            threshold=threshold,
            metrics=gate.engine,
            margin_shift=gate.losses.margin_shift,
            margin_deviation=gate.losses.margin_deviation,
            with_prefilter=skipping,
            skipped_share=None if prefiltered is None else float(prefiltered.mean()),
            fitted_on=self._fitted_on,
            ulcer_frames=gate.losses.ulcer_frames,
            verdict=gate.verdict,
            reasons=gate.reasons,
        )

    def evaluate(self, label: str, log_odds_of: Callable[[Image], float], has_prefilter: bool) -> Accuracy:
        self._latest = log_odds = self._log_odds(label, log_odds_of)
        return self._judged(log_odds, self._skipped(score_of(log_odds)) if has_prefilter else None)

    def behind(self, screen: ScreenSpec, alone: Accuracy) -> tuple[Accuracy, float]:
        """Of the engine that was evaluated last, with the share of the frames that the screen skips."""
        known = Familiarity(self._bundle.manifest.known_profiles)
        skipped = screened_out(screen, known, self.frames, self._progress)
        log_odds = behind_screen(self._latest, skipped, self._bundle.threshold)
        own = alone.model_dump(include={"margin_shift", "margin_deviation"})
        judged = self._judged(log_odds, self._skipped(score_of(self._latest)))
        return judged.model_copy(update=own), float(skipped.mean())
