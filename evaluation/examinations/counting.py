"""A recording's flags and findings at any threshold, held against its lesions.

`Alarm` and `Findings` take one frame at a time. These are their rules on whole arrays, which is what makes hundreds of
thresholds affordable. A test holds the two together.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...edge.bundle.manifest import AlarmRule
from ...edge.bundle.readout import score_of
from ...edge.imaging.descriptors import view_changed
from ...edge.imaging.frames import Floats
from ...edge.pipeline.findings import CLOSE_AFTER_S, LONGEST_S, TIME_TOLERANCE_S
from ..metrics import Flags
from .lesions import Examination, Truth
from .scores import RecordingScores

Places = NDArray[np.intp]
THRESHOLDS = score_of(np.arange(16, -8, -0.125))
"""From the highest down, evenly in logits."""
MOST_FLAGGED = 0.5
"""Past this share of normal frames, findings merge, and so a lower threshold would seem to make fewer false ones."""


def flags_at(scores: Floats, skipped: Flags | None, threshold: float, rule: AlarmRule | None) -> Flags:
    kept = np.ones(len(scores), bool) if skipped is None else ~skipped
    flags = (scores >= threshold) & kept
    if rule is None:
        return flags
    counts = np.concatenate([np.ones(rule.window, int), flags | np.isnan(scores)]).cumsum()
    return np.asarray(
        flags & ((counts[rule.window :] - counts[: -rule.window] >= rule.needed) | (scores >= rule.at_once))
    )


def finding_starts(recording: RecordingScores, flagged: Places) -> Places:
    """The places in `flagged` at which a finding opens."""
    times, views = recording.times[flagged], recording.views[flagged]
    opens = np.diff(times, prepend=-np.inf) - TIME_TOLERANCE_S >= CLOSE_AFTER_S
    opens[1:] |= view_changed(views[:-1], views[1:]) | (np.diff(recording.labels[flagged]) != 0)
    starts = np.flatnonzero(opens)
    ends, seconds = np.append(starts, len(flagged))[1:], times.tolist()
    for start, end in np.stack([starts, ends], 1)[times[ends - 1] - times[starts] > LONGEST_S].tolist():
        for place in range(start + 1, end):
            if seconds[place] - seconds[start] > LONGEST_S:
                opens[start := place] = True
    return np.flatnonzero(opens)


@dataclass(frozen=True)
class Counted:
    flags: Flags
    first: Places
    last: Places
    peak_scores: Floats
    true: Flags
    false: Flags
    """Those five are for each finding. One that is neither true nor false lies where the labels do not say."""
    first_flags: Places
    """For each lesion: its first frame that is flagged, or -1."""
    delays_s: Floats
    """For each lesion that is found."""

    @property
    def found(self) -> Flags:
        return self.first_flags >= 0


class LabelledRecording:
    def __init__(self, exam: Examination, recording: RecordingScores, period: float) -> None:
        self.exam, self.recording, self.truth = exam, recording, exam.truth(len(recording.times))
        self.lesions = [lesion.frames for lesion in exam.lesions]
        hours = np.diff(recording.times, append=recording.times[-1] + period) / 3600
        hours[np.isnan(recording.scores)] = 0  # Time that was not examined could have brought no false finding.
        labelled = self.truth != Truth.UNLABELLED
        self.hours, self.unlabelled_hours = float(hours[labelled].sum()), float(hours[~labelled].sum())
        self._before = {kind: np.append(0, np.cumsum(self.truth == kind)) for kind in Truth}
        self.normal_frames = int(np.sum((self.truth == Truth.NORMAL) & ~np.isnan(recording.scores)))

    def count(self, threshold: float, rule: AlarmRule | None, prefilter: bool = False) -> Counted:
        recording = self.recording
        flags = flags_at(recording.scores, recording.skipped if prefilter else None, threshold, rule)
        starts = finding_starts(recording, flagged := np.flatnonzero(flags))
        first, last = flagged[starts], flagged[np.append(starts, len(flagged))[1:] - 1]
        touches = {kind: before[last + 1] > before[first] for kind, before in self._before.items()}
        hits = np.array([next(iter(frames[flags[frames]]), -1) for frames in self.lesions], np.intp)
        begins = np.array([frames[0] for frames in self.lesions], np.intp)
        return Counted(
            flags,
            first,
            last,
            np.maximum.reduceat(recording.scores[flagged], starts),
            true=touches[Truth.LESION],
            false=touches[Truth.NORMAL] & ~touches[Truth.LESION] & ~touches[Truth.OTHER_DISEASE],
            first_flags=hits,
            delays_s=(recording.times[hits] - recording.times[begins])[hits >= 0],
        )

    def sweep(self, rule: AlarmRule | None) -> Floats:
        """Rows of the lesions found, the false findings, the summed delays and the false flags, at `THRESHOLDS`."""
        counts = (self.count(threshold, rule) for threshold in THRESHOLDS.tolist())
        normal = self.truth == Truth.NORMAL
        return np.array([(c.found.sum(), c.false.sum(), c.delays_s.sum(), c.flags[normal].sum()) for c in counts]).T


def usable_thresholds(false_flags: Floats, normal_frames: int) -> int:
    """How many of `THRESHOLDS` mean anything."""
    return max(1, int(np.sum(false_flags <= MOST_FLAGGED * normal_frames)))
