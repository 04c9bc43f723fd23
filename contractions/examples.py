"""Labelled recordings, as windows to learn from."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..edge import HanetError, Progress, Reading
from ..edge.bundle.model import Classes
from ..edge.imaging.frames import Floats
from ..evaluation.metrics import Flags
from ..evaluation.recordings import open_recordings, read_positives
from .features import REACH, Windows, read_descriptors

MIN_CONTRACTIONS = 20
_MIN_GROUPS = 3
CONTRACTIONS = Classes(names=("normal", "contraction"), flagged=("contraction",))


@dataclass(frozen=True)
class LabelledVideo:
    """A window is positive if it is centred on a label. One that only overlaps a label is neither, and is left out."""

    windows: Windows
    truth: Flags
    frames: int
    contractions: int
    """Every label, including any too near an end or a gap to have a window. Those count as missed."""

    @classmethod
    def label(cls, windows: Windows, labels: Collection[int], span: range) -> "LabelledVideo":
        near = {label + offset for label in labels for offset in range(-REACH, REACH + 1)}
        truth = np.isin(windows.centres, list(labels))
        kept = (truth | ~np.isin(windows.centres, list(near))) & np.isin(windows.centres, span)
        return cls(windows[kept], truth[kept], len(span), sum(label in span for label in labels))

    @classmethod
    def join(cls, videos: Sequence["LabelledVideo"]) -> "LabelledVideo":
        arrays = ((v.windows.centres, v.windows.sequences, v.windows.variance, v.truth) for v in videos)
        *windows, truth = map(np.concatenate, zip(*arrays, strict=True))
        return cls(Windows(*windows), truth, sum(v.frames for v in videos), sum(v.contractions for v in videos))


@dataclass(frozen=True)
class Examples:
    videos: Sequence[LabelledVideo]
    synthetic: bool
    warnings: list[str]


def _cut(descriptors: Floats, labels: Sequence[int], parts: int) -> list[LabelledVideo]:
    """Cuts fall halfway between two contractions, and give each part as many."""
    windows = Windows.over(descriptors)
    places = sorted({len(labels) * part // parts for part in range(1, parts)} - {0})
    edges = [0, *((labels[place - 1] + labels[place] + 1) // 2 for place in places), len(descriptors)]
    return [LabelledVideo.label(windows, labels, range(start, stop)) for start, stop in itertools.pairwise(edges)]


def read_examples(
    recordings: Sequence[str | Path],
    labels: str | Path,
    reading: Reading,
    progress: Progress,
    frame_numbers: str | None = None,
) -> Examples:
    """A label is the frame at which a contraction is most closed."""
    sources = open_recordings(recordings)
    exams, notes = read_positives(Path(labels), sources, CONTRACTIONS, reading, frame_numbers, ranges=False)
    read = {path: read_descriptors(source, reading, progress) for path, source in sources.items()}
    closed = {path: exams[path].lesion_frames(len(descriptors)) for path, descriptors in read.items()}
    parts = 1 if sum(map(bool, closed.values())) >= _MIN_GROUPS else _MIN_GROUPS
    videos = [video for path in read for video in _cut(read[path], closed[path], parts)]
    whole = LabelledVideo.join(videos)
    positives, warnings = int(whole.truth.sum()), []
    if positives < MIN_CONTRACTIONS:
        raise HanetError(
            f"too few contractions to learn from: {positives} of the {whole.contractions} labels have a whole window "
            f"of 9 readable frames, and it takes {MIN_CONTRACTIONS}"
        )
    if len(whole.truth) < 2 * positives:
        raise HanetError("nearly every window is a contraction: label only the frame where each is most closed")
    if lost := whole.contractions - positives:
        warnings.append(f"{lost} contractions lie too near an end or a gap, and count as missed")
    if parts > 1:
        warnings.append("with under 3 labelled recordings, thirds of each stand in for videos: results are optimistic")
    warnings += notes
    warnings += [f"{path.name} has no labels, and is taken to hold no contraction" for path in read if not closed[path]]
    return Examples(videos, any(source.synthetic for source in sources.values()), warnings)
