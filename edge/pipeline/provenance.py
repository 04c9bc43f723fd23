"""What a run says of its engine and its source, so that every flag can be traced and weighed."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

from ..bundle.folder import Bundle, joined_hashes
from ..imaging.frames import crop_text
from ..sources import Source
from ..study.events import ModelRun, StartEvent
from .plan import Plan, each_once
from .resume import Position


def _model_run(plan: Plan) -> ModelRun:
    spec, more = plan.engine, {"screen": plan.screen and plan.screen.record.sha256, "signer": plan.signer}
    return ModelRun(
        model=plan.bundle.model_name,
        backend=spec.backend.name,
        precision=spec.precision,
        threshold=plan.threshold,
        thresholds=plan.thresholds,
        hashes=plan.hashes | {name: digest for name, digest in more.items() if digest},
        warnings=[*plan.warnings, *plan.stage_warnings],
    )


def _warnings(models: Sequence[ModelRun]) -> Iterator[str]:
    """Each in the short form that scripts look for. Then, of those that not all the models have, whose they are."""
    yield from (warning for model in models for warning in model.warnings)
    for model in models:
        if own := [warning for warning in model.warnings if not all(warning in each.warnings for each in models)]:
            yield f"the {' and '.join(model.thresholds)} model: {', '.join(own)}"


def widest_mask(plans: Sequence[Plan]) -> float:
    """As a share of the side. A reader must see all that any model sees."""
    shares = [plan.bundle.manifest.preprocessing.mask_share for plan in plans]
    return max(shares) if all(shares) else 0


def start_event(
    bundle: Bundle, plans: Sequence[Plan], source: Source, position: Position, realtime: bool
) -> StartEvent:
    models, reading, signer = list(map(_model_run, plans)), plans[0].reading, plans[0].signer
    of_source = source.warnings(None if reading.timestamps or reading.sample else reading.fps)
    return StartEvent(
        mode="stream" if realtime else "scan",
        model=bundle.model_name,
        backend=each_once(each.backend for each in models),
        precision=each_once(each.precision for each in models),
        device=each_once(plan.engine.backend.processor() for plan in plans),
        threshold=models[0].threshold,
        thresholds={name: value for each in models for name, value in each.thresholds.items()},
        models=models if models[1:] else [],
        fps=reading.fps,
        prefilter=any(plan.prefilter or plan.screen for plan in plans),
        frames=None if source.count is None or reading.sample else max(source.count - position.skip, 0),
        hashes=joined_hashes([each.hashes for each in models]) | ({"signer": signer} if signer else {}),
        warnings=list(dict.fromkeys([*_warnings(models), *of_source])),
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
        alarm=each_once(plan.alarm for plan in plans) or None,
        profile=all(plan.profiles for plan in plans),
        installed=bundle.installed,
        classes=[name for each in models for name in each.thresholds],
        mask_share=widest_mask(plans),
        dicom=source.dicom_origin,
        screen=each_once(plan.screen for plan in plans) or None,
    )
