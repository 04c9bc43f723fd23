"""Choosing, building and opening a bundle's engine for this machine."""

import itertools
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ..backends import get_backend
from ..backends.base import UNKNOWN, Backend, Engine
from ..bundle.folder import WEIGHTS, Bundle
from ..bundle.int8_rules import check_int8
from ..bundle.manifest import EngineRecord, Precision, VerdictRecord
from ..core import machine
from ..core.errors import HanetError, first_line
from ..core.files import sha256_file, sha256_text, staged_file
from ..core.lazy import onnx
from ..core.progress import SILENT, Progress

Standing: TypeAlias = Literal["verified", "unverified", "failed verification"]
_ON_A_GPU = "tensorrt", "tensorrt-rtx", "torch"
_CLEARLY_FASTER = 1.05
"""Times by turns differ by less than this from run to run, so a smaller lead does not change the backend."""


@dataclass(frozen=True)
class EngineSpec:
    """One backend and precision of one bundle, whether or not its engine is built yet."""

    bundle: Bundle
    backend: Backend
    precision: Precision

    def __str__(self) -> str:
        return f"{self.backend.name} {self.precision.upper()}"

    @property
    def size(self) -> int:
        return self.bundle.manifest.preprocessing.size

    @property
    def graph_sha256(self) -> str:
        return self.bundle.graph(self.precision).sha256

    def record(self) -> EngineRecord | None:
        """The engine that was built from this graph, by this version of the backend, for this processor."""
        key = self.graph_sha256, self.backend.name, self.backend.version(), self.backend.target()
        return next((engine for engine in self.bundle.manifest.engines if engine.key == key), None)

    def _verdicts(self, threshold: float) -> list[VerdictRecord]:
        key = self.graph_sha256, self.backend.name, self.backend.processor()
        return [v for v in self.bundle.manifest.verdicts if v.bears_on(key, threshold)]

    def passes(self, threshold: float) -> list[VerdictRecord]:
        record = self.record()
        earned = ("pass", record.sha256 if record else None, threshold)
        found = (v for v in self._verdicts(threshold) if (v.verdict, v.engine_sha256, v.threshold) == earned)
        return [v for v in found if self.bundle.manifest.upholds(v)]

    def standing(self, threshold: float) -> Standing:
        if any(verdict.verdict == "fail" for verdict in self._verdicts(threshold)):
            return "failed verification"
        return "verified" if self.passes(threshold) else "unverified"

    def under_suspicion(self, threshold: float) -> bool:
        """It has failed, or its graph has in another backend on this processor, and it has no pass of its own."""
        own = (v for v in self.bundle.manifest.verdicts if v.verdict == "fail" and not v.falls_short)
        failures = {(v.graph_sha256, v.processor) for v in own}
        standing, graph_failed = self.standing(threshold), (self.graph_sha256, self.backend.processor()) in failures
        return standing == "failed verification" or (standing == "unverified" and graph_failed)

    def build(self, progress: Progress = SILENT) -> EngineRecord:
        backend, manifest = self.backend, self.bundle.manifest
        if problem := backend.build_problem():
            raise HanetError(f"{backend.name} cannot build here: {problem}")
        if self.precision == "int8" and manifest.calibration:
            check_int8(onnx.load(self.bundle.graph_path("int8")), manifest.calibration.float_layers)
        progress.note(f"Building the {self} engine for {backend.target()}")
        if backend.suffix is None:
            file = WEIGHTS
            convolutions = backend.compile(self.bundle, self.precision, self.bundle.weights_path())
        else:
            key = sha256_text(self.graph_sha256, backend.version(), backend.target())[:16]
            file = f"engines/{backend.name}-{self.precision}-{key}{backend.suffix}"
            (self.bundle.path / "engines").mkdir(exist_ok=True)
            with staged_file(self.bundle.path / file, public=True) as staged:
                convolutions = backend.compile(self.bundle, self.precision, staged)
        record = EngineRecord(
            backend=backend.name,
            backend_version=backend.version(),
            processor=backend.target(),
            precision=self.precision,
            graph_sha256=self.graph_sha256,
            file=file,
            sha256=sha256_file(self.bundle.path / file),
            convolutions=convolutions,
            embedding=backend.gives_embedding,
        )
        self.bundle.store_engine(record)
        if unknown := convolutions.get(UNKNOWN):
            progress.note(f"warning: {backend.name} does not say in which precision {unknown} convolutions were built")
        return record

    def built(self, progress: Progress = SILENT) -> EngineRecord:
        if record := self.record():
            return record
        for other in self.bundle.manifest.engines:
            if (other.graph_sha256, other.backend) == (self.graph_sha256, self.backend.name):
                progress.note(f"The bundle's {self} engine is for {other.processor}, version {other.backend_version}")
        return self.build(progress)

    def open(self, progress: Progress = SILENT) -> Engine:
        """Load the engine, building it if this machine has none."""
        if problem := self.backend.problem():
            raise HanetError(f"{self.backend.name} cannot run here: {problem}")
        record = self.built(progress)
        self.bundle.graph_path(self.precision)  # A flag is traced to the graph, so that must be whole too.
        rebuild = f"run `hanet build --backend {self.backend.name} --precision {self.precision}`"
        path = self.bundle.checked(record.file, record.sha256, f"If it is from another machine, {rebuild}")
        try:
            engine = self.backend.load(self.bundle, self.precision, path)
        except RuntimeError as error:
            raise HanetError(
                f"{self.backend.name} cannot load {record.file} ({first_line(error)}): {rebuild}"
            ) from error
        engine.heat_map_offset, engine.readout = self.bundle.manifest.heat_map_offset, self.bundle.manifest.readout
        return engine


