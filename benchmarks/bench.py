"""`bench`: every engine of some bundles, and their rivals, timed by turns. One that fails does not end the run."""

import math
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ..calibration.int8 import DEFAULT_FRAMES, calibrate
from ..calibration.sampling import MIN_FRAMES, sample_frames
from ..edge import Bundle, HanetError, Progress, Source
from ..edge.backends import backend_names, get_backend
from ..edge.backends.base import Backend
from ..edge.bundle.folder import short_name
from ..edge.bundle.manifest import Precision
from ..edge.bundle.readout import Readout
from ..edge.core import machine
from ..edge.core.errors import first_line
from ..edge.imaging.frames import Image
from ..edge.inference.engines import EngineSpec, choose_engine, median_latencies, usable_backends
from ..edge.inference.running import Running
from ..edge.inference.screens import screen_for
from ..edge.inference.worker import Job
from ..edge.pipeline.plan import each_once, plan_for
from ..edge.pipeline.screen import AUDIT_EVERY
from ..evaluation.baselines import HAND_CRAFTED, BagOfWords
from ..evaluation.labels import LabelledSet, read_labels
from ..evaluation.scoring import Frames, reference_spec
from ..evaluation.synthetic import SyntheticStudy, write_labelled_set
from ..evaluation.verification import refuse_overlap
from ..export import ExportOptions
from ..export.architectures import architecture
from ..export.exporter import export_untrained
from . import paper
from .accuracy import Evaluator, weakest
from .choice import in_doubt
from .commands import plan_facts
from .device import describe_device
from .monitoring import TimedMonitor
from .power import find_meter
from .results import Cascade, Row, Run
from .rivals import COMPILED, EAGER, RIVALS, make_rival, trtexec_latency
from .sweep import Sweep

TURN = 5
"""Frames in a row for one contender: enough for its clocks to settle, and few enough for all to meet the same load."""
_TIMED_BATCHES, _MOST_REPEATS = 3, 2
_ROOM_FACTOR, _ROOM_MB = 6, 1500
_SPARE_SHARE = 0.25
"""Of the memory, for what loaded engines take once they are given batches."""
_SYNTHETIC_SOURCE = f"synthetic H.264 video of {paper.SIZE} pixels"
_JETPACK_TRTEXEC = "/usr/src/tensorrt/bin"


@dataclass(frozen=True)
class BenchOptions:
    backends: Sequence[str] = ()
    precisions: Sequence[str] = ()
    frames: int = 50
    fps: float = 2.0
    source: Source | None = None
    data: LabelledSet | None = None
    rivals: bool = False
    calibration: LabelledSet | None = None
    """What the rivals' quantisers are given; by default synthetic frames."""
    device_name: str | None = None
    baselines: LabelledSet | None = None
    """What the hand-crafted baselines are fitted on."""
    sweep: Sweep | None = None
    which_rivals: Sequence[tuple[str, Precision]] = RIVALS

    def usable(self) -> list[Backend]:
        """What was named must be available."""
        if self.source and self.source.live:
            raise HanetError("--source is replayed for each contender, so it must be a recording")
        named = [next(usable_backends(name, "auto")) for name in self.backends]
        backends = list({backend.name: backend for backend in named}.values())
        backends = backends or [backend for backend in map(get_backend, backend_names()) if not backend.problem()]
        offered = sorted({precision for backend in backends for precision in backend.precisions()})
        if absent := [precision for precision in self.precisions if precision not in offered]:
            raise HanetError(f"{absent[0]} is not available here: these backends run {' and '.join(offered)}")
        return backends

    def wants(self, precision: str) -> bool:
        return not self.precisions or precision in self.precisions


@dataclass(eq=False)
class _Contender:
    facts: dict[str, Any]
    bundle: Bundle | None = None
    jobs: Sequence[Job] = ()
    """One for each of the bundle's models."""
    pipeline: TimedMonitor | None = field(default=None, repr=False)

    @property
    def label(self) -> str:
        return Row(**self.facts).label


