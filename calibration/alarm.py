"""`tune --false-findings-per-hour`: the threshold and the alarm rule that find most lesions within that rate."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..edge import Bundle, CheckFailedError, HanetError, Progress, Source
from ..edge.bundle.manifest import AlarmRule, Threshold
from ..edge.bundle.readout import score_of
from ..edge.imaging.frames import Floats, Image, crop_text
from ..edge.pipeline.feed import arrivals
from ..evaluation.examinations.cache import ScoreCache
from ..evaluation.examinations.counting import THRESHOLDS, LabelledRecording, usable_thresholds
from ..evaluation.examinations.evaluate import unexamined
from ..evaluation.examinations.gate import recordings_profile, used_by
from ..evaluation.examinations.lesions import Examinations, Truth
from .heat_map_offset import fit_heat_map_offset, to_measure

_WINDOWS = ((2, 3), (3, 5), (5, 8))
_AT_ONCE_LOGITS = (0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0)
_SHORT = 3


@dataclass(frozen=True)
class AlarmSetting:
    threshold: float
    alarm: AlarmRule | None
    lesions_found: int
    false_findings_per_hour: float
    mean_delay_s: float


@dataclass(frozen=True)
class AlarmTuning:
    chosen: AlarmSetting
    without_alarm: AlarmSetting
    """The best that a threshold alone does."""
    lesions: int
    hours: float
    lost: list[str]
    """The lesions that the chosen point misses."""
    short_lost: int
    """Of those, the ones under 3 frames long."""
    lost_to_alarm: int
    """Of those, the ones that the same threshold finds with no rule."""
    warnings: list[str]


def check_alarm_input(rate: float, bundle: Bundle) -> None:
    if not 0 <= rate < 1e6:
        raise HanetError(f"--false-findings-per-hour is {rate}; expected a number such as 10")
    bundle.require_changeable()


def _lowest_within(
    sweep: Floats, rule: AlarmRule | None, most: float, hours: float, normal: int
) -> AlarmSetting | None:
    """Coming from the top, the last threshold before the false findings first pass the most that is allowed."""
    over = np.flatnonzero(sweep[1] > most * hours + 1e-9)
    place = min([usable_thresholds(sweep[3], normal), *over[:1].tolist()]) - 1
    if place < 0 or (rule and rule.at_once <= THRESHOLDS[place]):
        return None
    found, false, delays = sweep[:3, place].tolist()
    return AlarmSetting(float(THRESHOLDS[place]), rule, round(found), false / hours, delays / max(found, 1))


def _frames_at(cache: ScoreCache, wanted: Iterable[tuple[Path, int]]) -> Iterator[Image]:
    """Read again from their recordings."""
    for path, own in itertools.groupby(wanted, lambda entry: entry[0]):
        indices = {index for _, index in own}
        frames = arrivals(Source(path), cache.reading, cache.bundle.manifest.preprocessing)
        read = itertools.islice(frames, max(indices) + 1)
        yield from (each.frame for each in read if each.index in indices and each.frame is not None)


def tune_alarm(
    cache: ScoreCache, exams: Examinations, false_findings_per_hour: float, progress: Progress, *, alarm: bool = True
) -> AlarmTuning:
    """Choose them and store them in the bundle. A rule is taken only if it finds more lesions than none does.

    Normal recordings alone give the lowest threshold within the rate, and say nothing of what it finds.
    """
    bundle, reading, lesions = cache.bundle, cache.reading, sum(len(exam.lesions) for exam in exams.items)
    levels = score_of(np.array(_AT_ONCE_LOGITS)).tolist() if alarm and lesions else []
    rules = [None, *(AlarmRule(needed=k, window=n, at_once=s, fps=reading.fps) for k, n in _WINDOWS for s in levels)]
    sweeps, hours, normal = np.zeros((len(rules), 4, len(THRESHOLDS))), 0.0, 0
    for exam in progress.track(exams.items, "Trying thresholds and rules", len(exams.items)):
        each = LabelledRecording(exam, cache[exam], reading.period)
        sweeps += [each.sweep(rule) for rule in rules]
        hours, normal = hours + each.hours, normal + each.normal_frames
    if not normal:
        raise HanetError(f"{exams.name} labels no frame as normal, so no finding would be false: see --rest")
    plain, *others = (
        _lowest_within(*pair, false_findings_per_hour, hours, normal) for pair in zip(sweeps, rules, strict=True)
    )
    best = max(filter(None, others), key=lambda point: (point.lesions_found, -point.mean_delay_s), default=None)
    chosen = best if best and plain and best.lesions_found > plain.lesions_found else plain
    if not (plain and chosen and (chosen.lesions_found or not lesions)):
        wanted = "finds a lesion" if lesions else "stays"
        raise CheckFailedError(f"no threshold {wanted} within {false_findings_per_hour:g} false findings an hour")

    lost, short_lost, lost_to_alarm, frames = [], 0, 0, np.zeros((2, 2))
    flagged: list[tuple[Path, int]] = []
    for exam in exams.items:
        each = LabelledRecording(exam, cache[exam], reading.period)
        ruled, bare = each.count(chosen.threshold, chosen.alarm), each.count(chosen.threshold, None)
        lost += [f"{exam.name}: {exam.lesions[place].name}" for place in np.flatnonzero(~ruled.found)]
        short_lost += sum(len(each.lesions[place]) < _SHORT for place in np.flatnonzero(~ruled.found))
        lost_to_alarm += int((bare.found & ~ruled.found).sum())
        truth = np.where(np.isnan(each.recording.scores), Truth.UNLABELLED, each.truth)
        frames += [np.bincount(bare.flags[truth == kind], minlength=2) for kind in (Truth.NORMAL, Truth.LESION)]
        flagged += [(exam.path, index) for index in np.flatnonzero(bare.flags & (truth == Truth.LESION)).tolist()]
    shares, warnings = frames[:, 1] / frames.sum(1).clip(min=1), unexamined(cache, exams)
    found = chosen.lesions_found / lesions if lesions else None
    if found is None:
        warnings.append(f"{exams.name} labels no lesion, so only the gate can show what this threshold finds")
    if false_findings_per_hour * hours < 3:
        warnings.append(f"{hours:.2g} hours are too few to show a rate as low as {false_findings_per_hour:g} an hour")
    used, sound = used_by(cache, exams), (found or 0) >= bundle.manifest.criteria_in_force.min_lesions_found
    bundle.store_profile("recordings", recordings_profile(cache, exams) if lesions and sound else None)
    if not bundle.manifest.heat_map_offset:  # Decoding hours of video again takes far longer than this tuning.
        drawn = to_measure(flagged)
        fit_heat_map_offset(bundle, "recordings", _frames_at(cache, drawn), len(drawn), progress)
    bundle.store_threshold(
        Threshold(
            value=chosen.threshold,
            wanted_sensitivity=found,
            sensitivity=shares[1] if lesions else None,
            specificity=1 - shares[0],
            used=used | bundle.manifest.threshold.used if bundle.manifest.threshold else used,
            crop=crop_text(reading.crop),
            false_findings_per_hour=false_findings_per_hour,
            alarm=chosen.alarm,
            by_class=readout.thresholds_at(chosen.threshold) if (readout := bundle.manifest.readout).by_class else {},
        )
    )
    return AlarmTuning(chosen, plain, lesions, hours, lost, short_lost, lost_to_alarm, warnings)
