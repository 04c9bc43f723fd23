"""Dividing labelled frames for training. Frames of one case always stay together."""

import warnings
from collections.abc import Sequence

from ..edge import HanetError
from ..evaluation.labels import Sample

_VALIDATION_PARTS = 8
"""An eighth of the 80% that five folds leave is the paper's 10%."""


def case_folds(
    samples: Sequence[Sample], count: int, seed: int, advice: str
) -> list[tuple[list[Sample], list[Sample]]]:
    """The rest and the part, for each of `count` parts, whose shares of ulcers are as alike as the cases allow."""
    from sklearn.model_selection import StratifiedGroupKFold

    cases = [sample.case_hash or "" for sample in samples]
    if len(set(cases)) < max(count, 2):
        found = f"{len(set(cases))} cases" if any(cases) else "no cases (--case-column or --case-pattern finds them)"
        raise HanetError(f"the frames have {found}, and a split by frame would leak: {advice}")
    kinds = [sample.kind for sample in samples]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            splits = list(StratifiedGroupKFold(count, shuffle=True, random_state=seed).split(kinds, kinds, cases))
    except ValueError as error:
        raise HanetError(f"{len(samples)} frames are too few to split: {advice}") from error
    return [([samples[i] for i in rest], [samples[i] for i in part]) for rest, part in splits]


def has_both_classes(*parts: Sequence[Sample]) -> bool:
    return all(len({sample.kind for sample in part}) == 2 for part in parts)


def hold_out(samples: Sequence[Sample], seed: int, advice: str) -> tuple[list[Sample], list[Sample]]:
    """The frames to train on, and those that choose the epoch."""
    count = min(_VALIDATION_PARTS, len({sample.case_hash for sample in samples}))
    for rest, part in case_folds(samples, count, seed, advice):
        if has_both_classes(rest, part):
            return rest, part
    raise HanetError(f"no case can be held out so that both sides have ulcer and normal frames: {advice}")
