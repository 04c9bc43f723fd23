"""Each frame of a gate as a row of a table, from which a reviewer can count again."""

import math
from collections.abc import Iterator
from pathlib import Path

from ..edge.bundle.readout import score_of
from ..edge.rendering.spreadsheets import write_csv
from ..evaluation.verification import Verification

_COLUMNS = "frame", "label", "case", "reference_score", "engine_score", "flagged"


def _rows(gate: Verification) -> Iterator[dict[str, object]]:
    frames, by_class = gate.frames, gate.frames.by_class
    scores = score_of(gate.engine if gate.unscreened is None else gate.unscreened)
    flags = score_of(gate.engine) >= gate.plan.threshold if gate.flags is None else gate.flags
    columns = zip(frames.truth, frames.cases, score_of(gate.reference), scores, flags, strict=True)
    for place, (lesion, case, reference, score, flag) in enumerate(columns):
        classes = "; ".join(name for name, members in by_class.items() if members[place])
        label = (classes or frames.classes.lesion) if lesion else "normal"
        row = frames.origin(place)[1], label, case, float(reference), None if math.isnan(score) else float(score)
        yield dict(zip(_COLUMNS, (*row, int(flag)), strict=True))


def write_frame_scores(gate: Verification, path: Path) -> None:
    """The score is the engine's own, and the flag the whole plan's: a shortcut may withhold it."""
    write_csv(path, _COLUMNS, _rows(gate))
