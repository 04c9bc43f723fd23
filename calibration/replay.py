"""Replaying a scored recording through the prefilter's rule. Each decision depends on those before it."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..edge.backends.base import Engine
from ..edge.bundle.manifest import AlarmRule
from ..edge.bundle.prefilter_records import PrefilterCost, PrefilterLimits
from ..edge.imaging.descriptors import Change, cells, change, view
from ..edge.imaging.frames import Floats, Image
from ..edge.pipeline.alarm import Alarm
from ..edge.pipeline.feed import Arrival
from ..edge.pipeline.findings import Findings
from ..edge.pipeline.prefilter import MAX_GAP_S, SkipRule, TrailingFeatures


@dataclass(frozen=True)
class Step:
    """All that any choice of limits could ask about one frame."""

    time_s: float
    score: float | None
    features: dict[str, float]
    changes: tuple[Change, ...]
    """Since one frame back, two frames back, and so on, as far as the last scored frame can lie."""
    lesion: bool = True
    """False where labels say that a flag would be a false one."""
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


def is_flagged(step: Step, threshold: float) -> bool:
    return step.score is not None and step.score >= threshold


def replay(steps: Sequence[Step], limits: PrefilterLimits, threshold: float, period: float) -> list[bool]:
    """Which frames a run with these limits skips."""
    return [skip for skip, _ in _decisions(steps, limits, threshold, period, None)]


def _decisions(
    steps: Sequence[Step], limits: PrefilterLimits, threshold: float, period: float, alarm_rule: AlarmRule | None
) -> Iterator[tuple[bool, bool]]:
    """Whether each frame is skipped, and whether it is flagged."""
    rule, alarm, findings, last = SkipRule(limits, threshold, period), Alarm(threshold, alarm_rule), Findings(), -1
    for index, step in enumerate(steps):
        moved = step.changes[index - last - 1] if index - last <= len(step.changes) else None
        skip = rule.skip(step.time_s, step.features, moved, findings.open is not None) is not None
        if not skip:
            rule.observe(step.score)
            last = index
        flagged = bool(alarm.update(None if skip else step.score, skip))
        findings.update(index, step.time_s, step.score if flagged else None, step.view)
        yield skip, flagged


def true_findings(steps: Sequence[Step], threshold: float, alarm_rule: AlarmRule | None = None) -> list[list[int]]:
    """The flagged frames of each finding that a run with no prefilter makes, without those that labels call false."""
    found: list[list[int]] = []
    alarm, findings = Alarm(threshold, alarm_rule), Findings()
    for index, step in enumerate(steps):
        if alarm.update(step.score) and step.lesion:
            if findings.update(index, step.time_s, step.score, step.view):
                found.append([])
            found[-1].append(index)
    return found


def replay_cost(
    recordings: Sequence[Sequence[Step]],
    limits: PrefilterLimits,
    threshold: float,
    period: float,
    alarm_rule: AlarmRule | None = None,
) -> PrefilterCost:
    """A finding is lost if none of its flags is left, and delayed by the time to the first that is."""
    skipped = findings = 0
    delays = []
    for steps in recordings:
        decisions = list(_decisions(steps, limits, threshold, period, alarm_rule))
        skipped += sum(skip for skip, _ in decisions)
        for flags in true_findings(steps, threshold, alarm_rule):
            findings += 1
            if kept := [index for index in flags if decisions[index][1]]:
                delays.append(steps[kept[0]].time_s - steps[flags[0]].time_s)
    return PrefilterCost(
        frames=sum(map(len, recordings)),
        skipped=skipped,
        findings=findings,
        findings_lost=findings - len(delays),
        mean_delay_s=sum(delays) / max(len(delays), 1),
        max_delay_s=max(delays, default=0),
    )
