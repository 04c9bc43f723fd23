"""How each release has behaved in use, month by month, from a folder of studies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..edge import Progress, Study
from ..edge.core.clock import clock_was_set
from ..edge.core.errors import first_line
from ..edge.report.marks import marked
from ..edge.study.changes import Review
from ..edge.study.events import StartEvent
from ..edge.study.overview import Overview

_Group: TypeAlias = tuple[str | None, str, float, str | None, tuple[tuple[str, float], ...]]
_COUNTS = """SELECT total(json LIKE '%"status":"scored"%' OR json LIKE '%"status":"skipped"%'),
total(json LIKE '%"flagged":true%'), total(json LIKE '%"unfamiliar":"%')
FROM events WHERE type = 'frame' AND id > ? AND id < ?"""


@dataclass(frozen=True)
class ReleaseMonth:
    month: str | None
    """In UTC. None if the device's clock was not set."""
    release: str
    threshold: float
    model: str | None
    thresholds: dict[str, float]
    """Of each class, where several are flagged."""
    studies: int
    frames: int
    """Those that were scored or skipped."""
    flags_per_hour: float | None
    flagged_share: float | None
    unfamiliar: int
    unfamiliar_share: float | None
    reviewed: int
    dismissed: int
    dismissed_share: float | None


def _release(start: StartEvent) -> str:
    """A bundle that was not installed goes by its model's name and weights."""
    return start.installed or f"{start.model} ({(start.hashes.get('weights') or '')[:12]})"


def _runs(study: Study) -> Iterator[tuple[_Group, dict[str, float]]]:
    """The database counts the frames, so the quiet ones are never parsed."""
    review, overview = Review.read(study), Overview()
    for event, utc in study.dated_events(quiet_frames=False):
        overview.add(event, utc)
    with study.reading() as database:
        starts = [each for (each,) in database.execute("SELECT id FROM events WHERE type = 'start' ORDER BY id")]
        spans = zip(starts, [*starts[1:], 1 << 62], strict=False)
        counts = [database.execute(_COUNTS, span).fetchone() for span in spans]
    findings = [marked(overview, number, review) for number in overview.findings if number in review.marks]
    ends = [*(run.first_index for run in overview.runs[1:]), 1 << 62]
    for run, end, (frames, flagged, unfamiliar) in zip(overview.runs, ends, counts, strict=False):
        marks = Counter(each["mark"] for each in findings if run.first_index <= each["first_index"] < end)
        month, start = run.began[:7] if clock_was_set(run.began) else None, run.start
        figures = {"frames": frames, "hours": frames / start.fps / 3600, "flagged": flagged, "unfamiliar": unfamiliar}
        reviewed = {"reviewed": marks["confirmed"] + marks["dismissed"], "dismissed": marks["dismissed"]}
        by_class = tuple(start.thresholds.items()) if len(start.thresholds) > 1 else ()
        yield (month, _release(start), start.threshold, start.model, by_class), figures | reviewed


def _row(group: _Group, studies: int, total: dict[str, float]) -> ReleaseMonth:
    def share(part: str, whole: str) -> float | None:
        return total[part] / total[whole] if total[whole] else None

    return ReleaseMonth(
        *group[:-1],
        thresholds=dict(group[-1]),
        studies=studies,
        frames=round(total["frames"]),
        flags_per_hour=share("flagged", "hours"),
        flagged_share=share("flagged", "frames"),
        unfamiliar=round(total["unfamiliar"]),
        unfamiliar_share=share("unfamiliar", "frames"),
        reviewed=round(total["reviewed"]),
        dismissed=round(total["dismissed"]),
        dismissed_share=share("dismissed", "reviewed"),
    )


def trend(folders: Sequence[str], progress: Progress) -> tuple[list[ReleaseMonth], int, list[str]]:
    """Returns how many studies it rests on too, of which copies count once, and why any was left out."""
    totals = defaultdict[_Group, dict[str, float]](lambda: defaultdict(float))
    studies, seen, problems = Counter[_Group](), set[str](), []
    for folder in progress.track(sorted(folders), "Reading the studies", len(folders)):
        try:
            runs = [] if (study := Study(folder)).id in seen else list(_runs(study))
        except Exception as error:  # One damaged study must not hide the others.
            problems.append(f"{folder} is left out: {first_line(error)}")
            continue
        seen.add(study.id)
        studies.update({group for group, _ in runs})
        for group, figures in runs:
            for name, value in figures.items():
                totals[group][name] += value
    groups = sorted(totals, key=lambda group: (group[0] or "", *group[1:]))
    return [_row(group, studies[group], totals[group]) for group in groups], len(seen), problems
