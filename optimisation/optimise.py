"""From a bundle and labelled frames to the fastest plan that passes the gate, or else to the original."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..calibration.int8 import DEFAULT_FRAMES, quantise
from ..calibration.parts import Given, Parts
from ..calibration.sampling import StoredFrame, sample_frames, used
from ..calibration.threshold import DEFAULT_SENSITIVITY, tune_on
from ..edge import Bundle, Crop, HanetError, Progress, Reading
from ..edge.core.files import make_folder, refuse_occupied, staged_folder, write_atomically
from ..edge.inference.engines import EngineSpec, candidates, time_backends, usable_backends
from ..evaluation.criteria import Limits, criteria_for, store_criteria
from ..evaluation.gate import FEWEST_CASES
from ..evaluation.profile import PROFILE_FRAMES
from ..evaluation.record_folder import record_folder
from ..evaluation.scoring import Frames, reference_scores
from ..evaluation.splits import SHARES, recorded_cases
from ..evaluation.verification import Verification, refuse_fitted, refuse_overlap, verify
from ..release.record import write_record
from . import timing
from .candidates import Assessor, Candidate
from .plot import plot
from .search import Deadline, Search

DEFAULT_MINUTES = 25.0
_CLEARLY_FASTER = 1.05


@dataclass(frozen=True)
class Optimised:
    candidates: list[Candidate]
    not_tried: list[str]
    plot: Path
    chosen: Candidate | None = None
    gate: Verification | None = None
    """Of the one that was chosen, if any met the criteria on the cases that choose."""
    record: dict[str, Any] | None = None

    @property
    def passed(self) -> bool:
        return self.gate is not None and self.gate.verdict == "pass"


def _prepare(base: Bundle, parts: Parts, crop: Crop | None, scratch: Path, progress: Progress) -> tuple[Frames, Frames]:
    """Check that the three parts are apart, and calibrate and tune if need be. Returns the choosing and the gate's."""
    assert parts.unlabelled
    manifest, offered = base.manifest, list[StoredFrame]()
    choosing, gate = (
        Frames(parts.sets[part], manifest.preprocessing, progress, crop, manifest.classes)
        for part in ("tune", "verify")
    )
    refuse_fitted(base, gate)
    refuse_overlap(gate, choosing.used, "choose", "The gate")
    refuse_overlap(choosing, manifest.learnt, "train", "Choosing")
    drawn = sample_frames(parts.unlabelled, PROFILE_FRAMES, manifest.preprocessing, scratch, progress, crop, offered)
    for frames, purpose in ((gate, "The gate"), (choosing, "Choosing")):
        refuse_overlap(frames, used(offered), "calibrate", purpose)
    if not manifest.calibration:
        quantise(base, drawn, DEFAULT_FRAMES, scratch, crop, progress)
    if not manifest.threshold:
        tune_on(base, choosing, DEFAULT_SENSITIVITY, Reading().period, progress)
    base.store_split({**parts.split, **manifest.split})
    return choosing, gate


def _time(timed: Sequence[Candidate], frames: Frames, progress: Progress) -> None:
    """On the normal frames, as nearly all of an examination's are."""
    files = [sample.path for sample in frames.samples if sample.kind == "normal" and sample.path]
    for candidate in progress.track(timed, "Timing whole scans", len(timed)):
        candidate.rates.append(timing.scan_rate(candidate.plan, files))


def _fastest(accepted: Sequence[Candidate]) -> Candidate:
    """Of those that are level with the fastest, the first: it departs least from the original."""
    return next(each for each in accepted if each.rate * _CLEARLY_FASTER >= max(other.rate for other in accepted))


def _choose(search: Search, gate: Frames, progress: Progress) -> Candidate | None:
    search.precisions()
    if not search.accepted:
        return None
    search.other_networks()
    if (cases := len(set(filter(None, gate.cases)))) < FEWEST_CASES:
        for other in (each for each in search.accepted if each.how):
            other.shortfalls.append(f"the gate takes {FEWEST_CASES} cases to pass another network, and has {cases}")
    _time(search.found, search.choosing, progress)
    search.screen(_fastest(search.accepted))
    _time([each for each in search.found if not each.rates], search.choosing, progress)
    close = [each for each in search.accepted if 1.5 * each.rate > _fastest(search.accepted).rate]
    _time(2 * close if len(close) > 1 else [], search.choosing, progress)
    return _fastest(search.accepted)


def _publish(bundle: Bundle, out: Path) -> Bundle:
    with staged_folder(out, public=True) as folder:
        bundle.copy_into(folder)
    return Bundle(out)


def optimise(
    original: Bundle,
    given: Given,
    out: Path,
    *,
    minutes: float = DEFAULT_MINUTES,
    backend: str = "auto",
    limits: Limits | None = None,
    crop: Crop | None = None,
    records: Path | None = None,
    progress: Progress,
) -> Optimised:
    """`out` is the plan that passed, or else a copy of the original. The chosen one then joins the records."""
    clock, manifest = Deadline(progress, minutes), original.manifest
    next(usable_backends(backend, "auto"))
    original.require_trained()
    refuse_occupied(out)
    records = record_folder(out, records)
    refuse_occupied(records / "candidate")
    with tempfile.TemporaryDirectory(prefix="hanet-optimise-") as scratch:
        base = _publish(original, (work := Path(scratch)) / "original" / original.path.resolve().name)
        criteria = criteria_for(base, limits, another_network=True)
        if criteria.max_false_findings_per_hour is not None or (
            manifest.threshold and not manifest.threshold.wanted_sensitivity
        ):
            raise HanetError(
                f"{original.path} is held to a rate of false findings, which frames cannot show: optimise a copy that "
                "is tuned on frames, and then tune and verify the result on recordings"
            )
        store_criteria(base, criteria)
        if base.manifest.criteria_in_force != criteria:  # Stricter ones, which a gate leaves out of a signed bundle.
            base.store_criteria(criteria)
        parts = given.read(SHARES, manifest.classes, recorded_cases(manifest), progress)
        choosing, gate = _prepare(base, parts, crop, work, progress)
        if backend == "auto":
            time_backends(base, "auto", progress)
        own = EngineSpec(base, next(candidates(base, backend)).backend, "fp32")
        assessor = Assessor(own, reference_scores(base, choosing, progress, profiled=False), criteria, progress)
        assert parts.unlabelled
        search = Search(base, assessor, parts.unlabelled, choosing, work, clock)
        chosen = _choose(search, gate, progress)
        _time([each for each in search.found if not each.rates], choosing, progress)
        make_folder(records)
        write_atomically(picture := records / "candidates.png", plot(search.found, chosen, choosing.name))
        if not chosen:
            _publish(original, out)
            return Optimised(search.found, search.not_tried, picture)
        spec, against = chosen.plan.engine, base if chosen.how else None
        progress.note(f"The gate judges {chosen.name}.")
        judged = verify(
            spec.bundle,
            gate.data,
            backend=spec.backend.name,
            precision=spec.precision,
            crop=crop,
            against=against,
            progress=progress,
            prefilter=bool(chosen.plan.screen),
        )
        if judged.verdict != "pass":
            _publish(original, out)
        kept = _publish(spec.bundle, out if judged.verdict == "pass" else records / "candidate")
        judged = replace(judged, plan=replace(judged.plan, engine=replace(spec, bundle=kept)))
        note = f"hanet optimise chose it among {len(search.found)} plans, on {choosing.name}: {chosen.name}"
        record = write_record(kept, [judged], records, [note], parts.cases)
    return Optimised(search.found, search.not_tried, picture, chosen, judged, record)
