"""Each recording's scores: from the cache, or else from this machine or a Dask cluster."""

import io
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...edge import Bundle, HanetError, Progress, Reading, Source
from ...edge.bundle.manifest import Used
from ...edge.core.errors import explained, listing, require
from ...edge.core.files import make_folder, sha256_text, write_atomically
from ...edge.pipeline.plan import Plan, plan_for, resolve_plan
from ...edge.sources import redact
from ..labels import case_hash
from ..record_folder import record_folder
from ..verification import fitted_on
from .identity import content_hash
from .lesions import Examination, Examinations
from .scores import RecordingScores, ScoringJob

_VERSION = "2"
_CONNECT_S = 10
THE_GATE = "The gate"
"""The purpose that also refuses what any later step has seen."""


@dataclass(frozen=True)
class ScoringPlan:
    reading: Reading = field(default_factory=Reading)
    backend: str = "auto"
    precision: str = "auto"
    cache: Path | None = None
    """By default, `scores` in the folder of the bundle's records."""
    scheduler: str | None = None


def _on_a_cluster(address: str, jobs: Mapping[Path, ScoringJob], progress: Progress) -> Iterator[tuple[Path, bytes]]:
    require("cluster")
    from distributed import Client, as_completed

    with explained(f"no Dask scheduler answers at {redact(address)}", OSError, ValueError):
        client = Client(address, timeout=_CONNECT_S, set_as_default=False)
    with client:
        if not client.nthreads():
            progress.note("The cluster has no workers yet: waiting for one.")
        files = {client.submit(ScoringJob.run, job, pure=False): file for file, job in jobs.items()}
        for done in progress.track(as_completed(list(files), loop=client.loop), "Scoring on the cluster", len(files)):
            yield files.pop(done), done.result()
            done.release()


class ScoreCache:
    """Scores whatever it lacks when it is made. For a `purpose`, it first refuses what it or a rival was trained on.

    By default it tries the engine that runs at the bundle's own threshold, with every shortcut that is fitted.
    The scores of a recording that was not read whole serve this run alone, since the next read may succeed.
    """

    def __init__(
        self,
        bundle: Bundle,
        exams: Examinations,
        plan: ScoringPlan,
        progress: Progress,
        trial: Plan | None = None,
        purpose: str | None = None,
        rivals: Sequence[Bundle] = (),
    ) -> None:
        bundle.require_trained()
        self.bundle, self.reading, self._exams = bundle, plan.reading, exams.items
        self.identities: dict[Path, str] = {}
        self.warnings: list[str] = []
        for exam in progress.track(exams.items, "Checking the recordings", len(exams.items)):
            if (source := Source(exam.path)).live:
                raise HanetError(f"{exam.name} is a live source, and this command reads recordings")
            plan.reading.check(source)
            if source.count:
                exam.check_length(source.count)
            self.identities[exam.path] = content_hash(exam.path, source)
            self.warnings += source.warnings(None if plan.reading.timestamps else plan.reading.fps)
        self._folder = record_folder(bundle.path, plan.cache, "--cache") / ("" if plan.cache else "scores")
        for each, (step, used) in ((e, own) for e in rivals or [bundle] for own in fitted_on(e.manifest).items()):
            if purpose and (step == "train" or purpose == THE_GATE) and (seen := self.seen_in(used)):
                raise HanetError(
                    f"{len(seen)} recordings of {exams.name}, or their cases, were used to {step} "
                    f"{each.path.name}: {listing(seen, 3)}. {purpose} needs recordings and cases of its own"
                )
        self.plan = trial or resolve_plan(
            bundle, backend=plan.backend, precision=plan.precision, reading=plan.reading, trial=True, progress=progress
        )
        self._files = {exam.path: self._file(exam.path) for exam in exams.items}
        jobs = {self._files[e.path]: self._job(e) for e in exams.items if not self._files[e.path].exists()}
        if cached := sum(file not in jobs for file in self._files.values()):
            progress.note(f"The scores of {cached} of the {len(exams.items)} recordings come from {self._folder}.")
        make_folder(self._folder)
        local = ((file, job.run(progress)) for file, job in jobs.items())
        for file, content in _on_a_cluster(plan.scheduler, jobs, progress) if plan.scheduler else local:
            if len(RecordingScores.load(io.BytesIO(content)).problems):
                aside = self._for_this_run / file.name
                self._files = {path: aside if own == file else own for path, own in self._files.items()}
                write_atomically(aside, content)
            else:
                write_atomically(file, content)

    @cached_property
    def _for_this_run(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="hanet-scores-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    @property
    def data_sha256(self) -> str:
        """Of the recordings and their labels."""
        labels = ((e, [(lesion.label, lesion.spans) for lesion in e.lesions]) for e in self._exams)
        parts = (
            repr((self.identities[e.path], int(e.rest), [(span, int(kind)) for span, kind, _ in e.stretches], lesions))
            for e, lesions in labels
        )
        return sha256_text(*sorted(parts))

    def seen_in(self, used: Used) -> list[str]:
        """The names of the recordings that a step has seen, or whose cases it has."""
        known = {*used.videos, *used.cases}
        marks = {e.name: {self.identities[e.path], case_hash(e.path.stem), case_hash(e.case)} for e in self._exams}
        return [name for name, own in marks.items() if known & own]

    def _file(self, recording: Path) -> Path:
        """Named by all that its content depends on."""
        plan, model = self.plan, [*self.plan.engine.built().key, self.bundle.manifest.classes.model_dump_json()]
        model += map(repr, self.bundle.manifest.readout.by_class.items())
        if plan.prefilter or plan.screen:
            model += [repr(plan.threshold), *plan.shortcuts.values(), *(p.model_dump_json() for p in plan.profiles)]
        return (
            self._folder / f"{sha256_text(_VERSION, *model, repr(self.reading), self.identities[recording])[:32]}.npz"
        )

    def plan_at(self, threshold: float | None, prefilter: bool, trial: bool = True) -> Plan:
        """With the same engine."""
        return plan_for(self.plan.engine, threshold=threshold, reading=self.reading, prefilter=prefilter, trial=trial)

    def _job(self, exam: Examination) -> ScoringJob:
        spec, spans = self.plan.engine, tuple(tuple(lesion.frames.tolist()) for lesion in exam.lesions)
        engine = spec.backend.name, spec.precision, spec.backend.processor()
        stages = self.plan.threshold, bool(self.plan.prefilter or self.plan.screen), self.plan.profiles
        return ScoringJob(self.bundle.path.resolve(), *engine, *stages, self.reading, exam.path, spans)

    def __getitem__(self, exam: Examination) -> RecordingScores:
        try:
            scores = RecordingScores.load(self._files[exam.path])
        except Exception as error:  # The zip and array readers raise many kinds of error on a damaged file.
            raise HanetError(
                f"the cached scores of {exam.name} are damaged: delete {self._files[exam.path]}"
            ) from error
        labelled = max((span.stop for span, _, _ in exam.stretches), default=0)
        return scores.padded(labelled, self.reading.period) if scores.cut_short else scores
