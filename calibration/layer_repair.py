"""`calibrate --repair`: mixed precision, with the fewest layers in float that bring INT8 within the gate's limits."""

import functools
from dataclasses import dataclass

import numpy as np

from ..edge import Bundle, CheckFailedError, Crop, Progress
from ..edge.bundle.graphs import GraphIndex
from ..edge.bundle.int8_rules import check_int8
from ..edge.core.lazy import onnx
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import Floats
from ..evaluation.criteria import Limits
from ..evaluation.gate import Losses
from ..evaluation.labels import LabelledSet
from ..evaluation.scoring import Frames, reference_log_odds
from ..evaluation.verification import refuse_overlap
from .equalisation import equalised, stored_gains
from .int8 import graph_log_odds, log_odds_error
from .scheme import Scheme, layers

_PROBES = 24


@dataclass(frozen=True)
class Repair:
    float_layers: list[str]
    """Those that this repair moved to float; none if the graph was already within the limits."""
    costs: dict[str, float]
    """For each layer, costliest first: how far the log odds' root mean square error falls with it alone in float."""
    before: Losses
    after: Losses


def repair(
    bundle: Bundle,
    data: LabelledSet,
    *,
    limits: Limits | None = None,
    crop: Crop | None = None,
    progress: Progress = SILENT,
) -> Repair:
    """Repair the INT8 graph on tuning frames. They join the calibration's record, so the gate will refuse them."""
    bundle.require_changeable()
    criteria, manifest = (
        bundle.manifest.criteria_in_force.model_copy(update=(limits or Limits()).given),
        bundle.manifest,
    )
    int8 = GraphIndex(onnx.load(bundle.graph_path("int8")))
    base = equalised(GraphIndex(onnx.load(bundle.graph_path("fp32"))), stored_gains(int8.model))
    scheme, calibration = Scheme.read(int8), manifest.calibration
    assert calibration is not None  # It is stored with the graph.
    frames = Frames(data, manifest.preprocessing, progress, crop, classes=manifest.classes)
    refuse_overlap(frames, manifest.gated, "verify", "A repair")
    reference = reference_log_odds(bundle, frames, progress)

    @functools.cache
    def log_odds(in_float: frozenset[str]) -> Floats:
        label = f"Scoring with {len(in_float)} more layers in float" if in_float else "Scoring with INT8"
        graph = scheme.without(base, in_float).graph(base)
        return graph_log_odds(graph, manifest, progress.track(frames, label, len(reference)))

    def losses(in_float: list[str]) -> Losses:
        return Losses.measure(frames.truth, reference, log_odds(frozenset(in_float)), bundle.threshold)

    before = losses([])
    if not before.breaches(criteria):
        return Repair([], {}, before, before)

    places = np.random.default_rng(0).permutation(len(reference))[:_PROBES]
    probes = [frames[place] for place in places]

    def error(in_float: list[str]) -> float:
        errors = graph_log_odds(scheme.without(base, in_float).graph(base), manifest, probes) - reference[places]
        return float(np.sqrt(np.mean(np.nan_to_num(errors, nan=1e6, posinf=1e6, neginf=1e6) ** 2)))

    names, whole = [name for name in layers(base) if name in scheme.convs], error([])
    falls = {name: whole - error([name]) for name in progress.track(names, "Weighing layers", len(names))}
    ranked = sorted(names, key=lambda name: -falls[name])
    # One, two, four... of the costliest, until that is enough; then each is offered back to INT8, cheapest first.
    counts = [min(2**power, len(ranked) - 1) for power in range(len(ranked).bit_length() + 1)]
    kept = next((ranked[:count] for count in counts if not losses(ranked[:count]).breaches(criteria)), None)
    if kept is None:
        breach = before.breaches(criteria, manifest.classes.lesion)[0]
        raise CheckFailedError(
            f"no choice of float layers brings INT8 within the limits ({breach}): "
            "calibrate on other frames, or ship a float precision"
        )
    for name in reversed(list(kept)):
        if not losses(fewer := [other for other in kept if other != name]).breaches(criteria):
            kept = fewer

    graph, float_layers = scheme.without(base, kept).graph(base), (*calibration.float_layers, *kept)
    check_int8(graph, float_layers)
    changes = {
        "used": calibration.used | frames.used,
        "float_layers": float_layers,
        "log_odds_error": log_odds_error(log_odds(frozenset(kept)) - reference),
    }
    bundle.store_int8(graph.SerializeToString(), calibration.model_copy(update=changes))
    return Repair(kept, {name: falls[name] for name in ranked}, before, losses(kept))
