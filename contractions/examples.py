"""Labelled recordings, as windows to learn from."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..edge import HanetError, Progress, Reading
from ..edge.bundle.manifest import Classes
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
        kept = (
            (truth | ~np.isin(windows.centres, list(near)))
            & (windows.centres >= span.start)
            & (windows.centres < span.stop)
        )
        return cls(windows[kept], truth[kept], len(span), sum(label in span for label in labels))

    @classmethod
    def join(cls, videos: Sequence["LabelledVideo"]) -> "LabelledVideo":
        return cls(
            Windows.join([video.windows for video in videos]),
            np.concatenate([video.truth for video in videos]),
            sum(video.frames for video in videos),
            sum(video.contractions for video in videos),
        )


@dataclass(frozen=True)
class Examples:
    videos: Sequence[LabelledVideo]
    synthetic: bool = False
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def label(cls, recordings: Sequence[tuple[Floats, Sequence[int]]], synthetic: bool = False) -> "Examples":
        """From each recording's descriptors and the frames at which its contractions are most closed."""
        parts = 1 if sum(bool(labels) for _, labels in recordings) >= _MIN_GROUPS else _MIN_GROUPS
        videos = []
        for descriptors, labels in recordings:
            windows = Windows.over(descriptors)
            # Cuts fall halfway between two contractions, and give each part as many.
            places = sorted({len(labels) * part // parts for part in range(1, parts)} - {0})
            edges = [0, *((labels[place - 1] + labels[place] + 1) // 2 for place in places), len(descriptors)]
            videos += [
                LabelledVideo.label(windows, labels, range(start, stop)) for start, stop in itertools.pairwise(edges)
            ]
        whole = LabelledVideo.join(videos)
        positives, warnings = int(whole.truth.sum()), []
        if positives < MIN_CONTRACTIONS:
            raise HanetError(
                f"too few contractions to learn from: {positives} of the "
                f"{whole.contractions} labels have a whole window "
                f"of 9 readable frames, and it takes {MIN_CONTRACTIONS}"
            )
        if len(whole.truth) < 2 * positives:
            raise HanetError("nearly every window is a contraction: label only the frame where each is most closed")
        if positives < whole.contractions:
            warnings.append(
                f"{whole.contractions - positives} contractions lie too near an end or a gap, and count as missed"
            )
        if parts > 1:
            warnings.append(
                "with under 3 labelled recordings, thirds of each stand in for videos: results are optimistic"
            )
        return cls(videos, synthetic, warnings)


def read_examples(
    recordings: Sequence[str | Path],
    labels: str | Path,
    reading: Reading,
    progress: Progress,
    frame_numbers: str | None = None,
) -> Examples:
    sources = open_recordings(recordings)
    exams, warnings = read_positives(Path(labels), sources, CONTRACTIONS, reading, frame_numbers, ranges=False)
    read = {path: read_descriptors(source, reading, progress) for path, source in sources.items()}
    labelled = [(descriptors, exams[path].lesion_frames(len(descriptors))) for path, descriptors in read.items()]
    examples = Examples.label(labelled, any(source.synthetic for source in sources.values()))
    examples.warnings.extend(warnings)
    examples.warnings.extend(
        f"{path.name} has no labels, and is taken to hold no contraction"
        for path, (_, frames) in zip(read, labelled, strict=True)
        if not frames
    )
    return examples
