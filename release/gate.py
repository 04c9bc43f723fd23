"""The one gate, whatever it is given: labelled frames, or labelled recordings."""

from dataclasses import dataclass, field
from pathlib import Path

from ..edge import Bundle, HanetError, Progress
from ..evaluation.criteria import Limits
from ..evaluation.examinations.cache import ScoringPlan
from ..evaluation.examinations.gate import verify_recordings
from ..evaluation.examinations.lesions import read_examinations
from ..evaluation.examinations.rows import LesionOptions, names_recordings
from ..evaluation.labels import read_labels
from ..evaluation.verification import Verification, verify


@dataclass(frozen=True)
class Gate:
    data: Path
    scoring: ScoringPlan = field(default_factory=ScoringPlan)
    lesions: LesionOptions = field(default_factory=LesionOptions)
    limits: Limits | None = None
    threshold: float | None = None
    against: Bundle | None = None
    prefilter: bool = True

    def run(self, bundle: Bundle, progress: Progress) -> Verification:
        scoring = self.scoring
        if not names_recordings(self.data, self.lesions.labels):
            return verify(
                bundle,
                read_labels(self.data, self.lesions.labels),
                backend=scoring.backend,
                precision=scoring.precision,
                threshold=self.threshold,
                limits=self.limits,
                crop=scoring.reading.crop,
                against=self.against,
                progress=progress,
                prefilter=self.prefilter,
            )
        if self.against:
            raise HanetError("--against takes labelled frames. On recordings, use `hanet compare`")
        exams = read_examinations(self.data, bundle.manifest.classes, scoring.reading, self.lesions)
        for note in exams.notes:
            progress.note(note)
        return verify_recordings(
            bundle, exams, scoring, progress, threshold=self.threshold, limits=self.limits, prefilter=self.prefilter
        )
