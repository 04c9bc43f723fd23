"""A table of files and the scores that another program gave them."""

import math
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ..edge import HanetError
from ..edge.core.errors import counted, listing
from ..edge.imaging.frames import Floats
from .scoring import Frames
from .tables import parse_number, read_table

_FILE = ("file", "filename", "path", "filepath", "image", "imagepath", "frame", "name")
_SCORE = ("score", "ulcerscore", "probulcer", "ulcerprob", "ulcerprobability", "pulcer", "probability", "prob")
_NEAREST = 1e-12
"""To 0 or 1, which have no log odds."""


class ScoreRow(NamedTuple):
    where: str
    file: str
    score: float


def read_scores(path: Path, option: str, *, unscored: bool = False) -> list[ScoreRow]:
    """With `unscored`, an empty score or `nan` is NaN."""
    table, rows = read_table(path, (*_FILE, *_SCORE)), []
    file, score = table.column(_FILE, option), table.column(_SCORE, option)
    if file is None or score is None:
        wanted = "`file`" if file is None else "`score`, the lesion's probability"
        raise HanetError(f"{table.name} needs a column called {wanted}; it has {listing(table.header, 20)}")
    for row in table.rows:
        where, value = f"{table.name}, row {row.number}", parse_number(row[score].rstrip("% "))
        if unscored and row[score].lower().lstrip("-") in ("", "nan"):
            value = math.nan
        elif value is None or not 0 <= (value := value / (100 if row[score].endswith("%") else 1)) <= 1:
            raise HanetError(f"{where}: the score is {row[score]!r}; expected the lesion's probability, from 0 to 1")
        rows.append(ScoreRow(where, row[file].replace("\\", "/"), value))
    return rows


def _ends(file: str) -> list[tuple[str, ...]]:
    """A path and its ends, from the longest."""
    parts = PurePosixPath(file.casefold()).parts
    return [parts[start:] for start in range(len(parts))]


def log_odds_for(frames: Frames, rows: list[ScoreRow], name: str) -> Floats:
    """A row is for the one frame whose path has the longest end in common with its own. Other rows are left out."""
    by_end: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for place, sample in enumerate(frames.data.samples):
        for end in _ends(str(sample.path.absolute() if sample.path else sample.file)):
            by_end[end].append(place)
    given: dict[object, ScoreRow] = {}
    for row in rows:
        if len(places := next((by_end[end] for end in _ends(row.file) if end in by_end), [])) > 1:
            raise HanetError(
                f"{row.where}: {row.file} could be {len(places)} frames of {frames.name}: give its folder too"
            )
        if places and str((first := given.setdefault(frames.data.samples[places[0]], row)).score) != str(row.score):
            raise HanetError(f"{row.where} and {first.where} give one frame different scores")
    if missing := [sample.file for sample in frames.samples if sample not in given]:
        raise HanetError(
            f"{name} has no row for {counted(len(missing), 'frame')} of {frames.name}: {listing(missing, 3)}"
        )
    scores = np.clip([given[sample].score for sample in frames.samples], _NEAREST, 1 - _NEAREST)
    return np.asarray(np.log(scores) - np.log1p(-scores))
