"""A contender's metrics on a labelled set, with and without its bundle's prefilter."""

from collections.abc import Callable

import numpy as np

from ..calibration.replay import replay, steps_of
from ..edge import Bundle, HanetError, Progress
from ..edge.backends.base import score_of
from ..edge.imaging.frames import Floats, Image, small_copy
from ..edge.inference.screens import ScreenSpec
from ..edge.pipeline.familiarity import Familiarity
from ..edge.sources import natural_key
from ..evaluation.cascade import behind_screen, screened_out
from ..evaluation.gate import judge
from ..evaluation.labels import LabelledSet
from ..evaluation.metrics import Estimate, Flags
from ..evaluation.scoring import Frames, reference_log_odds
from ..evaluation.verification import was_fitted_on
from .results import Accuracy

_LOWEST_LOG_ODDS = -700.0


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
        frames, fitted = self.frames, self._bundle.manifest.prefilter
        if fitted is None:
            return None
        skipped = np.zeros(len(scores), bool)
        by_case: dict[str | None, list[int]] = {}
        for place in sorted(range(len(scores)), key=lambda place: natural_key(frames.samples[place].name)):
            by_case.setdefault(frames.samples[place].case, []).append(place)
        for places in by_case.values():
            views = ((n * self._period, small_copy(frames[p]), float(scores[p])) for n, p in enumerate(places))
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

    def evaluate(self, label: str, log_odds_of: Callable[[Image], float], has_prefilter: bool) -> Accuracy:
        frames, log_odds = self.frames, self._log_odds(label, log_odds_of)
        self._latest = log_odds
        if self._reference is None:
            self._reference = reference_log_odds(self._bundle, frames, self._progress)
        errors, skipped = log_odds - self._reference, self._skipped(score_of(log_odds)) if has_prefilter else None
        return Accuracy(
            data=frames.data.name,
            frames_sha256=frames.used.sha256,
            threshold=self._bundle.threshold,
            metrics=self._metrics(log_odds),
            margin_shift=float(errors.mean()),
            margin_deviation=float(errors.std(ddof=1)),
            with_prefilter=None if skipped is None else self._metrics(np.where(skipped, _LOWEST_LOG_ODDS, log_odds)),
            skipped_share=None if skipped is None else float(skipped.mean()),
            fitted_on=self._fitted_on,
            ulcer_frames=int(frames.truth.sum()),
        )

    def behind(self, screen: ScreenSpec, alone: Accuracy) -> tuple[Accuracy, float]:
        """Of the engine that was evaluated last, with the share of the frames that the screen skips."""
        known = Familiarity(self._bundle.manifest.known_profiles)
        skipped = screened_out(screen, known, self.frames, self._progress)
        metrics = self._metrics(behind_screen(self._latest, skipped, self._bundle.threshold))
        return alone.model_copy(update={"metrics": metrics, "with_prefilter": None}), float(skipped.mean())
