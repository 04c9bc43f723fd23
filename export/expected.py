"""`--expect`: the scores that the user's own pipeline gave some pictures."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..edge import Crop, HanetError, Progress
from ..edge.backends.base import score_of
from ..edge.bundle.manifest import Classes, Preprocessing
from ..edge.core.errors import listing
from ..edge.imaging.frames import Floats, Image, cropped
from ..edge.imaging.image_files import read_image
from ..evaluation.label_rows import LabelRow
from ..evaluation.locator import Locator
from ..evaluation.tables import parse_number, read_table
from .foreign import ForeignModel, margins_of

TOLERANCE = 0.05
"""How far another way of resizing moves a score."""
_FILE = ("file", "filename", "path", "filepath", "image", "imagepath", "frame", "name")
_SCORE = ("score", "probability", "prob", "confidence", "p")
_MOST_ROWS, _ROUGH_ROWS = 200, 12


class Expected:
    """A long table is sampled evenly over its scores."""

    def __init__(self, path: Path) -> None:
        table = read_table(path, (*_FILE, *_SCORE))
        file, score = table.column(_FILE, "--expect"), table.column(_SCORE, "--expect")
        if file is None or score is None:
            raise HanetError(f"{table.name} needs the columns file and score; it has {listing(table.header, 20)}")
        rows, locator = [], Locator(path.absolute().parent)
        for row in table.rows:
            where, value = f"{table.name}, row {row.number}", parse_number(row[score].rstrip("% "))
            if value is None or not 0 <= (value := value / (100 if row[score].endswith("%") else 1)) <= 1:
                raise HanetError(
                    f"{where}: the score is {row[score]!r}; expected the lesion's probability, from 0 to 1"
                )
            if not (found := locator.find(LabelRow(where, row[file].replace("\\", "/"), ()), lambda *_: False)):
                raise HanetError(f"{where}: {row[file]} is not in the table's folder, or below it")
            rows.append((value, found))
        rows = sorted(rows)[:: -(-len(rows) // _MOST_ROWS)]
        self.name, self.scores, self.files = table.name, np.array([row[0] for row in rows]), [row[1] for row in rows]

    def errors(
        self,
        model: ForeignModel,
        view: Preprocessing,
        classes: Classes,
        crop: Crop | None,
        progress: Progress,
        step: int = 1,
    ) -> Floats:
        """Of every `step`th row: with the classes as they are named, and with the other ones flagged."""

        def pictures() -> Iterator[Image]:
            for path in progress.track(self.files[::step], f"Scoring {self.name}", len(self.files[::step])):
                yield cropped(read_image(path), crop)

        scores = score_of(margins_of(model.logits(view, pictures()), classes))
        return np.asarray(np.nan_to_num(np.abs(np.array([scores, 1 - scores]) - self.scores[::step]), nan=1))

    @staticmethod
    def holds(errors: Floats) -> bool:
        return bool(errors.max() <= TOLERANCE)

    @property
    def rough_step(self) -> int:
        return max(1, len(self.files) // _ROUGH_ROWS)
