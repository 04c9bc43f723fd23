"""The frames that a model's preprocessing is measured on and tried on. None of them is the gate's."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..edge import Crop, HanetError, Source
from ..edge.bundle.model import Classes
from ..edge.imaging.frames import Image, blank_reason, cropped, full_size, small_copy
from ..evaluation.labels import LabelledSet, Sample

_PICTURES = 96


def _shuffled(samples: Sequence[Sample]) -> list[Sample]:
    return [samples[place] for place in np.random.default_rng(0).permutation(len(samples))]


@dataclass(frozen=True)
class Evidence:
    sets: Sequence[LabelledSet | Source] = ()
    """Labels are taken from the earlier ones first, so the frames that the model was trained on should come last."""
    crop: Crop | None = None

    def read(self, sample: Sample) -> Image:
        return cropped(sample.read(), self.crop)

    def _offered(self) -> Iterator[Image]:
        labelled = [each for each in self.sets if isinstance(each, LabelledSet)]
        for each in labelled:
            each.require_images(each.samples)
        for sample in _shuffled([sample for each in labelled for sample in each.samples]):
            try:
                yield self.read(sample)
            except HanetError:  # The step that the set is for reports it.
                continue
        for source in (each for each in self.sets if isinstance(each, Source)):
            if source.live:
                raise HanetError("a live source has no end to draw frames from: record it first")
            spread = itertools.islice(source.captures(), 0, None, max(1, (source.count or 0) // _PICTURES))
            yield from (cropped(capture.image, self.crop) for capture in spread if capture.image is not None)

    @functools.cached_property
    def pictures(self) -> list[Image]:
        """A few that are not blank, from all over the sets."""
        squares = map(full_size, self._offered())
        return list(itertools.islice((each for each in squares if not blank_reason(small_copy(each), 1)), _PICTURES))

    def labelled(self, classes: Classes, each_class: int) -> list[Sample]:
        """Up to that many lesion frames, and then as many normal ones. None, unless there are both."""
        sets = [each.for_classes(classes) for each in self.sets if isinstance(each, LabelledSet)]
        samples = [sample for each in sets for sample in _shuffled(each.samples) if sample.path]
        lesions, normal = ([s for s in samples if s.kind == kind][:each_class] for kind in ("lesion", "normal"))
        return [*lesions, *normal] if lesions and normal else []