def _backends(name: str, *, to_run: bool) -> Iterator[Backend]:
    if name != "auto":
        backend = get_backend(name)
        if problem := backend.problem() if to_run else backend.build_problem():
            raise HanetError(f"{name} cannot {'run' if to_run else 'build'} here: {problem}")
        yield backend
        return
    # Without a GPU, torch is not even imported: that alone would cost hundreds of megabytes.
    on_gpu = _ON_A_GPU if machine.gpu_name() else ()
    for candidate in (*on_gpu, "openvino", "onnxruntime"):
        backend = get_backend(candidate)
        if backend.problem() is None and (candidate not in on_gpu or backend.processor() != machine.cpu_name()):
            yield backend


def gpu_problem() -> str | None:
    """Why a GPU that is there goes unused: its driver's fault, or that of each backend that is installed for it."""
    if not machine.gpu_name():
        return machine.gpu_problem()
    if (best := next(_backends("auto", to_run=True), None)) and best.name in _ON_A_GPU:
        return None
    causes = (f"{name}: {cause}" for name in _ON_A_GPU if (cause := get_backend(name).gpu_problem()))
    return f"the GPU is not used: {'; '.join(causes) or 'no backend is installed for it, as `hanet doctor` shows'}"


def usable_backends(backend: str, precision: str, *, to_run: bool = True) -> Iterator[Backend]:
    """The backends that fit a request, best first. Later ones are not looked at until they are asked for."""
    if precision not in ("auto", "fp32", "fp16", "int8"):
        raise HanetError(f"there is no precision called {precision!r}: choose from auto, fp32, fp16, int8")
    others, found = [], False
    for usable in _backends(backend, to_run=to_run):
        if precision in ("auto", *usable.precisions()):
            found = True
            yield usable
        others.append(f"{usable.name} runs {' and '.join(usable.precisions())}")
    if not found:
        raise HanetError(f"{precision} is not available here: {'; '.join(others) or 'no backend is usable'}")


def _timed_engine(bundle: Bundle, backend: Backend, precision: str) -> EngineSpec | None:
    offered = (each for each in backend.precisions() if precision in ("auto", each) and each in bundle.manifest.graphs)
    return next((EngineSpec(bundle, backend, each) for each in offered if backend.can_load(bundle)), None)


def _by_speed(bundle: Bundle, backends: Iterator[Backend], precision: str) -> Iterable[Backend]:
    """In the order that `time_backends` measured, if it has. One that has passed the gate keeps its place."""
    first = next(backends)

    def rank(backend: Backend) -> tuple[bool, float]:
        spec = _timed_engine(bundle, backend, precision)
        measured = spec and (record := spec.record()) and record.frame_ms
        if not (spec and measured):
            return True, math.inf
        return not spec.passes(bundle.threshold), measured * (1 if backend is first else _CLEARLY_FASTER)

    return itertools.chain([first], backends) if math.isinf(rank(first)[1]) else sorted([first, *backends], key=rank)


