"""Which rows can be compared, which are on the Pareto front, and which one to take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..calibration.threshold import check_sensitivity, lesions_needed
from ..edge.core.errors import HanetError, counted
from ..evaluation.metrics import Estimate
from .results import Row, Run

PUBLISHED = "published"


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

    @property
    def accuracy(self) -> float:
        return (
            (self.row.accuracy.metrics["accuracy"].value or 0)
            if self.row.accuracy
            else (self.row.published or {})["accuracy"]
        )


def entries(runs: Sequence[Run]) -> list[NumberedRow]:
    """Two runs on devices of one name, perhaps in two power modes, are told apart by their place."""
    names = Counter(run.device.name for run in runs)
    listed: list[NumberedRow] = []
    for place, run in enumerate(runs, 1):
        device = f"{run.device.name} (run {place})" if names[run.device.name] > 1 else run.device.name
        for row in run.rows:
            listed.append(NumberedRow(len(listed) + 1, device, row, run.deadline_ms or 1000 / run.fps))
    return listed


def by_basis(listed: Sequence[NumberedRow]) -> dict[str, list[NumberedRow]]:
    groups: dict[str, list[NumberedRow]] = {}
    for entry in listed:
        if entry.basis and entry.row.speed:
            groups.setdefault(entry.basis, []).append(entry)
    return groups


def pareto_front(group: Sequence[NumberedRow]) -> list[NumberedRow]:
    """Those than which nothing is both at least as fast and at least as accurate, fastest first."""
    front: list[NumberedRow] = []
    for entry in sorted(group, key=lambda entry: (entry.ms, -entry.accuracy)):
        if not front or entry.accuracy > front[-1].accuracy:
            front.append(entry)
    return front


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
    slowest = row.speed.paced.event_ms.p99 + (row.cascade.screen_ms if row.cascade else 0)
    late = slowest > (needs.deadline_ms or entry.deadline_ms)
    return "frames miss the deadline" if late else None


def recommend(listed: Sequence[NumberedRow], needs: Needs) -> tuple[NumberedRow | None, str]:
    """The fastest verified row that meets the needs, and a sentence that says so, or why there is none."""
    ours = [entry for entry in listed if not entry.row.rival]
    deadlines = " or ".join(f"{ms:g}" for ms in sorted({needs.deadline_ms or entry.deadline_ms for entry in listed}))
    wanted = (
        f"a sensitivity of {needs.sensitivity:.1%}, a specificity of {needs.specificity:.1%} and, "
        f"for 99% of paced frames, a deadline of {deadlines} ms"
    )
    fit = [entry for entry in ours if objection(entry, needs) is None]
    if not fit:
        reasons = Counter(objection(entry, needs) for entry in ours).most_common()
        causes = (f" {counted(n, 'row')} cannot be recommended, because {why}." for why, n in reasons)
        return None, f"No verified choice meets {wanted}.{''.join(causes)}"
    best = min(fit, key=lambda entry: entry.ms)
    assert best.row.accuracy
    caveats = list(best.row.warnings)
    if len({entry.basis for entry in fit}) > 1:
        caveats.append("the candidates were measured on different sets")
    verified = best.row.standing == "verified"
    caveats += [] if verified else ["it has yet to pass the gate"]
    run = f" To get it, run: {'; then '.join(best.row.commands)}" if best.row.commands else ""
    return best, (
        f"Take row {best.number}: {best.row.label} ({best.row.bundle}) on {best.device}. "
        f"It is the fastest{' verified' if verified else ''} "
        f"choice that meets {wanted}: {best.ms:.1f} ms from frame to event, a sensitivity of "
        f"{_sensitivity(best.row)} and a specificity of {best.row.accuracy.metrics['specificity']} "
        f"on {best.row.accuracy.data}." + "".join(f" Warning: {caveat}." for caveat in caveats) + run
    )
