"""Scoring single pictures, for a program that has its own source and keeps its own record."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..backends.base import Engine
from ..bundle.folder import Bundle, joined_hashes
from ..core.errors import HanetError
from ..core.progress import SILENT, Progress
from ..imaging.frames import Floats, HeatMap, Image, blank_reason, checked_picture
from ..imaging.image_files import read_image
from ..inference.policy import Policy
from .batching import Outcome, outcomes
from .familiarity import Familiarity
from .merging import ModelResult, leading, merged
from .plan import Plan, each_once, resolve_plans


@dataclass(frozen=True)
class FrameScore:
    """Unless it is `scored`, only `reason` says anything: a frame that was not scored is not a normal frame."""

    status: Literal["scored", "unreadable", "failed"]
    score: float | None = None
    flagged: bool | None = None
    heat_map: Floats | None = None
    """Over the picture's centre square: each place's evidence for a flag. Some models have none."""
    reason: str | None = None
    label: str | None = None
    """The likeliest of the classes that raise a flag."""
    unfamiliar: str | None = None
    """Why it is unlike the frames that the bundle knows. Its flag counts, but its low score shows nothing."""
    scores: dict[str, float] | None = None
    """Of each class that raises a flag."""
    region: HeatMap | None = None
    """Of a segmenter or a detector: the places that it points to, as booleans. `heat_map` has their probabilities."""


@dataclass
class _Model:
    plan: Plan
    engine: Engine
    name: str
    familiarity: Familiarity = field(init=False)

    def __post_init__(self) -> None:
        self.familiarity = Familiarity(self.plan.profiles)

    def result(self, picture: Image) -> tuple[ModelResult, Floats | None]:
        manifest, threshold = self.plan.bundle.manifest, self.plan.threshold
        frame = (view := manifest.preprocessing).prepare(picture)
        if reason := blank_reason(small := view.small_copy(frame), view.mask_share):
            return ModelResult(Outcome("unreadable", reason), None, None, threshold), None
        (outcome,) = outcomes(prediction := self.engine.infer(frame[None]), manifest.readout)
        if outcome.score is None:
            return ModelResult(outcome, None, None, threshold, self.name), None
        unfamiliar = self.familiarity.of_picture(small) or self.familiarity.of_embedding(outcome.embedding)
        result = ModelResult(outcome, outcome.score >= threshold, unfamiliar, threshold, self.name)
        return result, prediction.cam[0] if prediction.cam[0].size > 1 else None


class FrameScorer(AbstractContextManager["FrameScorer"]):
    """A bundle's engines in this process, chosen as `stream` chooses them. One thread may use it at a time."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        backend: str = "auto",
        precision: str = "auto",
        threshold: float | None = None,
        policy: Policy | None = None,
        progress: Progress = SILENT,
    ) -> None:
        plans = resolve_plans(
            bundle,
            backend=backend,
            precision=precision,
            threshold=threshold,
            prefilter=False,
            policy=policy,
            progress=progress,
        )
        with ExitStack() as opened:
            engines = (opened.enter_context(plan.engine.open(progress)) for plan in plans)
            self._models = [_Model(plan, next(engines), plan.name * (len(plans) > 1)) for plan in plans]
            self._opened = opened.pop_all()
        self.threshold: float = plans[0].threshold
        self.thresholds = {name: value for plan in plans for name, value in plan.thresholds.items()}
        self.backend = each_once(plan.engine.backend.name for plan in plans)
        self.precision = each_once(plan.engine.precision for plan in plans)
        self.warnings = list(dict.fromkeys(warning for plan in plans for warning in plan.warnings))
        self.hashes = joined_hashes([plan.hashes for plan in plans])

    def score(self, picture: Image | str | Path) -> FrameScore:
        """An image file, or an RGB array of any size: height x width x 3, uint8."""
        if isinstance(picture, str | Path):
            try:
                picture = read_image(Path(picture))
            except HanetError as error:
                return FrameScore("unreadable", reason=str(error))
        picture = checked_picture(picture)
        results, maps = zip(*(model.result(picture) for model in self._models), strict=True)
        lead, fields = leading(results), merged(results)
        if not (fields["status"] == "scored" or lead.flagged):
            reason = fields["reason"] or next(each.outcome.reason for each in results if each.outcome.reason)
            return FrameScore(fields["status"], reason=reason, scores=fields["scores"])
        heat_map = next(cam for each, cam in zip(results, maps, strict=True) if each is lead)
        region = lead.outcome.cam if lead.outcome.cam is not None and lead.outcome.cam.dtype == bool else None
        return FrameScore(**fields, heat_map=heat_map, region=region)

    def close(self) -> None:
        self._opened.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
