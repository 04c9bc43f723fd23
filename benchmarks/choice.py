"""Which rows can be compared, which are on the Pareto front, and which one to take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..calibration.threshold import check_sensitivity, lesions_needed
from ..edge.core.errors import HanetError, counted
from ..evaluation.metrics import Estimate
from .results import Row, Run

PUBLISHED = "published"
ROOM = 2.0
"""The headroom that leaves room for a hot board, or another program."""
_LEVEL = 1.1
"""Times that are known to lie this close are level, and need no more turns."""
_Key = TypeVar("_Key")


def in_doubt(spans: Mapping[_Key, tuple[float, float]]) -> list[_Key]:
    """Those whose interval overlaps another's, while the two may yet differ."""
    pairs = [(key, own, other) for key, own in spans.items() for name, other in spans.items() if name != key]
    overlapping = ((key, (*own, *other)) for key, own, other in pairs if own[0] <= other[1] and other[0] <= own[1])
    return list(dict.fromkeys(key for key, ends in overlapping if max(ends) > _LEVEL * min(ends)))


@dataclass(frozen=True)
class Needs:
    sensitivity: float = 0.9
    deadline_ms: float | None = None
    """None leaves each run its own."""
    specificity: float = 0.5

    def __post_init__(self) -> None:
        check_sensitivity(self.sensitivity)
        if not 0 <= self.specificity <= 1:
            raise HanetError(f"--specificity is {self.specificity}; expected a share from 0 to 1, such as 0.9")
        if self.deadline_ms is not None and not 0 < self.deadline_ms < 1e9:
            raise HanetError(f"--deadline is {self.deadline_ms}; expected milliseconds, such as 500")


@dataclass(frozen=True)
class NumberedRow:
    """A row among those of every device."""

    number: int
    device: str
    row: Row
    deadline_ms: float

    @property
    def basis(self) -> str | None:
        """Accuracies are compared only within one: the paper's, or one set of frames."""
        return self.row.accuracy.frames_sha256 if self.row.accuracy else PUBLISHED if self.row.published else None

    @property
    def ms(self) -> float:
        """The median from frame to event. Behind a screen a frame is either quick or slow, so there it is the mean."""
        assert self.row.speed
        paced, cascade = self.row.speed.paced, self.row.cascade
        saved = (1 - cascade.scored_share) * paced.engine_ms.p50 - cascade.screen_ms if cascade else 0
        return paced.event_ms.p50 - saved

    def faster_than(self, other: "NumberedRow") -> bool:
        """Beyond the doubt in both times."""
        assert self.row.speed
        assert other.row.speed
        (_, later), (sooner, _) = (
            [end - each.event_ms.p50 for end in each.median_between_ms or [each.event_ms.p50] * 2]
            for each in (self.row.speed.paced, other.row.speed.paced)
        )
        return self.ms + later < other.ms + sooner

    @property
    def headroom(self) -> float:
        """How many times the deadline holds the 99th percentile from frame to event."""
        assert self.row.speed
        slowest = self.row.speed.paced.event_ms.p99 + (self.row.cascade.screen_ms if self.row.cascade else 0)
        return self.deadline_ms / max(slowest, 1e-3)

    def measured(self, metric: str) -> float:
        found = self.row.accuracy.metrics.get(metric) if self.row.accuracy else None
        return (found and found.value) or 0.0

    @property
    def accuracy(self) -> float:
        return (
            (self.row.accuracy.metrics["accuracy"].value or 0)
            if self.row.accuracy
            else (self.row.published or {})["accuracy"]
        )


def entries(runs: Sequence[Run], deadline_ms: float | None = None) -> list[NumberedRow]:
    """Two runs on devices of one name, perhaps in two power modes, are told apart by their place."""
    names = Counter(run.device.name for run in runs)
    listed: list[NumberedRow] = []
    for place, run in enumerate(runs, 1):
        device = f"{run.device.name} (run {place})" if names[run.device.name] > 1 else run.device.name
        for row in run.rows:
            listed.append(NumberedRow(len(listed) + 1, device, row, deadline_ms or run.deadline_ms or 1000 / run.fps))
    return listed


def by_basis(listed: Sequence[NumberedRow]) -> dict[str, list[NumberedRow]]:
    groups: dict[str, list[NumberedRow]] = {}
    for entry in listed:
        if entry.basis and entry.row.speed:
            groups.setdefault(entry.basis, []).append(entry)
    return groups


