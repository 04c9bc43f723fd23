"""`prefilter fit --screen`: the cut on a small model's score that keeps the full model's flags."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..edge import Bundle, HanetError, Progress, Reading, Source, choose_engine
from ..edge.bundle.criteria import Criteria
from ..edge.bundle.manifest import Used
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import crop_text, frame_hash
from ..edge.inference.engines import EngineSpec, candidates, median_latencies
from ..edge.pipeline.batching import RunningModel
from ..edge.pipeline.familiarity import Familiarity
from ..edge.pipeline.feed import prepared_frames
from ..edge.pipeline.screen import AUDIT_EVERY, clears
from ..edge.sources import Capture
from ..evaluation.examinations.identity import recordings_used
from ..evaluation.gate import judge_loss
from ..evaluation.labels import LabelledSet, case_hash, read_labels
from ..evaluation.recordings import open_recordings
from ..evaluation.tables import TABLE_SUFFIXES
from .prefilter import AIM


@dataclass(frozen=True)
class ScreenFit:
    stored: bool
    reason: str | None
    """Why the screen is refused, if it is."""
    screen: str
    cut: float
    frames: int
    skipped: int
    flags: int
    flags_lost: int
    time_share: float
    """The small model's time for a frame, as a share of the full one's."""
    speedup: float
    """Over frames that raise no flag, as nearly all of an examination's do."""
    warnings: list[str]


class _Frame(NamedTuple):
    flagged: bool
    small_score: float
    familiar: bool
    digest: str


def keeping_cut(scores: Sequence[float], aim: Criteria = AIM) -> float:
    """The highest cut that loses no more of these scores than the aim allows."""
    return sorted(scores)[math.floor(aim.ulcers * len(scores) + 1e-9)] if scores else 0.0


def _refuse_learnt(name: str, what: str) -> HanetError:
    return HanetError(
        f"the small model learnt from {what} of {name}. It is surer there than on new patients, so a cut that is "
        "fitted there loses more lesions than it shows: fit on other recordings"
    )


def _captures(data: LabelledSet | Source, name: str, learnt: Used, digests: list[str]) -> Iterator[Capture]:
    """`digests` gets each frame's hash just before the frame is handed on."""
    frames = set(learnt.frames)
    for capture in data.captures() if isinstance(data, Source) else (Capture(s.read(), s.name) for s in data.samples):
        digests.append("" if capture.image is None else frame_hash(capture.image))
        if digests[-1] in frames:
            raise _refuse_learnt(name, capture.name or f"frame {len(digests) - 1}")
        yield capture


def _open(
    given: Sequence[str | Path | LabelledSet], learnt: Used, reading: Reading
) -> dict[Path, LabelledSet | Source]:
    sets = {Path(each.name): each for each in given if isinstance(each, LabelledSet)}
    paths = [each for each in given if not isinstance(each, LabelledSet)]
    tables = [Path(path) for path in paths if Path(path).suffix.lower() in TABLE_SUFFIXES]
    recordings = [path for path in paths if Path(path) not in tables]
    sources = open_recordings(recordings) if recordings or not (tables or sets) else {}
    sets |= {path: read_labels(path) for path in tables}
    for source in sources.values():
        reading.check(source)
    for path, data in sets.items():
        data.require_images(data.samples)
        if case := next((sample.case for sample in data.samples if sample.case_hash in learnt.cases), None):
            raise _refuse_learnt(path.name, f"the case {case}")
        unnamed = (sample.video for sample in data.samples if not (sample.case and learnt.cases))
        if video := next((name for name in unnamed if case_hash(name) in (*learnt.videos, *learnt.cases)), None):
            raise _refuse_learnt(path.name, f"the video {video}")
    return {**sources, **sets}


