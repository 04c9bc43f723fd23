"""Dividing one labelled set between calibration, tuning and the gate. Frames of one case always stay together."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..edge import HanetError
from ..edge.bundle.manifest import Manifest, Part, Used
from .labels import LabelledSet

SHARES: dict[Part, float] = {"calibration": 0.2, "tune": 0.3, "verify": 0.5}


def trained_cases(trained: Used) -> dict[str, Part]:
    """The model does too well on these to be tuned or judged on them."""
    return dict.fromkeys(trained.cases, "calibration")


def recorded_cases(manifest: Manifest) -> dict[str, Part]:
    """The part of every case that a bundle has met, by its recorded split or by a step that used it."""
    parts = {case: part for part, cases in manifest.split.items() for case in cases} | trained_cases(manifest.trained)
    parts |= dict.fromkeys(manifest.calibration.used.cases if manifest.calibration else (), "calibration")
    parts |= dict.fromkeys(manifest.threshold.used.cases if manifest.threshold else (), "tune")
    return parts


def _assign(counts: Mapping[str, Sequence[int]], parts: Sequence[Part]) -> dict[str, Part]:
    """Of many seeded draws, the one whose parts come closest to their shares of the lesion and the normal frames."""
    cases = sorted(counts)
    table = np.array([counts[case] for case in cases], float)
    shares = np.array([SHARES[part] for part in parts]) / sum(SHARES[part] for part in parts)
    random = np.random.default_rng(0)

    def misfit(draw: np.ndarray[tuple[int, ...], np.dtype[np.int64]]) -> float:
        held = np.array([table[draw == place].sum(0) for place in range(len(parts))])
        empty = sum(
            not (row.any() if part == "calibration" else row.all()) for part, row in zip(parts, held, strict=True)
        )
        return 10 * empty + float(((held / table.sum(0).clip(min=1) - shares[:, None]) ** 2).sum())

    best = min((random.choice(len(parts), len(cases), p=shares) for _ in range(500)), key=misfit)
    return {case: parts[place] for case, place in zip(cases, best, strict=True)}


def split_by_case(data: LabelledSet, wanted: Collection[Part], recorded: Mapping[str, Part]) -> dict[Part, LabelledSet]:
    """The wanted parts. Recorded cases keep their part; new ones fill the parts that have none, or join the gate's."""
    if problems := data.problems():
        raise HanetError(f"{data.name} has {problems[0]}")
    if not any(sample.case for sample in data.samples):
        if len(wanted) == 1:
            return dict.fromkeys(wanted, data)
        raise HanetError(
            f"{data.name} names no cases, and a split by frame would put views of a lesion on both sides of the gate. "
            "Give --case-column or --case-pattern, or three sets with --calibration, --tune and --verify"
        )
    frames = Counter((sample.case_hash, sample.kind) for sample in data.samples)
    counts = {case: (frames[case, "lesion"], frames[case, "normal"]) for case, _ in frames if case}
    parts = {case: recorded[case] for case in counts if case in recorded}
    if new := {case: pair for case, pair in counts.items() if case not in parts}:
        parts |= _assign(new, [part for part in SHARES if part in wanted and part not in parts.values()] or ["verify"])
    split = {}
    for part in wanted:
        samples = [sample for sample in data.samples if parts.get(sample.case_hash or "") == part]
        split[part] = subset = replace(data, name=f"the {part} part of {data.name}", samples=samples)
        if not subset.samples or (part != "calibration" and subset.problems()):
            raise HanetError(
                f"{data.name} has {len(counts)} cases, which leave "
                f"{'no frames' if not subset.samples else 'only one class'} "
                f"for the {part} part. Add cases that the model was not trained on, "
                f"or give that part's own set with --{part}"
            )
    return split
