"""The one gate, whatever it is given: labelled frames, or labelled recordings."""

from dataclasses import dataclass, field
from pathlib import Path

from ..edge import Bundle, HanetError, Progress
from ..evaluation.criteria import Limits
from ..evaluation.examinations.cache import ScoringPlan
from ..evaluation.examinations.gate import verify_recordings
from ..evaluation.examinations.lesions import Examinations, read_examinations
from ..evaluation.examinations.rows import LesionOptions, names_recordings
from ..evaluation.labels import LabelledSet
from ..evaluation.outside_scores import verify_scores
from ..evaluation.verification import Verification, verify
from .gate_data import read_gate_data


@dataclass(frozen=True)
class Gate:
    data: Path
    scoring: ScoringPlan = field(default_factory=ScoringPlan)
    lesions: LesionOptions = field(default_factory=LesionOptions)
    limits: Limits | None = None
    threshold: float | None = None
    against: Bundle | None = None
    prefilter: bool = True
    scores: Path | None = None
    """Another program's, to judge in place of an engine."""

    def read(self, bundle: Bundle, progress: Progress) -> LabelledSet | Examinations:
        on_recordings = names_recordings(self.data, self.lesions.labels)
        if self.scores and (
            on_recordings or self.against or {self.scoring.backend, self.scoring.precision} != {"auto"}
        ):
            raise HanetError(
                "--scores takes labelled frames and runs no engine: leave out --against, --backend and --precision"
            )
        if not on_recordings:
            return read_gate_data(self.data, self.lesions.labels, bundle.manifest, progress)
        if self.against:
            raise HanetError("--against takes labelled frames. On recordings, use `hanet compare`")
        exams = read_examinations(self.data, bundle.manifest.classes, self.scoring.reading, self.lesions)
        for note in exams.notes:
            progress.note(note)
        return exams

    def judge(self, bundle: Bundle, data: LabelledSet | Examinations, progress: Progress) -> Verification:
        scoring = self.scoring
        if isinstance(data, Examinations):
            return verify_recordings(
                bundle, data, scoring, progress, threshold=self.threshold, limits=self.limits, prefilter=self.prefilter
            )
        if self.scores:
            return verify_scores(
                bundle,
                data,
                self.scores,
                threshold=self.threshold,
                limits=self.limits,
                crop=scoring.reading.crop,
                progress=progress,
            )
        return verify(
            bundle,
            data,
            backend=scoring.backend,
            precision=scoring.precision,
            threshold=self.threshold,
            limits=self.limits,
            crop=scoring.reading.crop,
            against=self.against,
            progress=progress,
            prefilter=self.prefilter,
        )

    def run(self, bundle: Bundle, progress: Progress) -> Verification:
        return self.judge(bundle, self.read(bundle, progress), progress)
