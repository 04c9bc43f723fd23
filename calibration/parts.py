"""The frames of each step from calibration to the gate: a set of its own, or its part of one that is split by case."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..edge import HanetError, Progress, Source
from ..edge.bundle.manifest import Part
from ..edge.bundle.model import Classes
from ..edge.core.errors import counted
from ..evaluation import LabelOptions, read_labels
from ..evaluation.labels import LabelledSet
from ..evaluation.splits import split_by_case
from .sampling import calibration_data


@dataclass(frozen=True)
class Parts:
    sets: dict[Part, LabelledSet]
    unlabelled: LabelledSet | Source | None
    """The calibration's."""
    split: dict[Part, tuple[str, ...]]
    """The hashes of each part's cases, where a set was split."""
    cases: set[str | None]
    """Every name, for the record."""


@dataclass(frozen=True)
class Given:
    data: str | Path | None
    own: Mapping[Part, str | Path | None]
    labels: LabelOptions | None = None

    def shared(self, wanted: Collection[Part]) -> list[Part]:
        shared = [part for part in wanted if not self.own[part]]
        if shared and self.data is None:
            raise HanetError(f"give DATA to split by case, or {' and '.join(f'--{part}' for part in shared)}")
        return shared

    def read(
        self, wanted: Collection[Part], classes: Classes, recorded: Mapping[str, Part], progress: Progress
    ) -> Parts:
        """`recorded` gives the part of each case that the model has met."""
        read, shared = functools.cache(lambda path: read_labels(path, self.labels)), self.shared(wanted)
        sets = split_by_case(read(self.data).for_classes(classes), shared, recorded) if shared else {}
        for part, subset in sets.items():
            cases, counts = counted(len({s.case for s in subset.samples if s.case}), "case"), subset.counts()
            progress.note(
                f"The {part} part has {cases}, with {counts['ulcer']} lesion and {counts['normal']} normal frames."
            )
        split = {part: tuple(sorted({s.case_hash for s in each.samples if s.case_hash})) for part, each in sets.items()}
        sets |= {part: read(self.own[part]) for part in wanted if part != "calibration" and self.own[part]}
        path = self.own["calibration"] if "calibration" in wanted else None
        offer = calibration_data(Path(path), self.labels) if path else sets.get("calibration")
        for part in sets.keys() - {"calibration"}:
            sets[part].for_classes(classes).judged()
        named = [
            *sets.values(),
            *([read(self.data)] if shared else []),
            *([offer] if isinstance(offer, LabelledSet) else []),
        ]
        return Parts(sets, offer, split, {sample.case for each in named for sample in each.samples})
