"""`calibrate`: post-training quantisation on capsule frames, with no labels and no torch."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..edge import Bundle, CheckFailedError, Crop, HanetError, Progress, Source
from ..edge.backends import cpu_backend
from ..edge.bundle.graphs import GraphIndex, is_layer
from ..edge.bundle.int8_rules import check_int8
from ..edge.bundle.manifest import Calibration, LogOddsError, Manifest
from ..edge.core.files import naming
from ..edge.core.lazy import onnx
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import Floats, Image, crop_text
from ..evaluation.labels import LabelledSet
from ..evaluation.profile import PROFILE_FRAMES, fit_profile
from .equalisation import channel_gains, equalised
from .fitting import fit_scheme
from .heat_map_offset import fit_heat_map_offset, to_measure
from .sampling import DARKNESS_FLOOR, MAX_FRAMES, MIN_FRAMES, StoredFrame, sample_frames, used

DEFAULT_FRAMES = 96
_HELD_OUT_SHARE = 0.25


def graph_log_odds(model: onnx.ModelProto, manifest: Manifest, frames: Iterable[Image]) -> Floats:
    with cpu_backend().from_graph(model, manifest.preprocessing) as engine:
        engine.readout = manifest.readout
        return np.array([engine.log_odds(frame) for frame in frames])


def log_odds_error(errors: Floats) -> LogOddsError:
    if not np.isfinite(errors).all():
        raise CheckFailedError("the INT8 graph gives scores that are not finite")
    backend = cpu_backend()
    return LogOddsError(
        frames=len(errors),
        shift=float(errors.mean()),
        deviation=float(errors.std(ddof=1)),
        largest=float(np.abs(errors).max()),
        backend=backend.name,
        processor=backend.processor(),
    )


def check_frames(frames: int) -> None:
    if not MIN_FRAMES <= frames <= MAX_FRAMES:
        raise HanetError(f"--frames is {frames}; expected {MIN_FRAMES} to {MAX_FRAMES}")


def calibrate(
    bundle: Bundle,
    data: LabelledSet | Source | Sequence[LabelledSet | Source],
    *,
    frames: int = DEFAULT_FRAMES,
    crop: Crop | None = None,
    darkness_floor: float = DARKNESS_FLOOR,
    progress: Progress = SILENT,
) -> Calibration:
    """Fit the INT8 graph on up to `frames` frames of `data`, a quarter of which are held out to measure it."""
    check_frames(frames)
    bundle.require_changeable()
    with scratch_folder() as scratch:
        view, wanted = bundle.manifest.preprocessing, max(frames, PROFILE_FRAMES)
        chosen = sample_frames(data, wanted, view, scratch, progress, crop, None, darkness_floor)
        return quantise(bundle, chosen, frames, scratch, crop, progress)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="hanet-calibration-") as scratch, naming(Path(scratch).parent):
        yield Path(scratch)


def quantise(
    bundle: Bundle, drawn: list[StoredFrame], frames: int, scratch: Path, crop: Crop | None, progress: Progress
) -> Calibration:
    """The first `frames` of those drawn calibrate, and the first 300 give the profile and the heat map's offset."""
    chosen, profiled = drawn[:frames], drawn[:PROFILE_FRAMES]

    def loaded(frames: list[StoredFrame], label: str) -> Iterator[Image]:
        return (frame.load() for frame in progress.track(frames, label, len(frames)))

    fp32, own = GraphIndex(onnx.load(bundle.graph_path("fp32"))), bundle.manifest
    if not fp32.layers():
        raise HanetError("the model has no convolution or linear layer that INT8 could speed up: use a float precision")
    count = round(len(chosen) * _HELD_OUT_SHARE)
    held_out, fitted = chosen[:count], chosen[count:]
    base = equalised(fp32, channel_gains(fp32, loaded(fitted[:32], "Measuring channels")))
    int8 = fit_scheme(base, (frame.load() for frame in fitted), scratch, progress).graph(base)
    check_int8(int8)
    exact = graph_log_odds(fp32.model, own, loaded(held_out, "Scoring held-out frames in FP32"))
    error = log_odds_error(graph_log_odds(int8, own, loaded(held_out, "Scoring held-out frames in INT8")) - exact)
    products = (node for node in fp32.nodes if node.op_type in ("Conv", "MatMul") and not is_layer(node))
    calibration = Calibration(
        used=used(chosen),
        fitted_frames=len(fitted),
        log_odds_error=error,
        unquantised=tuple(node.name for node in products if "cam" not in node.name.split(".")),
        crop=crop_text(crop),
    )
    profile, scores = fit_profile(bundle, (frame.load() for frame in profiled), len(profiled), progress)
    bundle.store_int8(int8.SerializeToString(), calibration)
    bundle.store_profile("calibration", profile)
    places = to_measure(np.flatnonzero(scores >= bundle.threshold).tolist())
    fit_heat_map_offset(bundle, "calibration", (profiled[place].load() for place in places), len(places), progress)
    return calibration