class _Bench:
    def __init__(self, options: BenchOptions, scratch: Path, progress: Progress) -> None:
        self.options, self.scratch, self.progress = options, scratch, progress
        self.backends, self.meter = options.usable(), find_meter()
        self.contenders: list[_Contender] = []
        self.evaluators: dict[Bundle, Evaluator] = {}

    @cached_property
    def synthetic_set(self) -> LabelledSet:
        return read_labels(write_labelled_set(self.scratch / "synthetic", 1, 12, 3, paper.SIZE))

    @cached_property
    def source(self) -> Source:
        if self.options.source is None:
            SyntheticStudy(1, 30, size=paper.SIZE, ulcer_every=0).write_video(self.scratch / "synthetic.mp4")
        return self.options.source or Source(self.scratch / "synthetic.mp4")

    @contextmanager
    def guarded(self, contender: _Contender) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The rivals' own tools raise whatever they like.
            contender.facts["error"] = first_line(error)
            self.progress.note(f"{contender.label} failed: {first_line(error)}")
            if contender.pipeline:
                contender.pipeline.close()
            contender.jobs, contender.pipeline = (), None

    def _add(self, bundle: Bundle, backend: str, precision: str, **facts: Any) -> _Contender:
        size = max(model.manifest.preprocessing.size for model in bundle.models)
        facts |= {"model": bundle.model_name, "bundle": short_name(bundle.path), "size": size}
        facts |= {"backend": backend, "precision": precision, "warnings": bundle.warnings}
        self.contenders.append(_Contender(facts, bundle))
        return self.contenders[-1]

    def _engines(self, bundle: Bundle) -> list[list[EngineSpec]]:
        """Each backend and precision for all its models; and what `auto` runs, if that is a mixture."""
        models, asked = bundle.models, self.options.precisions
        found = [
            [EngineSpec(model, backend, precision) for model in models]
            for backend in self.backends
            for precision in backend.precisions()
            if all(backend.can_load(model) and precision in (asked or model.manifest.graphs) for model in models)
        ]
        with suppress(HanetError):  # It has failed, as the other rows will show.
            if models[1:] and not (asked or self.options.backends):
                found += [chosen] if len(set(map(str, chosen := list(map(choose_engine, models))))) > 1 else []
        return found

    def enter(self, bundle: Bundle, with_published: bool, role: str | None = None) -> None:
        role = role or ("student" if all(model.manifest.teacher for model in bundle.models) else None)
        figures = paper.published(bundle) if with_published else None
        for specs in self._engines(bundle):
            named = each_once(spec.backend.name for spec in specs), each_once(spec.precision for spec in specs)
            contender = self._add(bundle, *named, processor=specs[0].backend.processor(), published=figures, role=role)
            with self.guarded(contender):
                contender.jobs = specs
                size = sum((spec.bundle.path / spec.built(self.progress).file).stat().st_size for spec in specs)
                contender.facts |= plan_facts(bundle, specs, self.options.fps, False)
                contender.facts["graph_sha256"] = each_once(spec.graph_sha256 for spec in specs)
                contender.facts["engine_mb"] = round(size / 1e6, 1)
        if self.options.rivals:
            self._enter_rivals(bundle, Path(tempfile.mkdtemp(dir=self.scratch)))

    def enter_paper(self, folder: Path) -> None:
        """Each of its models, with random weights."""
        frames, options = self.synthetic_set if self.options.wants("int8") else None, ExportOptions(size=paper.SIZE)
        for arch in paper.MODELS:
            facts = {"model": architecture(arch).name, "bundle": arch, "size": paper.SIZE, "precision": ""}
            self.progress.note(f"Making an untrained {facts['model']}")
            try:
                bundle = export_untrained(arch, folder / arch, options, progress=self.progress).bundle
                if frames:
                    calibrate(bundle, frames, frames=MIN_FRAMES, progress=self.progress)
            except Exception as error:  # Out of memory, most likely. The other models may well fit.
                self.contenders.append(_Contender(facts | {"backend": "export", "error": first_line(error)}))
            else:
                self.enter(bundle, True)

    def enter_baselines(self, bundle: Bundle, data: LabelledSet) -> None:
        """They see frames as this bundle does."""
        view = bundle.manifest.preprocessing
        frames = Frames(data, view, self.progress, classes=bundle.manifest.classes)
        refuse_overlap(self.evaluators[bundle].frames, frames.used, "fit the baselines", "--data")
        for method in self.progress.track(HAND_CRAFTED.values(), "Fitting the baselines", len(HAND_CRAFTED)):
            contender = self._add(bundle, "scikit-learn", "fp64", processor=machine.cpu_name(), rival=True)
            contender.facts |= {"model": method.name, "bundle": f"fitted on {data.name}"}
            with self.guarded(contender):
                contender.jobs = [method(view).fit(frames, np.arange(len(frames.samples)))]
                contender.facts["engine_mb"] = round(len(pickle.dumps(contender.jobs)) / 1e6, 1)

    def _enter_rivals(self, bundle: Bundle, folder: Path) -> None:
        frames: list[Callable[[], Image]] = []
        for name, precision in (rival for rival in self.options.which_rivals if self.options.wants(rival[1])):
            processor = get_backend("torch").processor() if name in (EAGER, COMPILED) else machine.cpu_name()
            with self.guarded(contender := self._add(bundle, name, precision, processor=processor, rival=True)):
                self.progress.note(f"Making {contender.label}")
                if precision == "int8" and not frames:
                    data, view = self.options.calibration or self.synthetic_set, bundle.manifest.preprocessing
                    frames += [
                        stored.load for stored in sample_frames(data, DEFAULT_FRAMES, view, folder, self.progress)
                    ]
                if precision == "int8" and not self.options.calibration:
                    contender.facts["warnings"] += ["calibrated on synthetic frames"]
                contender.jobs = [rival := make_rival(name, precision, bundle, frames, folder)]
                size = sum(file.stat().st_size for file in rival.file.parent.glob(f"{rival.file.stem}.*"))
                contender.facts["engine_mb"] = round(size / 1e6, 1)
        program = shutil.which("trtexec") or shutil.which("trtexec", path=_JETPACK_TRTEXEC)
        wanted: list[Precision] = [precision for precision in bundle.manifest.graphs if self.options.wants(precision)]
        for precision in wanted if program else ():
            contender = self._add(bundle, "trtexec", precision, processor=machine.gpu_name() or "", rival=True)
            with self.guarded(contender):
                contender.facts["alone_ms"] = trtexec_latency(str(program), bundle, precision, folder)

    def _load(self, contender: _Contender, stack: ExitStack) -> None:
        assert contender.bundle
        on_cpu = contender.facts["processor"] == machine.cpu_name()
        meter = None if self.meter and self.meter.gpu_only and on_cpu else self.meter
        specs = [job if isinstance(job, EngineSpec) else reference_spec(contender.bundle) for job in contender.jobs]
        plans = [plan_for(spec, prefilter=False) for spec in specs]
        contender.pipeline = stack.enter_context(TimedMonitor(self.source, meter))
        contender.pipeline.load(contender.jobs, plans)

    def measure(self) -> None:
        """As many as fit in memory are loaded together, and make one group."""
        waiting, group = [contender for contender in self.contenders if contender.jobs], 0
        while waiting:
            group += 1
            loaded: list[_Contender] = []
            with ExitStack() as stack:
                while waiting:
                    memory = psutil.virtual_memory()
                    needed_mb = _ROOM_FACTOR * waiting[0].facts["engine_mb"] + _ROOM_MB
                    if loaded and (memory.available - _SPARE_SHARE * memory.total) / 1e6 < needed_mb:
                        break
                    loaded.append(waiting.pop(0))
                    with self.guarded(loaded[-1]):
                        self._load(loaded[-1], stack)
                self._measure_group(loaded, group)

    def _take_turns(self, loaded: list[_Contender], periods: Sequence[float], label: str) -> None:
        frames = self.options.frames
        steps = [
            (contender, period, number)
            for period in periods
            for number in range(math.ceil(frames / TURN))
            for contender in loaded[:: -1 if number % 2 else 1]
        ]
        for contender, period, number in self.progress.track(steps, label, len(steps)):
            if pipeline := contender.pipeline:
                with self.guarded(contender):
                    pipeline.turn(min(TURN, frames - number * TURN), period)
                    if not period and number < _TIMED_BATCHES:
                        pipeline.time_a_batch()

    def _measure_group(self, loaded: list[_Contender], group: int) -> None:
        period = 1 / self.options.fps
        self._take_turns(loaded, (0, period), f"Timing {len(loaded)} engines by turns")
        for _ in range(_MOST_REPEATS):
            spans = {each: each.pipeline.median_between(period) for each in loaded if each.pipeline}
            if doubtful := in_doubt(spans):
                self._take_turns(doubtful, [period], f"Timing {len(doubtful)} again, to tell them apart")
        for contender in loaded:
            if pipeline := contender.pipeline:
                with self.guarded(contender):
                    contender.facts["speed"] = pipeline.speed(group)
                    if (bundle := contender.bundle) and all(model in self.evaluators for model in bundle.models):
                        self._evaluate(contender, bundle, pipeline)
                pipeline.close()

    def _evaluate(self, contender: _Contender, bundle: Bundle, pipeline: TimedMonitor) -> None:
        found, label = [], contender.label
        for model, job, engine in zip(bundle.models, contender.jobs, pipeline.engines, strict=True):
            evaluator, log_odds_of = self.evaluators[model], partial(_log_odds, engine, model.manifest.readout)
            if isinstance(job, BagOfWords):
                found.append(evaluator.evaluate_baseline(label, log_odds_of))
            else:
                found.append(evaluator.evaluate(label, log_odds_of, not contender.facts.get("rival")))
        contender.facts["accuracy"] = accuracy = weakest(found)
        if specs := [job for job in contender.jobs if isinstance(job, EngineSpec)]:
            contender.facts |= plan_facts(bundle, specs, self.options.fps, False, accuracy)
        if specs[1:]:
            contender.facts["warnings"] += ["each figure of accuracy is that of its weakest model"]
        elif specs:
            self._enter_cascade(contender, specs[0], evaluator)

    def _enter_cascade(self, alone: _Contender, spec: EngineSpec, evaluator: Evaluator) -> None:
        if not (screen := screen_for(spec, spec.bundle.threshold, None)):
            return
        accuracy, skipped = evaluator.behind(screen, alone.facts["accuracy"])
        with spec.open() as full, screen.engine.open(self.progress) as small:
            full_s, small_s = median_latencies([full, small], 15)
        paced = alone.facts["speed"].paced
        screen_ms = paced.engine_ms.p50 * small_s / full_s + paced.stages_ms["handover"]
        cascade = Cascade(screen=str(screen), screen_ms=screen_ms, scored_share=1 - skipped * (1 - 1 / AUDIT_EVERY))
        facts = plan_facts(spec.bundle, [spec], self.options.fps, True, accuracy)
        facts |= {"accuracy": accuracy, "cascade": cascade}
        self.contenders.insert(self.contenders.index(alone) + 1, _Contender(alone.facts | facts))


