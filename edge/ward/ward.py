"""A ward: its beds, and what they share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..bundle.folder import Bundle
from ..bundle.signature import check_manifest
from ..core.files import make_folder
from ..core.locks import locked
from ..core.progress import SILENT, Progress
from ..hospital.metrics import Metrics
from ..hospital.notifier import Notifier
from ..inference.policy import Policy
from ..pipeline.monitor import Monitor
from ..pipeline.plan import Plan, resolve_plans
from ..sources import Source
from ..study.database import Patient
from .bed import Bed, Hearer
from .config import BedConfig, WardConfig
from .engines import EnginePool

_OPTIONS = {"backend", "precision", "prefilter"}


@dataclass(frozen=True)
class _Remembering(Policy):
    """Hashing a release for each new examination would take a core from those that are under way."""

    checked: dict[Bundle, str | None] = field(default_factory=dict)

    def signer(self, bundle: Bundle) -> str | None:
        if (bundle := bundle.whole) not in self.checked:
            self.checked[bundle] = Policy.signer(self, bundle)
        if self.trust or bundle.installed_key:
            check_manifest(bundle)  # Its screen's is read from the disk each time.
        return self.checked[bundle]


class Ward(ExitStack):
    """A new examination takes the release that is installed then, and keeps it. `heard` gets every bed's events."""

    def __init__(
        self, config: WardConfig, policy: Policy, notifier: Notifier | None, heard: Hearer, progress: Progress
    ) -> None:
        super().__init__()
        self._config, self._notifier, self._progress = config, notifier, progress
        self._policy, self._pool = _Remembering(policy.trust, policy.require_verified), EnginePool()
        self._releases: dict[Path, Bundle] = {}
        self._loading = threading.Lock()
        self._installed = ExitStack()
        """The installed release's engines, which stay loaded between examinations."""
        self.studies, self.metrics = config.studies, Metrics("bed")
        self.beds = {
            bed.name: Bed(bed, config.studies / bed.name, self.metrics.vitals(bed.name), self._open, heard, notifier)
            for bed in config.beds
        }
        with ExitStack() as opened:
            opened.callback(lambda: self._installed.close())
            for bed in {bed.reading.crop: bed for bed in config.beds}.values():
                self._plans(bed)
            make_folder(config.studies)
            (config.studies / ".lock").touch()
            opened.enter_context(locked(config.studies / ".lock", f"another ward is recording in {config.studies}"))
            self.enter_context(opened.pop_all())
        self.callback(self.stop)

    def _plans(self, bed: BedConfig, release: Path | None = None) -> list[Plan]:
        """By default, of the release that is installed now."""
        found, options = Bundle(release or self._config.bundle), self._config.model_dump(include=_OPTIONS)
        with self._loading:
            known = self._releases.get(found.path.resolve())
            same = known and [each.manifest for each in known.models] == [each.manifest for each in found.models]
            bundle = known if known and same else found
            progress = SILENT if bundle is known else self._progress
            plans = resolve_plans(bundle, reading=bed.reading, policy=self._policy, progress=progress, **options)
            self._releases[bundle.path.resolve()] = bundle
            if release is None:
                self._keep_loaded(plans)
        return plans

    def _keep_loaded(self, plans: list[Plan]) -> None:
        with ExitStack() as shares:
            for spec in (spec for plan in plans for spec in plan.engines):
                shares.callback(self._pool.share(0, spec, False, threading.Event()).close)
            earlier, self._installed = self._installed, shares.pop_all()
        earlier.close()

    def _open(self, bed: BedConfig, source: Source, study: Path, whose: Path | Patient) -> Monitor:
        plans = self._plans(bed, whose if isinstance(whose, Path) else None)
        options: dict[str, Any] = (
            {"resume": True} if isinstance(whose, Path) else {"title": whose.title, "patient": whose}
        )
        shared = partial(self._pool.share, bed.reading.period)
        monitor = Monitor(plans, source, study, realtime=True, open_engine=shared, **options)
        if self._notifier:
            monitor.listen(self._notifier.listener(study=monitor.study.id, bed=bed.name))
        return monitor

    def wake(self) -> None:
        """Start the beds that should be running, side by side, since a source may take seconds to answer."""
        with ThreadPoolExecutor(len(self.beds)) as threads:
            list(threads.map(Bed.wake, self.beds.values()))

    def stop(self) -> None:
        for step in (Bed.interrupt, Bed.join):
            for bed in self.beds.values():
                step(bed)
