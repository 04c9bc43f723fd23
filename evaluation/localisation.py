"""Whether heat maps point to the lesion, and how far another precision moves a model's regions."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np

from ..edge.imaging.frames import Floats
from .metrics import Flags, estimate_ratio

_WORDS = {
    "placed_frames": "The heat map's peak lies on the lesion in {peak_on_lesion:.3f} of {placed_frames} frames, "
    "where chance gives {by_chance:.3f}.",
    "region_frames": "On {region_frames} flagged frames, its regions overlap the reference's by {median_overlap:.3f} "
    "at the median and {least_overlap:.3f} at least. Their centres move by {median_shift:.1%} of the side at the "
    "median, and {largest_shift:.1%} at most. No criterion bounds that.",
}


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


def localisation(reference: Mapping[int, Pointed], engine: Mapping[int, Pointed], flags: Flags) -> dict[str, Any]:
    """By each frame's place. Regions are compared where `flags` is set, and shifts are shares of the frame's side."""
    found, overlaps, shifts = dict[str, Any](), [], []
    if own := [each for each in engine.values() if each.hit is not None]:
        share = estimate_ratio([bool(each.hit) for each in own], 1, [each.case for each in own]).as_share_of(len(own))
        found |= {"placed_frames": len(own), "peak_on_lesion": share, "by_chance": fmean(each.chance for each in own)}
    if theirs := [each.hit for each in reference.values() if each.hit is not None]:
        found["reference_peak_on_lesion"] = fmean(theirs)
    for place in (place for place, each in engine.items() if flags[place] and each.region):
        before, after = reference[place].places(), engine[place].places()
        overlaps.append(float((before & after).sum() / max((before | after).sum(), 1)))
        if before.any() and after.any():
            shifts.append(float(np.hypot(*(np.argwhere(after).mean(0) - np.argwhere(before).mean(0)))) / len(after))
    if shifts:
        found |= {"region_frames": len(overlaps), "median_overlap": median(overlaps), "least_overlap": min(overlaps)}
        found |= {"median_shift": median(shifts), "largest_shift": max(shifts)}
    return found


def in_words(found: Mapping[str, Any]) -> list[str]:
    return [words.format_map(found) for name, words in _WORDS.items() if name in found]
