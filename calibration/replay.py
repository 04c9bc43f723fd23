"""Replaying a scored recording through the prefilter's rule. Each decision depends on those before it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..edge.backends.base import Engine
from ..edge.bundle.manifest import AlarmRule
from ..edge.bundle.prefilter_records import PrefilterCost, PrefilterLimits
from ..edge.imaging.descriptors import Change, cells, change, view
from ..edge.imaging.frames import Floats, Image
from ..edge.pipeline.alarm import Alarm
from ..edge.pipeline.feed import Arrival
from ..edge.pipeline.findings import Findings
from ..edge.pipeline.prefilter import MAX_GAP_S, SkipRule, TrailingFeatures
from ..evaluation.examinations.counting import LabelledRecording
from ..evaluation.examinations.lesions import Examination, Lesion, Truth
from ..evaluation.examinations.scores import RecordingScores


@dataclass(frozen=True)
class Step:
    """All that any choice of limits could ask about one frame."""

    time_s: float
    score: float | None
    features: dict[str, float]
    changes: tuple[Change, ...]
    """Since one frame back, two frames back, and so on, as far as the last scored frame can lie."""
    lesions: tuple[int, ...] | None = None
    """The numbers of those that it shows, if there are labels."""
    view: Floats | None = None


def record_steps(arrivals: Iterable[Arrival], engine: Engine, mask_share: float) -> list[Step]:
    def score(frame: Image | None) -> float:
        return math.nan if frame is None else float(engine.infer(frame[None]).scores[0])

    return steps_of(((arrival.time_s, arrival.small, score(arrival.frame)) for arrival in arrivals), mask_share)


def steps_of(frames: Iterable[tuple[float, Image | None, float]], mask_share: float) -> list[Step]:
    """From each frame's time, small copy and score."""
    features = TrailingFeatures(mask_share)
    recent: deque[tuple[float, Image]] = deque()
    steps = []
    for time_s, small, score in frames:
        if small is None or math.isnan(score):
            steps.append(Step(time_s, None, {}, ()))
            features.gap()
            recent.clear()
            continue
        while recent and time_s - recent[-1][0] > MAX_GAP_S:
            recent.pop()
        changes = tuple(change(earlier, cells(small), mask_share) for _, earlier in recent)
        steps.append(Step(time_s, score, features.update(small), changes, view=view(small)))
        recent.appendleft((time_s, cells(small)))
    return steps


def replay(
    steps: Sequence[Step], limits: PrefilterLimits, threshold: float, period: float, alarm_rule: AlarmRule | None = None
) -> list[bool]:
    """Which frames a run with these limits skips."""
    rule, alarm, findings, last = SkipRule(limits, threshold, period), Alarm(threshold, alarm_rule), Findings(), -1
    skipped = []
    for index, step in enumerate(steps):
        moved = step.changes[index - last - 1] if index - last <= len(step.changes) else None
        skipped.append(skip := rule.skip(step.time_s, step.features, moved, findings.open is not None) is not None)
        if not skip:
            rule.observe(step.score)
            last = index
        flagged = alarm.update(None if skip else step.score, skip)
        findings.update(index, step.time_s, step.score if flagged else None, step.view)
    return skipped


def _labelled(
    steps: Sequence[Step], skipped: Sequence[bool], threshold: float, period: float, alarm_rule: AlarmRule | None
) -> LabelledRecording:
    """With no labels, each finding of a run that skips nothing stands for a lesion."""
    scores = np.array([step.score for step in steps], float)
    recording = RecordingScores.of([step.time_s for step in steps], scores, [step.view for step in steps])
    exam, spans = Examination("", Path(), "", Truth.NORMAL), defaultdict[int, list[range]](list)
    if steps[0].lesions is None:
        plain = LabelledRecording(exam, recording, period).count(threshold, alarm_rule)
        spans |= {first: [range(first, last + 1)] for first, last in zip(plain.first, plain.last, strict=True)}
    for index, step in enumerate(steps):
        for number in step.lesions or ():
            spans[number].append(range(index, index + 1))
    exam.lesions = [Lesion("", "", own) for own in spans.values()]
    return LabelledRecording(exam, replace(recording, skipped=np.array(skipped)), period)


def replay_cost(
    recordings: Sequence[Sequence[Step]],
    limits: PrefilterLimits,
    threshold: float,
    period: float,
    alarm_rule: AlarmRule | None = None,
) -> PrefilterCost:
    """What is found and lost is counted as the gate counts it."""
    skipped, findings, delays = 0, 0, list[float]()
    for steps in filter(None, recordings):
        each = _labelled(steps, replay(steps, limits, threshold, period, alarm_rule), threshold, period, alarm_rule)
        before, after = (each.count(threshold, alarm_rule, skipping) for skipping in (False, True))
        times, kept = each.recording.times, before.found & after.found
        skipped += int(each.recording.skipped.sum())
        findings += int(before.found.sum())
        delays += (times[after.first_flags] - times[before.first_flags])[kept].tolist()
    return PrefilterCost(
        frames=sum(map(len, recordings)),
        skipped=skipped,
        findings=findings,
        findings_lost=findings - len(delays),
        mean_delay_s=sum(delays) / max(len(delays), 1),
        max_delay_s=max(delays, default=0),
    )
