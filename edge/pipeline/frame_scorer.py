"""Scoring single pictures, for a program that has its own source and keeps its own record."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ..bundle.folder import Bundle, joined_hashes
from ..core.errors import HanetError
from ..core.progress import SILENT, Progress
from ..imaging.frames import Floats, HeatMap, Image, blank_reason, checked_picture
from ..imaging.image_files import read_image
from ..inference.policy import Policy
from ..inference.running import InProcess
from .plan import each_once, resolve_plans
from .stages import leading, merged


@dataclass(frozen=True)
class FrameScore:
    """Unless it is `scored`, it has a `reason` and no `score`: a frame that was not scored is not a normal frame."""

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
        engine = {"backend": backend, "precision": precision}
        plans = resolve_plans(bundle, **engine, threshold=threshold, prefilter=False, policy=policy, progress=progress)
        with ExitStack() as opened:
            engines = (InProcess(opened.enter_context(plan.engine.open(progress))) for plan in plans)
            self._models = [replace(plan, alarm=None).stages(engines, named=len(plans) > 1) for plan in plans]
            self._opened = opened.pop_all()
        self._views = [plan.bundle.manifest.preprocessing for plan in plans]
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
        picture, outcomes = checked_picture(picture), []
        for stages, view in zip(self._models, self._views, strict=True):
            if reason := blank_reason(small := view.small_copy(frame := view.prepare(picture)), view.mask_share):
                return FrameScore("unreadable", reason=reason)
            outcomes.append(stages.judged(stages.outcome(stages.prepare(frame, small))))
        heat_map = lead.cam if (lead := leading(outcomes)).cam is not None and lead.cam.size > 1 else None
        return FrameScore(**merged(outcomes), heat_map=heat_map, region=lead.region)

    def close(self) -> None:
        self._opened.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
