"""Trying a model's other settings on labelled frames. A wrong one loads cleanly, and scores worse."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ..edge import HanetError, Progress
from ..edge.bundle.manifest import Setting
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.bundle.readout import score_of
from ..edge.imaging.frames import Floats, Image
from ..evaluation.labels import Sample
from ..evaluation.metrics import Judged, estimate
from .evidence import Evidence
from .foreign import ForeignModel, log_odds_of, normalised
from .preprocessing import PAPER_MASK, USUAL_COLOURS, WHOLE_FIELD, Known, as_options, differences, known_of, view_of

CLEARLY_BETTER = 0.03
_ALIKE = 0.02
_ROUGH_FRAMES, _FRAMES, _FINALISTS = 24, 128, 2
"""Every setting is tried on a few frames of each class, and the best on more."""
_SIZES = (128, 224, 320, 480)


@dataclass(frozen=True)
class Trial:
    options: str
    """What differs from the export's own options; empty for those."""
    auc: float
    clearly_better: bool


def other_views(model: ForeignModel, own: Preprocessing, open_to_doubt: Collection[Setting]) -> list[Preprocessing]:
    """Those with other usual colours, another usual size, or another usual mask."""
    masks: list[Known] = [{"mask": mask} for mask in (0, WHOLE_FIELD, PAPER_MASK)]
    sizes: list[Known] = [] if model.shape else [{"size": size} for size in _SIZES]
    views = dict.fromkeys(view_of(known_of(own) | change) for change in (*USUAL_COLOURS, *sizes, *masks))
    changes = {view: set(differences(own, view)) for view in views}
    return [view for view, changed in changes.items() if changed and changed <= set(open_to_doubt)]


@dataclass
class Trials:
    model: ForeignModel
    classes: Classes
    evidence: Evidence
    progress: Progress
    reorder: bool = False
    """Whether the order of a HAnet's fused layers is in doubt."""
    reverse: str | None = None
    """The option that would swap two classes, if their order is in doubt."""
    views: dict[str, Preprocessing] = field(default_factory=dict, init=False)
    """Of the trials so far, by their options."""
    _logits: dict[tuple[Preprocessing, Sample], dict[str, Floats]] = field(default_factory=dict, init=False)

    def _by_order(self, view: Preprocessing, picture: Image) -> dict[str, Floats]:
        if not self.reorder:
            return {"": self.model.logits(view, [picture])[0]}
        import torch

        net = self.model.module
        maps = dict(zip(net.network.order, net.fused_maps(torch.from_numpy(normalised(picture, view))), strict=True))
        found = {}
        for order in itertools.permutations(maps):
            option = "" if order == net.network.order else f"--order {','.join(order)}"
            found[option] = net.classify([maps[layer] for layer in order])[0].numpy()
        return found

    def _judged(self, own: Preprocessing, view: Preprocessing, samples: Sequence[Sample]) -> dict[str, Judged]:
        """By the options that differ from the export's own."""
        changed = as_options(view, differences(own, view))
        new = [sample for sample in samples if (view, sample) not in self._logits]
        for sample in self.progress.track(new, f"Trying {changed or 'its settings on labelled frames'}", len(new)):
            self._logits[view, sample] = self._by_order(view, self.evidence.read(sample))
        truth, found = np.array([sample.kind == "lesion" for sample in samples]), {}
        for order in self._logits[view, samples[0]]:
            logits = np.nan_to_num(np.array([self._logits[view, sample][order] for sample in samples]))
            for step, reverse in ((1, ""), (-1, self.reverse))[: 2 if self.reverse else 1]:
                log_odds = log_odds_of(logits[:, ::step], self.classes)
                options = " ".join(filter(None, (order, reverse, changed)))
                found[options], self.views[options] = Judged(truth, log_odds, 0), view
        return found

    def _finalists(self, own: Preprocessing, others: Iterable[Preprocessing], to_beat: float) -> list[Preprocessing]:
        samples, best = self.evidence.labelled(self.classes, _ROUGH_FRAMES), {}
        ones = np.ones(len(samples))
        for view in others if to_beat <= 1 else ():
            with suppress(HanetError):  # The model cannot take that size.
                best[view] = max(judged.auc(ones) for judged in self._judged(own, view, samples).values())
        return sorted(best, key=lambda view: -best[view])[:_FINALISTS]

    def tried(self, own: Preprocessing, others: Iterable[Preprocessing]) -> tuple[list[Trial], str | None]:
        """The export's own options and then the best others; and what is amiss with its scores, if they are all alike.

        Of two trials within 0.01 of each other, the one with fewer changes leads.
        """
        if not (samples := self.evidence.labelled(self.classes, _FRAMES)):
            return [], None
        found, ones = self._judged(own, own, samples), np.ones(len(samples))
        given = found[""]
        scores = score_of(log_odds_of(np.array([self._logits[own, sample][""] for sample in samples]), self.classes))
        alike = not np.ptp(scores) >= _ALIKE
        for view in self._finalists(own, others, 0 if alike else given.auc(ones) + CLEARLY_BETTER):
            found |= self._judged(own, view, samples)

        def trial(options: str, other: Judged) -> Trial:
            clear = other.auc(ones) - given.auc(ones) >= CLEARLY_BETTER
            if clear:
                gain = estimate(lambda weights: {"auc": other.auc(weights) - given.auc(weights)}, [None] * len(ones))
                clear = (gain["auc"].low or 0) > 0
            return Trial(options, other.auc(ones), clear)

        first, *rest = itertools.starmap(trial, found.items())
        rest.sort(key=lambda each: (not each.clearly_better, 0.01 * each.options.count("--") - each.auc))
        amiss = f"every frame scores alike, from {scores.min():.3f} to {scores.max():.3f}" if alike else None
        return [first, *rest], amiss
