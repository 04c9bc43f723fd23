"""A ward: its beds, and what they share."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from ..bundle.folder import Bundle
from ..bundle.signature import check_manifest
from ..core.files import make_folder
from ..core.locks import locked
from ..core.progress import SILENT, Progress
from ..hospital.metrics import Metrics
from ..hospital.notifier import Notifier
from ..imaging.frames import crop_text
from ..inference.engines import choose_engine
from ..inference.policy import Policy
from ..inference.screens import screen_to_run
from ..pipeline.monitor import Monitor
from ..sources import Source
from ..study.database import Patient, entries
from ..study.events import Event, FaultEvent
from .bed import Bed, Services
from .config import BedConfig, WardConfig
from .engines import EnginePool, SharingMonitor


@dataclass(frozen=True)
class _Remembering(Policy):
    """Hashing a release for each new examination would take a core from those that are under way."""

    checked: list[tuple[Bundle, str | None]] = field(default_factory=list)

    def signer(self, bundle: Bundle) -> str | None:
        if not any(known is bundle for known, _ in self.checked):
            self.checked.append((bundle, Policy.signer(self, bundle)))
        if self.trust:
            check_manifest(bundle)  # Its screen's is read from the disk each time.
        return next(signer for known, signer in self.checked if known is bundle)


class Ward(ExitStack):
    """A new examination takes the release that is installed then, and keeps it. `heard` gets every bed's events."""

    def __init__(
        self,
        config: WardConfig,
        policy: Policy,
        notifier: Notifier | None,
        heard: Callable[[Bed, Event], None],
        progress: Progress,
    ) -> None:
        super().__init__()
        self._config, self._notifier, self._progress = config, notifier, progress
        self._policy, self._pool = _Remembering(policy.trust, policy.require_verified), EnginePool()
        self._releases: dict[Path, Bundle] = {}
        self._loading = threading.Lock()
        self._installed: Bundle | None = None
        self.studies, self.metrics = config.studies, Metrics("bed")
        services = Services(self._open, self._pool.release, heard, self._tell)
        self.beds = {
            bed.name: Bed(bed, config.studies / bed.name, self.metrics.vitals(bed.name), services)
            for bed in config.beds
        }
        with ExitStack() as opened:
            opened.callback(lambda: self._pool.release(self._installed) if self._installed else None)
            self._pool.release(self._held(None, config.beds))
            make_folder(config.studies)
            (config.studies / ".lock").touch()
            opened.enter_context(locked(config.studies / ".lock", f"another ward is recording in {config.studies}"))
            self.enter_context(opened.pop_all())
        self.callback(self.stop)

    def _held(self, release: Path | None, beds: list[BedConfig]) -> Bundle:
        """A release, checked, with its engines loaded. The installed one stays loaded between examinations."""
        found, config = Bundle(release or self._config.bundle), self._config
        with self._loading:
            known = self._releases.get(found.path.resolve())
            bundle = known if known and known.manifest == found.manifest else found
            self._policy.signer(bundle)
            spec = choose_engine(
                bundle, config.backend, config.precision, progress=SILENT if bundle is known else self._progress
            )
            self._pool.hold(bundle)
            try:
                for crop in {crop_text(bed.reading.crop) for bed in beds}:
                    screen = screen_to_run(spec, bundle.threshold, crop)[0] if config.prefilter else None
                    self._policy.check(spec, bundle.threshold, crop, screen)
                    for each in (spec, *([screen.engine] if screen else [])):
                        each.built(self._progress)
                        self._pool.engine(each)
            except BaseException:
                self._pool.release(bundle)
                raise
            self._releases[bundle.path.resolve()] = bundle
            if release is None and bundle is not self._installed:
                self._pool.hold(bundle)
                earlier, self._installed = self._installed, bundle
                if earlier:
                    self._pool.release(earlier)
        return bundle

    def _open(self, bed: BedConfig, source: Source, study: Path, whose: Path | Patient) -> tuple[Monitor, Bundle]:
        bundle = self._held(whose if isinstance(whose, Path) else None, [bed])
        options = self._config.model_dump(include={"backend", "precision", "prefilter"})
        options |= {"resume": True} if isinstance(whose, Path) else {"title": whose.title, "patient": whose}
        try:
            monitor = SharingMonitor(
                self._pool, bundle, source, study, reading=bed.reading, policy=self._policy, **options
            )
        except BaseException:
            self._pool.release(bundle)
            raise
        if self._notifier:
            monitor.listen(self._notifier.listener(study=monitor.study.id, bed=bed.name))
        return monitor, bundle

    def _tell(self, bed: Bed, fault: FaultEvent) -> None:
        if self._notifier:
            self._notifier.listener(bed=bed.name)(entries([fault]), None)

    def wake(self) -> None:
        """Start the beds that should be running, side by side, since a source may take seconds to answer."""
        with ThreadPoolExecutor(len(self.beds)) as threads:
            list(threads.map(Bed.wake, self.beds.values()))

    def stop(self) -> None:
        for step in (Bed.interrupt, Bed.join):
            for bed in self.beds.values():
                step(bed)
