"""`--expect`: the scores that the user's own pipeline gave some pictures."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..edge import CheckFailedError, Crop, HanetError, Progress
from ..edge.bundle.manifest import Setting
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.bundle.readout import score_of
from ..edge.core.lazy import cv2
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import Image, cropped, full_size
from ..edge.imaging.image_files import read_image
from ..evaluation.label_rows import LabelRow
from ..evaluation.locator import Locator
from ..evaluation.score_tables import read_scores
from .conventions import other_views
from .foreign import ForeignModel, log_odds_of
from .preprocessing import SETTINGS, as_options, differences

TOLERANCE = 0.05
"""How far another way of resizing moves a score."""
_WIDE = 0.5
_MOST_ROWS, _ROUGH_ROWS = 200, 12


def _resized(picture: Image, size: int) -> Iterator[Image]:
    """By our own way, then by those of OpenCV and TensorFlow, and of Pillow and torchvision."""
    from PIL.Image import Resampling, fromarray

    yield picture
    yield np.asarray(cv2.resize(picture, (size, size)), np.uint8)
    for way in (Resampling.BILINEAR, Resampling.BICUBIC, Resampling.NEAREST):
        yield np.asarray(fromarray(picture).resize((size, size), way))


class Expected:
    """A long table is sampled evenly over its scores."""

    def __init__(self, path: Path, crop: Crop | None, model: ForeignModel) -> None:
        self.crop, self.model = crop, model
        rows, locator = [], Locator(path.absolute().parent)
        for where, file, value in read_scores(path, "--expect"):
            if not (found := locator.find(LabelRow(where, file, ()), lambda *_: False)):
                raise HanetError(f"{where}: {file} cannot be found: give its path from the table's folder")
            rows.append((value, found))
        rows = sorted(rows)[:: -(-len(rows) // _MOST_ROWS)]
        self.name, self.scores, self.files = path.name, np.array([row[0] for row in rows]), [row[1] for row in rows]

    def _error(self, view: Preprocessing, classes: Classes, row: int, picture: Image) -> float:
        score = score_of(log_odds_of(self.model.logits(view, [picture]), classes))[0]
        return float(np.nan_to_num(abs(score - self.scores[row]), nan=1))

    def _picture(self, row: int) -> Image:
        return full_size(cropped(read_image(self.files[row]), self.crop))

    def nearest(
        self, own: Preprocessing, classes: Sequence[Classes], doubted: Collection[Setting]
    ) -> tuple[Preprocessing, Classes]:
        """The usual settings that come closest on a few rows, changed one after the other."""
        pictures = {
            row: self._picture(row) for row in range(0, len(self.files), max(1, len(self.files) // _ROUGH_ROWS))
        }
        errors: dict[tuple[Preprocessing, Classes], float] = {}
        best = own, classes[0]
        for _ in range(2):
            for view, named in itertools.product((best[0], *other_views(self.model, best[0], doubted)), classes):
                with suppress(HanetError):  # The model cannot take that size.
                    if (view, named) not in errors:
                        errors[view, named] = sum(self._error(view, named, *row) for row in pictures.items())
            best = min(errors, key=errors.__getitem__, default=best)
        return best

    def _is_reproduced(self, view: Preprocessing, classes: Classes, progress: Progress = SILENT) -> bool:
        """Whether each score is, by some usual way of resizing."""
        return all(
            any(self._error(view, classes, row, each) <= TOLERANCE for each in _resized(self._picture(row), view.size))
            for row in progress.track(range(len(self.files)), f"Scoring {self.name}", len(self.files))
        )

    def check(self, view: Preprocessing, classes: Sequence[Classes], reverse: str | None, progress: Progress) -> None:
        """`classes` are the model's, and then any that the option `reverse` would give."""
        if not self._is_reproduced(view, classes[0], progress):
            other, named = self.nearest(view, classes, SETTINGS)
            options = f"{'' if named == classes[0] else reverse} {as_options(other, differences(view, other))}"
            advice = f"With `{options.strip()}` it does"
            if not self._is_reproduced(other, named):
                advice = "No usual setting does: compare its size, mask and normalisation with your pipeline's"
            errors = [self._error(view, classes[0], row, self._picture(row)) for row in range(len(self.files))]
            raise CheckFailedError(
                f"the model does not reproduce {self.name}: {self.files[np.argmax(errors)].name} is off by "
                f"{max(errors):.3f}, where resizing explains {TOLERANCE}. {advice}"
            )
        # A model that is given wrong colours often scores every frame low, as it should score normal ones.
        others = other_views(self.model, view, ("normalisation", "channels")) if np.ptp(self.scores) < _WIDE else []
        if any(self._is_reproduced(other, classes[0]) for other in others):
            raise HanetError(
                f"{self.name} proves nothing: its scores span only {self.scores[0]:.2f} to {self.scores[-1]:.2f}, "
                "and a wrong setting gives them too. Add frames that score high, and some that score low"
            )