def _log_odds(engine: Running, readout: Readout, frame: Image) -> float:
    """A rival knows no thresholds by class."""
    prediction = engine.submit([frame])()
    return float(replace(prediction, logits=readout.shifted(prediction.logits)).log_odds[0])


def bench(bundles: Sequence[Bundle], options: BenchOptions, progress: Progress, *, paper_in: Path | None = None) -> Run:
    """With `paper_in`, untrained stand-ins get their published figures; given no bundles, those are made there."""
    with tempfile.TemporaryDirectory(prefix="hanet-bench-") as scratch:
        run = _Bench(options, Path(scratch), progress)
        calibration = (options.calibration or run.synthetic_set) if options.sweep and options.wants("int8") else None
        resized = list(options.sweep.bundles(calibration, progress)) if options.sweep else []
        for bundle in (model for each in (*bundles, *resized) for model in each.models):
            if options.data and not bundle.manifest.untrained:
                run.evaluators[bundle] = Evaluator(bundle, options.data, 1 / options.fps, progress)
        if options.baselines:
            if not run.evaluators:
                raise HanetError("--baselines needs --data and a trained bundle, to compare them with")
            run.enter_baselines(next(iter(run.evaluators)), options.baselines)
        for bundle in bundles:
            run.enter(bundle, paper_in is not None)
        for bundle in resized:
            run.enter(bundle, False, "resized")
        if paper_in and not bundles:
            run.enter_paper(paper_in)
        run.measure()
        return Run(
            device=describe_device(options.device_name),
            fps=options.fps,
            timed_on=", ".join(options.source.labels) if options.source else _SYNTHETIC_SOURCE,
            rows=[Row(**contender.facts) for contender in run.contenders],
        )