def time_backends(bundle: Bundle, precision: str, progress: Progress) -> dict[str, float]:
    """Time one engine of each backend that shares the best one's processor, by turns. `auto` then takes the fastest."""
    best, *others = filter(None, (_timed_engine(bundle, b, precision) for b in usable_backends("auto", precision)))
    with ExitStack() as opened:
        engines = {best: opened.enter_context(best.open(progress))}
        for spec in (spec for spec in others if spec.backend.processor() == best.backend.processor()):
            try:
                engines[spec] = opened.enter_context(spec.open(progress))
            except HanetError as error:
                progress.note(f"{spec} is not timed: {error}")
        times = dict(zip(engines, median_latencies(list(engines.values())), strict=True))
    for spec, seconds in times.items():
        bundle.store_engine(spec.built().model_copy(update={"frame_ms": 1000 * seconds}))
    progress.note("A frame takes " + " and ".join(f"{1000 * taken:.1f} ms in {spec}" for spec, taken in times.items()))
    return {str(spec): round(1000 * seconds, 2) for spec, seconds in times.items()}


def candidates(
    bundle: Bundle, backend: str = "auto", precision: str = "auto", *, to_run: bool = True
) -> Iterator[EngineSpec]:
    """The engines that fit a request, best backend first and fastest precision first, whatever their verdicts."""
    backends = usable_backends(backend, precision, to_run=to_run)
    for usable in _by_speed(bundle, backends, precision) if backend == "auto" else backends:
        if backend != "auto" and not usable.can_load(bundle):
            raise HanetError(f"{backend} cannot run {bundle.path}, which holds its model as ONNX alone")
        for offered in usable.precisions() if usable.can_load(bundle) else ():
            if offered == precision or (precision == "auto" and offered in bundle.manifest.graphs):
                bundle.graph(offered)
                yield EngineSpec(bundle, usable, offered)


def choose_engine(
    bundle: Bundle,
    backend: str = "auto",
    precision: str = "auto",
    threshold: float | None = None,
    progress: Progress = SILENT,
    crop: str | None = None,
) -> EngineSpec:
    """The engine to run. `auto` passes over failed engines, and takes FP16 or INT8 only once it has passed."""
    threshold = bundle.threshold if threshold is None else threshold

    def passed(spec: EngineSpec) -> VerdictRecord | None:
        return next((verdict for verdict in reversed(spec.passes(threshold)) if verdict.crop == crop), None)

    def no_faster(spec: EngineSpec) -> bool:
        verdict = passed(spec)
        return spec.precision == "int8" != precision and verdict is not None and (verdict.speedup or 0) <= 1

    failed: list[str] = []
    passed_over = [f"; {problem}"] if backend == "auto" and (problem := gpu_problem()) else []
    for spec in candidates(bundle, backend, precision):
        if "auto" not in (backend, precision):
            return spec
        verdict = passed(spec)
        if spec.under_suspicion(threshold):
            failed.append(str(spec))
            passed_over.append(f"; {spec} failed verification")
        elif spec.precision not in ("fp32", precision) and not verdict:
            passed_over.append(f"; {spec} is not verified here at this threshold, and runs once `hanet verify` passes")
        elif no_faster(spec):
            passed_over.append(f"; {spec} is no faster")
        else:
            chosen = spec
            if not verdict and any(each.verdict == "pass" for each in bundle.manifest.verdicts):
                others = (each for each in candidates(bundle, backend, precision) if passed(each))
                chosen = next((e for e in others if not (e.under_suspicion(threshold) or no_faster(e))), spec)
            why = "".join(passed_over) if chosen is spec else "; it is the one that has passed"
            progress.note(f"auto chose {chosen} on {chosen.backend.processor()}{why}")
            return chosen
    raise HanetError(
        f"`auto` has nothing to run for {bundle.path}: {' and '.join(failed)} failed verification. "
        "Mend the bundle, or name both --backend and --precision to run one anyway"
    )


def frame_seconds(engine: Engine, rows: int = 1) -> float:
    frames = np.random.default_rng(0).integers(0, 256, (rows, engine.size, engine.size, 3), np.uint8)
    engine.infer(frames)  # Lets another engine's threads go idle, and fills the caches.
    start = time.perf_counter()
    engine.infer(frames)
    return (time.perf_counter() - start) / rows


def median_latencies(engines: Sequence[Engine], rounds: int = 7, rows: int = 1) -> list[float]:
    """Seconds a frame for each engine, in batches of `rows`. They take turns, so a busy moment slows them all alike."""
    times = [[frame_seconds(engine, rows) for engine in engines] for _ in range(rounds)]
    return [statistics.median(taken) for taken in zip(*times, strict=True)]
