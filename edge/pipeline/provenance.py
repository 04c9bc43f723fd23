"""What a run says of its engine and its source, so that every flag can be traced and weighed."""

from importlib.metadata import version

from ..imaging.frames import crop_text
from ..sources import Source
from ..study.events import StartEvent
from .plan import Plan
from .resume import Position


def start_event(plan: Plan, source: Source, position: Position, realtime: bool) -> StartEvent:
    spec, manifest, reading = plan.engine, plan.bundle.manifest, plan.reading
    of_source = source.warnings(None if reading.timestamps or reading.sample else reading.fps)
    more = {"screen": plan.screen and plan.screen.record.sha256, "signer": plan.signer}
    return StartEvent(
        mode="stream" if realtime else "scan",
        model=manifest.model_name,
        backend=spec.backend.name,
        precision=spec.precision,
        device=spec.backend.processor(),
        threshold=plan.threshold,
        fps=reading.fps,
        prefilter=bool(plan.prefilter or plan.screen),
        frames=None if source.count is None or reading.sample else max(source.count - position.skip, 0),
        hashes=plan.hashes | {name: digest for name, digest in more.items() if digest},
        warnings=[*plan.warnings, *of_source, *plan.stage_warnings],
        resumed_after_s=position.gap_s,
        source=source.labels,
        source_id=source.identity(),
        first_frame=position.skip + len(position.done),
        timing=reading.timing,
        release=version("hanet-edge"),
        live=source.live,
        address_id=source.address_id,
        crop=crop_text(reading.crop),
        continues=position.continues,
        changes=position.changes,
        alarm=str(plan.alarm) if plan.alarm else None,
        profile=bool(plan.profiles),
        installed=plan.bundle.installed,
        classes=list(manifest.classes.flagged),
        mask_share=manifest.preprocessing.mask_share,
        dicom=source.dicom_origin,
        screen=str(plan.screen) if plan.screen else None,
    )
