"""The one gate, whatever it is given: labelled frames, or labelled recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ..edge import Bundle, HanetError, Progress
from ..edge.core.errors import listing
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
        scoring, crop = self.scoring, self.scoring.reading.crop
        asked: dict[str, Any] = {"threshold": self.threshold, "limits": self.limits, "progress": progress}
        if isinstance(data, Examinations):
            return verify_recordings(bundle, data, scoring, **asked, prefilter=self.prefilter)
        if self.scores:
            return verify_scores(bundle, data, self.scores, **asked, crop=crop)
        asked |= {"backend": scoring.backend, "precision": scoring.precision, "prefilter": self.prefilter}
        return verify(bundle, data, **asked, crop=crop, against=self.against)


Read: TypeAlias = tuple[Gate, LabelledSet | Examinations]


def _has_lesions(data: LabelledSet | Examinations, model: Bundle) -> bool:
    if isinstance(data, Examinations):
        return any(exam.lesions for exam in data.items)
    return any(sample.kind == "lesion" for sample in data.for_classes(model.manifest.classes).samples)


def read_gates(bundle: Bundle, gates: Sequence[Gate], progress: Progress) -> dict[str, Read]:
    """By each model's folder. Of several, each takes the data that labels its classes, and any other takes none."""
    found, several = dict[str, Read](), len(bundle.models) > 1
    for gate in gates:
        if several and (gate.scores or gate.against or gate.threshold is not None or gate.lesions.labels.ulcer):
            folders = " or ".join(str(model.path) for model in bundle.models)
            raise HanetError(f"--scores, --against, --threshold and --ulcer are for one model: give {folders}")
        read = ((model, gate.read(model, progress)) for model in bundle.models)
        if not (fitting := [(model, data) for model, data in read if not several or _has_lesions(data, model)]):
            flagged = [name for model in bundle.models for name in model.manifest.classes.flagged]
            raise HanetError(f"{gate.data} labels none of the classes that {bundle.path} flags: {listing(flagged, 20)}")
        for model, data in fitting:
            if (first := found.setdefault(model.path.name, (gate, data))[0]) is not gate:
                raise HanetError(f"{first.data} and {gate.data} are both for {model.path}: give one")
            if isinstance(data, LabelledSet) and not gate.against:
                data.for_classes(model.manifest.classes).judged()
    return found
