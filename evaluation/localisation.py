"""Whether heat maps point to the lesion, and how far another precision moves a model's regions."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..edge.imaging.frames import Floats
from .metrics import Estimate, Flags, estimate, ratio


@dataclass(frozen=True)
class Pointed:
    """What an engine shows of one lesion frame."""

    case: str | None
    hit: bool | None
    """Whether its heat map's peak lies on the lesion, if the labels say where that is."""
    chance: float
    """The lesion's share of the frame."""
    region: bytes | None
    side: int

    @classmethod
    def of(cls, cam: Floats, region: Flags | None, lesion: Flags | None, case: str | None) -> "Pointed":
        """Of a flat peak, as a box has, the place nearest to its middle counts."""
        packed, hit = None if region is None else zlib.compress(region.tobytes()), None
        if lesion is not None and cam.size > 1:
            peaks = np.argwhere((cam := np.nan_to_num(cam)) == cam.max())
            peak = peaks[np.hypot(*(peaks - peaks.mean(0)).T).argmin()]
            hit = bool(lesion[tuple(((peak + 0.5) * len(lesion) / len(cam)).astype(int))])
        return cls(case, hit, 0 if lesion is None else float(lesion.mean()), packed, len(cam))

    def places(self) -> Flags:
        return np.frombuffer(zlib.decompress(self.region or b""), bool).reshape(self.side, -1)


@dataclass(frozen=True)
class Localisation:
    placed_frames: int = 0
    peak_on_lesion: Estimate | None = None
    reference_peak_on_lesion: float | None = None
    by_chance: float | None = None
    region_frames: int = 0
    """The lesion frames that the reference flags."""
    median_overlap: float | None = None
    least_overlap: float | None = None
    """Intersection over union, with the reference's region."""
    median_shift: float | None = None
    largest_shift: float | None = None
    """Of a region's centre, as a share of the frame's side."""

    @classmethod
    def measure(cls, reference: Mapping[int, Pointed], engine: Mapping[int, Pointed], flags: Flags) -> "Localisation":
        """By each frame's place. Regions are compared on the frames that `flags` marks."""
        own, hits = [each for each in engine.values() if each.hit is not None], {}
        if own:
            hit, theirs = np.array([e.hit for e in own]), [e.hit for e in reference.values() if e.hit is not None]
            share = estimate(lambda weights: {"": ratio(float(weights @ hit), weights.sum())}, [e.case for e in own])
            hits = {
                "placed_frames": len(own),
                "peak_on_lesion": share[""].as_share_of(len(own)),
                "reference_peak_on_lesion": float(np.mean(theirs)) if theirs else None,
                "by_chance": float(np.mean([each.chance for each in own])),
            }
        overlaps, shifts = [], []
        for place in (place for place, each in engine.items() if flags[place] and each.region):
            before, after = reference[place].places(), engine[place].places()
            overlaps.append(float((before & after).sum() / max((before | after).sum(), 1)))
            if before.any() and after.any():
                shifts.append(float(np.hypot(*(np.argwhere(after).mean(0) - np.argwhere(before).mean(0)))) / len(after))
        spread = [float(np.median(overlaps)), min(overlaps), float(np.median(shifts)), max(shifts)] if shifts else []
        names = "median_overlap", "least_overlap", "median_shift", "largest_shift"
        return cls(**hits, region_frames=len(overlaps), **dict(zip(names, spread, strict=False)))  # type: ignore[arg-type]

    def in_words(self) -> list[str]:
        said = []
        if self.peak_on_lesion:
            said.append(
                f"The heat map's peak lies on the lesion in {self.peak_on_lesion:.3f} of {self.placed_frames} frames, "
                f"where chance gives {self.by_chance:.3f}."
            )
        if self.median_overlap is not None:
            said.append(
                f"On {self.region_frames} flagged frames, its regions overlap the reference's by "
                f"{self.median_overlap:.3f} at the median and {self.least_overlap:.3f} at least. "
                f"Their centres move by {self.median_shift:.1%} "
                f"of the side at the median, and {self.largest_shift:.1%} at most. No criterion bounds that."
            )
        return said