def pareto_front(group: Sequence[NumberedRow]) -> list[NumberedRow]:
    """Fastest first, those that no other beats: by being more accurate and no slower, or faster and as accurate."""

    def beats(one: NumberedRow, other: NumberedRow) -> bool:
        if one.accuracy == other.accuracy:
            return one.faster_than(other)
        return one.accuracy > other.accuracy and not other.faster_than(one)

    return sorted((entry for entry in group if not any(beats(each, entry) for each in group)), key=lambda e: e.ms)


def auc_lost(entry: NumberedRow, listed: Sequence[NumberedRow]) -> float:
    """Against the best row on the same frames."""
    return max(each.measured("auc") for each in listed if each.basis == entry.basis) - entry.measured("auc")


def _sensitivity(row: Row) -> Estimate:
    """With the prefilter, if that is lower."""
    assert row.accuracy
    both = [found["sensitivity"] for found in (row.accuracy.metrics, row.accuracy.with_prefilter) if found]
    return min(both, key=lambda found: found.value or 0)


def objection(entry: NumberedRow, needs: Needs) -> str | None:
    row = entry.row
    if row.error or row.speed is None:
        return "the measurement failed"
    if row.accuracy is None:
        return "no accuracy was measured (give --data and a trained bundle)"
    if row.accuracy.verdict == "fail":
        return "the bundle's criteria are not met on this data"
    # A resized bundle is made here, so it has no verdict yet. It must meet the criteria on this data instead.
    if row.standing != "verified" and (row.role, row.accuracy.verdict) != ("resized", "pass"):
        return "the engine has not passed hanet verify on this device"
    if row.accuracy.fitted_on:
        return "the accuracy is from frames that the bundle was fitted to"
    if (_sensitivity(row).value or 0) < needs.sensitivity:
        return "the sensitivity is too low"
    if (row.accuracy.ulcer_frames or 0) < lesions_needed(needs.sensitivity):
        return "the set has too few lesion frames to show that sensitivity"
    if (row.accuracy.metrics["specificity"].value or 0) < needs.specificity:
        return "the specificity is too low"
    return "frames miss the deadline" if entry.headroom < 1 else None


def _preference(entry: NumberedRow) -> tuple[float, ...]:
    """Time decides last, so that its noise chooses only among rows that are as good as each other."""
    at_threshold = (_sensitivity(entry.row).value or 0) + entry.measured("specificity")
    loss = -round(entry.measured("auc"), 3), -round(at_threshold, 2)
    return entry.row.standing != "verified", entry.headroom < ROOM, *loss, entry.ms


def recommend(listed: Sequence[NumberedRow], needs: Needs) -> tuple[NumberedRow | None, str]:
    """Of the rows that meet the needs with room, the one that loses least; and why, or why there is none."""
    listed = [replace(entry, deadline_ms=needs.deadline_ms or entry.deadline_ms) for entry in listed]
    ours = [entry for entry in listed if not entry.row.rival]
    deadlines = " or ".join(f"{ms:g}" for ms in sorted({entry.deadline_ms for entry in listed}))
    wanted = (
        f"a sensitivity of {needs.sensitivity:.1%}, a specificity of {needs.specificity:.1%} and, "
        f"for 99% of paced frames, a deadline of {deadlines} ms"
    )
    fit = [entry for entry in ours if objection(entry, needs) is None]
    if not fit:
        reasons = Counter(objection(entry, needs) for entry in ours).most_common()
        causes = (f" {counted(n, 'row')} cannot be recommended, because {why}." for why, n in reasons)
        said = "meets" if any(entry.row.accuracy for entry in ours) else "is shown to meet"
        return None, f"No verified choice {said} {wanted}.{''.join(causes)}"
    best = min(fit, key=_preference)
    assert best.row.accuracy
    caveats = list(best.row.warnings)
    if len({entry.basis for entry in fit}) > 1:
        caveats.append("the candidates were measured on different sets")
    verified = best.row.standing == "verified"
    caveats += [] if verified else ["it has yet to pass the gate"]
    caveats += [] if best.headroom >= ROOM else [f"it has little room: under {ROOM:g} times"]
    run = f" To get it, run: {'; then '.join(best.row.commands)}" if best.row.commands else ""
    return best, (
        f"Take row {best.number}: {best.row.label} ({best.row.bundle}) on {best.device}. "
        f"Of the {'verified ' * verified}choices that meet {wanted}{', with room' * (best.headroom >= ROOM)}, it loses "
        f"least. It takes {best.ms:.1f} ms from frame to event, with {best.headroom:.1f} times headroom. "
        f"It has an AUC of {best.measured('auc'):.3f}, a sensitivity of "
        f"{_sensitivity(best.row)} and a specificity of {best.row.accuracy.metrics['specificity']} "
        f"on {best.row.accuracy.data}." + "".join(f" Warning: {caveat}." for caveat in caveats) + run
    )
