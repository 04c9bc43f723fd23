"""Choosing the frames to calibrate on, and refusing those that cannot do the job."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..edge import Crop, HanetError, Progress, Source
from ..edge.bundle.manifest import Used
from ..edge.bundle.model import Preprocessing
from ..edge.imaging.descriptors import cells, change, describe
from ..edge.imaging.frames import Image, blank_reason, cropped, frame_hash, small_copy
from ..evaluation.label_rows import LabelOptions
from ..evaluation.labels import LabelledSet, case_hash, read_labels
from ..evaluation.places import SUFFIXES
from ..evaluation.tables import TABLE_SUFFIXES

MIN_FRAMES = 20
MAX_FRAMES = 2000
DARKNESS_FLOOR = 65.0
"""Of the median frame's mean grey level. Lit capsule frames lie between 80 and 115."""
_SAME_VIEW = 3.0
"""The mean change, in grey values, below which two frames show one view."""


@dataclass(frozen=True)
class StoredFrame:
    """A prepared frame that waits on disk."""

    path: Path
    digest: str
    case: str | None
    video: str | None

    def load(self) -> Image:
        frame: Image = np.load(self.path)
        return frame


def used(frames: list[StoredFrame]) -> Used:
    return Used.of((f.digest for f in frames), (f.case for f in frames), (f.video for f in frames))


def _pictures(
    data: LabelledSet | Source, random: np.random.Generator
) -> Iterator[tuple[Image | None, str | None, str | None]]:
    """A set's pictures in random order, a recording's in their own; each with its case and video, as hashes."""
    if isinstance(data, Source):
        if data.live:
            raise HanetError("a live source has no end to draw frames from: record it first")
        video = case_hash(Path(data.labels[0]).stem)
        yield from ((capture.image, None, video) for capture in data.captures())
        return
    for place in random.permutation(len(data.samples)):
        try:
            yield (sample := data.samples[place]).read(), sample.case_hash, case_hash(sample.video)
        except HanetError:
            yield None, None, None


def sample_frames(
    data: LabelledSet | Source | Sequence[LabelledSet | Source],
    wanted: int,
    preprocessing: Preprocessing,
    folder: Path,
    progress: Progress,
    crop: Crop | None = None,
    seen: list[StoredFrame] | None = None,
    darkness_floor: float = DARKNESS_FLOOR,
) -> list[StoredFrame]:
    """Up to `wanted` different frames, drawn evenly from all of `data`, in random order. `seen` gets every frame."""
    if not 0 <= darkness_floor <= 255:
        raise HanetError(f"--darkness-floor is {darkness_floor}; expected a grey level from 0 to 255")
    parts = data if isinstance(data, Sequence) else [data]
    for part in parts:
        if isinstance(part, LabelledSet):
            part.require_images(part.samples)
    random, share = np.random.default_rng(0), preprocessing.mask_share
    chosen: list[StoredFrame] = []
    left_out: Counter[str] = Counter()
    usable, previous = 0, None
    digests: set[str] = set()
    counts = [part.count if isinstance(part, Source) else len(part.samples) for part in parts]
    total = wanted if isinstance(data, LabelledSet) else sum(filter(None, counts)) if all(counts) else None
    pictures = (picture for part in parts for picture in _pictures(part, random))
    for image, case, video in progress.track(pictures, "Choosing frames", total):
        if image is None:
            left_out["unreadable"] += 1
            continue
        digest = frame_hash(image)
        if seen is not None:
            seen.append(StoredFrame(folder, digest, case, video))
        if isinstance(data, LabelledSet) and len(chosen) == wanted:
            if seen is None:
                break
            continue
        frame = preprocessing.prepare(cropped(image, crop))
        small = preprocessing.small_copy(frame)
        if blank_reason(small, share):
            left_out["black or blank"] += 1
            continue
        view = cells(small)
        if (previous is not None and change(previous, view, share).mean < _SAME_VIEW) or digest in digests:
            left_out["alike" if describe(small, share).intensity >= darkness_floor else "too dark to tell apart"] += 1
            continue
        previous, usable = view, usable + 1
        slot = len(chosen) if len(chosen) < wanted else int(random.integers(usable))
        if slot < wanted:
            chosen[slot : slot + 1] = [StoredFrame(folder / f"{slot}.npy", digest, case, video)]
            np.save(chosen[slot].path, frame)
            digests.add(digest)
    omitted = ", ".join(f"{count} {why}" for why, count in left_out.most_common())
    _refuse_unfit(chosen, share, omitted, darkness_floor)
    if omitted:
        progress.note(f"Frames left out: {omitted}")
    return [chosen[place] for place in random.permutation(len(chosen))]


def _refuse_unfit(chosen: list[StoredFrame], mask_share: float, omitted: str, darkness_floor: float) -> None:
    intensities: list[float] = []
    views: list[Image] = []
    for stored in chosen:
        small = small_copy(stored.load())
        intensities.append(describe(small, mask_share).intensity)
        view = cells(small)
        if len(views) < MIN_FRAMES and all(change(view, other, mask_share).mean >= _SAME_VIEW for other in views):
            views.append(view)
    if intensities and np.median(intensities) < darkness_floor:
        raise HanetError(
            "the frames are too dark to calibrate on: their typical grey level is "
            f"{np.median(intensities):.0f} of 255, and it "
            f"takes {darkness_floor:g}. Ranges fitted to them would clip every well-lit frame. "
            "If the capsule is always this dark, lower --darkness-floor"
        )
    if len(chosen) < MIN_FRAMES:
        raise HanetError(
            f"too few frames to calibrate on: {len(chosen)} {'is' if len(chosen) == 1 else 'are'} "
            f"usable, and it takes {MIN_FRAMES} (left out: {omitted or 'none'})"
        )
    if len(views) < MIN_FRAMES:
        raise HanetError(
            f"the frames are all alike: they show {len(views)} different views, and calibration takes {MIN_FRAMES}"
        )


def calibration_data(path: Path, labels: LabelOptions | None) -> LabelledSet | Source:
    is_set = path.is_dir() or path.suffix.lower() in (*TABLE_SUFFIXES, *SUFFIXES)
    return read_labels(path, labels) if is_set else Source(path)
