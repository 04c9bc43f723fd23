"""Settling a model's preprocessing: each setting is stated, recorded or measured, or else it is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..edge import Bundle, CheckFailedError, HanetError, Progress
from ..edge.bundle.manifest import Origin, Setting
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.imaging.frames import lit_pixels
from .conventions import CLEARLY_BETTER, Trial, Trials, other_views
from .evidence import Evidence
from .expected import Expected
from .foreign import is_two_way
from .onnx_file import open_bundle
from .preprocessing import NAMED, SETTINGS, Known, as_options, known_of, view_of

if TYPE_CHECKING:
    from .batch_norm import Statistics

_DEFAULTS: Known = {"channels": "rgb", "mask": 0}
_USUAL: Known = NAMED["imagenet"] | _DEFAULTS | {"size": 224}
_CERTAIN: tuple[Origin, ...] = ("measured", "trained")
_TRIED: tuple[Setting, ...] = ("normalisation", "channels", "size")
"""On labels. A mask that hides lesions can score better by chance, so labels never speak for one."""
Origins = dict[Setting, Origin]


@dataclass(frozen=True)
class Settled:
    view: Preprocessing
    origins: Origins
    trials: Sequence[Trial] = ()
    reproduced: int = 0


@dataclass
class Settler(Trials):
    """Weighs trials on labels together with the BatchNorm statistics, and with the user's own scores."""

    expected: Expected | None = None
    is_named: bool = True
    """Whether anything says which output is the lesion."""

    def _statistics(self) -> "Statistics | None":
        if self.model.module is None:
            return None
        from .batch_norm import Statistics

        return statistics if (statistics := Statistics(self.model.module, self.evidence.pictures)).norms else None

    @property
    def _either_way(self) -> list[Classes]:
        swapped = self.classes.model_copy(update={"names": self.classes.names[::-1]})
        return [self.classes, swapped] if self.reverse else [self.classes]

    def _likeliest(self, known: Known) -> Preprocessing:
        usual, doubted = view_of(_USUAL | self.model.likeliest | known), set(SETTINGS) - set(known)
        if self.expected:
            return self.expected.nearest(usual, self._either_way, doubted)[0]
        found = self.tried(usual, other_views(self.model, usual, doubted.intersection(_TRIED)))[0]
        return self.views[max(found[:2], key=lambda trial: trial.auc).options] if found else usual

    def find(self, name: str, known: Known, origins: Origins) -> tuple[Preprocessing, Origins]:
        """The settings that are not `known` yet."""
        for problem in (value for value in known.values() if isinstance(value, HanetError)):
            raise problem
        if not (wanted := [setting for setting in SETTINGS if setting not in known]):
            return view_of(known), origins
        statistics, measured = self._statistics(), None
        if statistics and self.evidence.pictures:
            from .batch_norm import measure

            measured = measure(statistics, known, self.progress)
            if not measured.doubt:
                return measured.view, origins | dict.fromkeys(wanted, "measured")
        if needed := [setting for setting in wanted if setting not in _DEFAULTS]:
            likeliest = measured.view if measured and measured.fits else self._likeliest(known)
            unusual = [s for s in wanted if s in needed or known_of(likeliest)[s] != _DEFAULTS[s]]
            why = f", and {measured.doubt}" if measured else ""
            other_way = "give --check DATA with frames to measure on, or " if statistics and not measured else ""
            raise HanetError(
                f"{name} does not record its {' or '.join(needed)}{why}: {other_way}add the options that its training "
                f"script implies, most likely `{as_options(likeliest, unusual)}`"
            )
        return view_of(_DEFAULTS | known), origins | dict.fromkeys(wanted, "default")

    def check(self, view: Preprocessing, origins: Origins, advice: str = "") -> Settled:
        """Refuses settings that the user's own scores, or the labelled frames, speak against."""
        if set(origins.values()) == {"trained"} and not (self.expected or self.reorder or self.reverse):
            return Settled(view, origins)
        pictures = self.evidence.pictures
        if view.mask_diameter and pictures:
            lit, hidden = map(sum, zip(*(lit_pixels(picture, view.mask_share) for picture in pictures), strict=True))
            self.progress.note(f"The model's mask hides {hidden / max(lit, 1):.0%} of what is lit in these frames.")
        if self.expected:
            self.expected.check(view, self._either_way, self.reverse, self.progress)
            return Settled(view, origins, reproduced=len(self.expected.files))
        others = other_views(self.model, view, [each for each in _TRIED if origins.get(each) not in _CERTAIN])
        if others and pictures and (statistics := self._statistics()):
            others = statistics.not_ruled_out(view, others)
        trials, amiss = self.tried(view, others)
        best = next((trial for trial in trials[1:2] if trial.clearly_better), None)
        if best:
            figures = f"AUC {best.auc:.3f}, against {trials[0].auc:.3f}"
            if not self.is_named and self.reverse and self.reverse in best.options:
                raise HanetError(
                    f"the model does not record which output is the lesion, and the labels contradict the default "
                    f"({figures}): add `{best.options}`"
                )
            near = [each for each in trials[2:3] if each.clearly_better and each.auc > best.auc - CLEARLY_BETTER]
            also = "".join(f" So does `{each.options}`, and labels cannot tell which is right." for each in near)
            raise CheckFailedError(
                f"`{best.options}` scores clearly better: {figures}.{also} {advice}Give what its training script "
                "implies, or --expect SCORES from your own pipeline, which names the right settings"
            )
        if amiss:
            raise CheckFailedError(
                f"{amiss}, as when a model is given the wrong normalisation: export it with --expect SCORES from "
                "your own pipeline, which names the setting that differs"
            )
        if self.reverse and not (self.is_named or trials):
            self.progress.note(f"Nothing names the outputs, so the second is the lesion. If not, add {self.reverse}.")
        return Settled(view, origins, trials)


def check_bundle(bundle: Bundle, evidence: Evidence, progress: Progress) -> None:
    """As its export would have been, if that had had labelled frames."""
    manifest = bundle.manifest
    is_certain = manifest.reproduced or set(manifest.origins.values()) == {"trained"}
    if is_certain or not evidence.labelled(manifest.classes, 1):
        return
    reverse = "its two classes swapped" if is_two_way(manifest.classes) else None
    settler = Settler(open_bundle(bundle), manifest.classes, evidence, progress, reverse=reverse)
    settler.check(manifest.preprocessing, manifest.origins, "Export the model again. ")
