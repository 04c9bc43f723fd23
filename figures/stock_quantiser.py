"""onnxruntime's own quantiser, put through the gate's comparison."""

import importlib
import tempfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hanet.calibration.int8 import DEFAULT_FRAMES
from hanet.calibration.sampling import sample_frames
from hanet.edge.backends import runtimes
from hanet.edge.backends.onnxruntime import OnnxRuntimeEngine
from hanet.edge.bundle.folder import Bundle
from hanet.edge.bundle.manifest import UNTUNED_THRESHOLD
from hanet.edge.core.progress import SILENT
from hanet.evaluation.gate import compare
from hanet.evaluation.labels import read_labels
from hanet.evaluation.scoring import Frames, reference_log_odds


def stock_quantiser(bundle: Path, calibration: Path, data: Path) -> dict[str, Any]:
    """`quantize_static` (per-channel, symmetric, min-max) on the frames that `calibrate` takes, run in onnxruntime."""
    opened = Bundle(bundle)
    preprocessing = opened.manifest.preprocessing
    frames = Frames(read_labels(data), preprocessing, SILENT)
    runtimes.onnxruntime()
    quantization = importlib.import_module("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as scratch:
        chosen = sample_frames(read_labels(calibration), DEFAULT_FRAMES, preprocessing, Path(scratch), SILENT)
        batches = ({"frame": frame.load()[None]} for frame in chosen)
        quantization.quantize_static(
            opened.graph_path("fp32"),
            graph := Path(scratch) / "stock.onnx",
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "Add"],
            per_channel=True,
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
        )
        log_odds = frames.log_odds(OnnxRuntimeEngine(runtimes.session(str(graph)), preprocessing), "", SILENT)
    reference = reference_log_odds(opened, frames, SILENT)
    results = {}
    for threshold in {opened.threshold, UNTUNED_THRESHOLD}:
        found = compare(frames.truth, reference, log_odds, threshold=threshold, cases=frames.cases)
        results[f"threshold {threshold:.4g}"] = {"verdict": found.verdict, **asdict(found.losses)}
    return results
