"""Making candidates, cheapest first, until the time is up: precision, pruning, size, distillation, and a screen."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..benchmarks.sweep import Sweep
from ..calibration.screen import fit_screen
from ..calibration.threshold import DEFAULT_SENSITIVITY, tune_on
from ..edge import Bundle, HanetError, Progress, Reading, Source
from ..edge.bundle.folder import write_manifest
from ..edge.core.errors import require
from ..edge.inference.engines import candidates
from ..evaluation.labels import LabelledSet
from ..evaluation.scoring import Frames
from ..export import ExportOptions
from .candidates import Assessor, Candidate

_Item = TypeVar("_Item")
_KEEPS = (0.5, 0.25)
_SMALLER = 5 / 7
_STUDENTS = ((0.5, 1), (0.25, 1), (0.25, 6 / 7), (0.25, 5 / 7), (0.25, 4 / 7))
"""The share of the multiplications and of the side, slowest first. The search begins in the middle.

For the same saving, fewer pixels cost more accuracy than fewer channels.
"""
_STUDENT_FRAMES = 4000
EPOCHS = 12


class _TimeIsUpError(Exception):
    pass


class Deadline(Progress):
    """Passes progress on, and ends a job at its first step after the time is up."""

    def __init__(self, progress: Progress, minutes: float) -> None:
        self._progress, self._end = progress, time.monotonic() + 60 * minutes

    @property
    def left_s(self) -> float:
        return self._end - time.monotonic()

    def track(self, items: Iterable[_Item], label: str, total: int | None = None) -> Iterator[_Item]:
        for item in self._progress.track(items, label, total):
            if self.left_s <= 0:
                raise _TimeIsUpError
            yield item

    def note(self, message: str) -> None:
        self._progress.note(message)


@dataclass
class Search:
    """`base` is a copy of the original, calibrated and tuned. Every other bundle is made in `work`."""

    base: Bundle
    assessor: Assessor
    unlabelled: LabelledSet | Source
    choosing: Frames
    work: Path
    clock: Deadline
    found: list[Candidate] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    _pruned: dict[float, Bundle] = field(default_factory=dict)

    @property
    def accepted(self) -> list[Candidate]:
        return [candidate for candidate in self.found if not candidate.shortfalls]

    def _frames(self, bundle: Bundle) -> Frames:
        own, view = self.choosing, bundle.manifest.preprocessing
        return (
            own if view == own.preprocessing else Frames(own.data, view, self.assessor.progress, own.crop, own.classes)
        )

    def _add(self, candidate: Candidate) -> bool:
        self.found.append(candidate)
        said = "; ".join(candidate.shortfalls) or "it meets the criteria on the cases that choose"
        self.clock.note(f"Tried {candidate.name}: {said}.")
        return not candidate.shortfalls

    def precisions(self) -> None:
        """These are tried whatever the time."""
        for spec in candidates(self.base, self.assessor.original.backend.name):
            self._add(self.assessor.assess(spec, "", self.choosing))

    def _try(self, how: str, make: Callable[[Path], object]) -> bool | None:
        """Whether that network meets the criteria in its fastest precision. None if it was not made."""
        folder, base = self.work / f"candidate-{len(self.found) + len(self.not_tried)}", self.base.manifest
        try:
            if self.clock.left_s <= 0:
                raise _TimeIsUpError
            require("export")
            self.clock.note(f"Making a candidate: {how}. {math.ceil(self.clock.left_s / 60)} min are left.")
            make(folder)
            kept = {"criteria": self.assessor.criteria, "loosened": base.loosened, "split": base.split}
            write_manifest(folder, Bundle(folder).manifest.model_copy(update=kept))
            frames, wanted = self._frames(made := Bundle(folder)), base.threshold and base.threshold.wanted_sensitivity
            tune_on(made, frames, wanted or DEFAULT_SENSITIVITY, Reading().period, self.assessor.progress)
            spec = next(candidates(made, self.assessor.original.backend.name))
            return self._add(self.assessor.assess(spec, how, frames))
        except (HanetError, _TimeIsUpError) as error:
            self.not_tried.append(f"{how}: {str(error) or 'the time was up'}")
            return None

    def _size(self, share: float) -> int:
        whole = self.base.manifest.preprocessing.size
        return min(max(64, 16 * round(share * whole / 16)), whole)

    def _prune(self, keep: float, out: Path) -> None:
        from ..training.pruning import prune
        from ..training.students import Unlabelled

        prune(self.base, Unlabelled([self.unlabelled], self.choosing.crop), keep, out, self.clock)
        self._pruned[keep] = Bundle(out)

    def _resize(self, start: Bundle, size: int, out: Path) -> None:
        sweep = Sweep(start.path, [size], ExportOptions(), self.work, None, DEFAULT_SENSITIVITY)
        next(sweep.bundles(self.unlabelled, self.clock, self.choosing.crop)).path.rename(out)

    def _distil(self, keep: float, size: int, out: Path) -> None:
        from ..training.distillation import choose_student, distil
        from ..training.settings import Settings
        from ..training.students import Unlabelled

        start = str(self._pruned[keep].path) if keep in self._pruned else None
        student = choose_student(
            self.base, None, Settings("quick", start, ExportOptions(size=size), EPOCHS), "auto", self.clock
        )
        teacher = next((each.plan.engine for each in self.accepted if not each.how), self.assessor.original)
        distil(teacher, student, Unlabelled([self.unlabelled], self.choosing.crop), out, most=_STUDENT_FRAMES)

    def _prune_to(self, keep: float) -> bool | None:
        return self._try(f"pruned to {keep:.0%}", partial(self._prune, keep))

    def other_networks(self) -> None:
        """Each way goes on for as long as its candidates meet the criteria."""
        best, whole, work = None, self.base.manifest.preprocessing.size, 1.0
        for keep in _KEEPS:
            if not self._prune_to(keep):
                break
            best, work = self.found[-1], keep
        if (size := self._size(_SMALLER)) < whole:
            start, how = (best.plan.bundle, f"{best.how} and ") if best else (self.base, "")
            if self._try(f"{how}resized to {size} pixels", partial(self._resize, start, size)):
                work *= (size / whole) ** 2
        self._students(work)

    def _students(self, work: float) -> None:
        """Towards faster ones if the first meets the criteria, and otherwise towards slower ones.

        `work` is the share of the multiplications that the best network so far takes. A student must take less.
        """
        whole, sized = self.base.manifest.preprocessing.size, [(keep, self._size(side)) for keep, side in _STUDENTS]
        ladder = [(keep, size) for keep, size in sized if (keep if self._pruned else 1) * (size / whole) ** 2 < work]
        place, step, took_s, tried = len(ladder) // 2, 0, 0.0, set()
        while 0 <= place < len(ladder):
            keep, size = ladder[place]
            if self._pruned and keep not in self._pruned and self.clock.left_s > took_s:
                self._prune_to(keep)
            how = f"{f'pruned to {keep:.0%} and ' * (keep in self._pruned)}distilled at {size} pixels"
            if how not in tried:
                tried.add(how)
                if (left_s := self.clock.left_s) < took_s:
                    self.not_tried.append(f"{how}: too little time was left")
                    return
                if (met := self._try(how, partial(self._distil, keep, size))) is None or step == (-1 if met else 1):
                    return
                step, took_s = 1 if met else -1, left_s - self.clock.left_s
            place += step

    def screen(self, best: Candidate) -> None:
        """The fastest network that cannot replace the best one may still stand in front of it."""
        size, progress = best.plan.engine.size, self.assessor.progress
        smaller = [each for each in self.found if each.how and each.rate > best.rate and each.plan.engine.size <= size]
        if not smaller:
            return
        small, spec = max(smaller, key=lambda each: each.rate).plan.bundle, best.plan.engine
        copy = Bundle(shutil.copytree(spec.bundle.path, self.work / "screened"))
        try:
            options: dict[str, Any] = {"backend": spec.backend.name, "precision": spec.precision}
            fit = fit_screen(copy, small, [self.choosing.data], **options, reading=best.plan.reading, progress=progress)
            if fit.reason:
                raise HanetError(fit.reason)
        except HanetError as error:
            self.not_tried.append(f"a screen: {error}")
        else:
            spec = next(candidates(copy, **options))
            self._add(self.assessor.assess(spec, best.how, self._frames(copy), screened=True))
