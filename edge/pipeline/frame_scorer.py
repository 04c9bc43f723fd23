"""Scoring single pictures, for a program that has its own source and keeps its own record."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..bundle.folder import Bundle
from ..core.errors import HanetError
from ..core.progress import SILENT, Progress
from ..imaging.frames import Floats, Image, blank_reason, checked_picture
from ..imaging.image_files import read_image
from ..inference.policy import Policy
from .batching import outcomes
from .familiarity import Familiarity
from .plan import resolve_plan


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


class FrameScorer(AbstractContextManager["FrameScorer"]):
    """A bundle's engine in this process, chosen as `stream` chooses it. One thread may use it at a time."""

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
        plan = resolve_plan(
            bundle,
            backend=backend,
            precision=precision,
            threshold=threshold,
            prefilter=False,
            policy=policy,
            progress=progress,
        )
        self.threshold: float = plan.threshold
        self._engine, self._view = plan.engine.open(progress), bundle.manifest.preprocessing
        self._classes, self._familiarity = bundle.manifest.classes, Familiarity(plan.profiles)
        self.backend: str = plan.engine.backend.name
        self.precision: str = plan.engine.precision
        self.warnings: list[str] = plan.warnings
        self.hashes: dict[str, str | None] = plan.hashes

    def score(self, picture: Image | str | Path) -> FrameScore:
        """An image file, or an RGB array of any size: height x width x 3, uint8."""
        if isinstance(picture, str | Path):
            try:
                picture = read_image(Path(picture))
            except HanetError as error:
                return FrameScore("unreadable", reason=str(error))
        frame = self._view.prepare(checked_picture(picture))
        if reason := blank_reason(small := self._view.small_copy(frame), self._view.mask_share):
            return FrameScore("unreadable", reason=reason)
        (outcome,) = outcomes(self._engine.infer(frame[None]), self._classes)
        if outcome.score is None or outcome.cam is None:
            return FrameScore("failed", reason=outcome.reason)
        unfamiliar = self._familiarity.of_picture(small) or self._familiarity.of_embedding(outcome.embedding)
        heat_map, flagged = outcome.cam if outcome.cam.size > 1 else None, outcome.score >= self.threshold
        return FrameScore("scored", outcome.score, flagged, heat_map, label=outcome.label, unfamiliar=unfamiliar)

    def close(self) -> None:
        self._engine.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