def fit_screen(
    bundle: Bundle,
    small: Bundle,
    recordings: Sequence[str | Path | LabelledSet],
    *,
    backend: str = "auto",
    precision: str = "auto",
    reading: Reading | None = None,
    progress: Progress = SILENT,
) -> ScreenFit:
    """Store `small` in the bundle with its cut, unless it saves no time. A refusal changes nothing."""
    bundle.require_changeable()
    reading, own, manifest = reading or Reading(), small.manifest, bundle.manifest
    small.require_trained()
    if own.preprocessing.size > manifest.preprocessing.size or own.model_sha256 == manifest.model_sha256:
        raise HanetError(f"--screen is {own.title}, and the bundle is {manifest.title}: give a smaller model")
    if manifest.profiles and not own.profiles:
        raise HanetError(
            f"{small.path} has no profile, so it could skip unfamiliar frames: run `hanet calibrate` on it"
        )
    learnt = own.trained | (own.calibration.used if own.calibration else Used())
    given = _open(recordings, learnt, reading)
    spec = choose_engine(bundle, backend, precision, progress=progress)
    screen = next(candidates(small, spec.backend.name, precision))
    known, known_to_small = (Familiarity(each.known_profiles) for each in (manifest, own))
    rows: list[_Frame] = []
    # `auto` runs float until INT8 has passed the gate, and the screen must still save time then.
    offered = candidates(bundle, spec.backend.name, precision)
    fastest = next((each for each in offered if not each.under_suspicion(bundle.threshold)), spec)
    with spec.open(progress) as full_engine, screen.open(progress) as small_engine:
        with nullcontext(full_engine) if fastest.precision == spec.precision else fastest.open(progress) as timed:
            full_s, small_s = median_latencies([timed, small_engine])
        full, front = RunningModel.in_process(full_engine, manifest), RunningModel.in_process(small_engine, own)
        for path, data in given.items():
            digests: list[str] = []
            frames = prepared_frames(_captures(data, path.name, learnt, digests), manifest.preprocessing, reading.crop)
            count = data.count if isinstance(data, Source) else len(data.samples)
            for arrival in progress.track(frames, f"Scoring {path.name} with both models", count):
                if arrival.frame is not None:
                    flagged = (full.of_frame(arrival.frame).score or 0) >= bundle.threshold
                    outcome = front.of_frame(arrival.frame)
                    familiar = clears(outcome, math.inf, known_to_small) and not known.of_picture(arrival.small)
                    rows.append(_Frame(flagged, outcome.score or 0.0, familiar, digests[-1]))
    samples = [sample for data in given.values() if isinstance(data, LabelledSet) for sample in data.samples]
    seen = learnt | Used.of((), (s.case_hash for s in samples), (case_hash(s.video) for s in samples))
    seen |= recordings_used((path, data) for path, data in given.items() if isinstance(data, Source))
    return _decide(bundle, screen, rows, small_s / full_s, seen, crop_text(reading.crop))


def _decide(
    bundle: Bundle, screen: EngineSpec, rows: Sequence[_Frame], time_share: float, learnt: Used, crop: str | None
) -> ScreenFit:
    flags = {row.digest: row for row in rows if row.flagged}  # A frame that is repeated shows nothing more.
    criteria = bundle.manifest.criteria_in_force
    cut = keeping_cut([row.small_score for row in flags.values()], criteria.tightened(AIM))
    skipped = [row for row in rows if row.familiar and row.small_score < cut]
    quiet_share = sum(not row.flagged for row in skipped) / max(sum(not row.flagged for row in rows), 1)
    speedup, reason = 1 / (1 + time_share - quiet_share * (1 - 1 / AUDIT_EVERY)), None
    warnings = list(dict.fromkeys(bundle.manifest.warnings + screen.bundle.manifest.warnings))
    lost = len({row.digest for row in skipped if row.flagged})
    if (judgement := judge_loss(lost, len(flags), "full model's flags", criteria)).verdict != "pass":
        reason = judgement.reasons[0]
    elif speedup <= 1:
        reason = (
            f"it saves no time here, since it takes {time_share:.0%} of the full model's time, "
            f"and skips {quiet_share:.0%} of the frames that raise no flag"
        )
    else:
        used, with_weights = learnt | Used.of(flags, (), ()), screen.backend.suffix is None
        fitted = {"cut": cut, "threshold": bundle.threshold, "crop": crop, "used": used}
        bundle.store_screen(screen.bundle, screen.precision, with_weights, **fitted)
    name = f"{screen.bundle.manifest.title}, {screen}"
    counts = len(rows), len(skipped), len(flags), lost
    return ScreenFit(not reason, reason, name, cut, *counts, round(time_share, 3), round(speedup, 2), warnings)
