"""Importing this makes an engine's time follow from what it is.

The tests' models take a millisecond in any precision, beside other tests, so which measured faster would be chance.
"""

from hanet.edge.inference import engines

_COST = {"fp32": 1.0, "fp16": 0.7, "int8": 0.5}
_open, _measured = engines.EngineSpec.open, engines.frame_seconds


def _opened(spec, *progress):
    engine, weights = _open(spec, *progress), spec.bundle.graph_path("fp32").stat().st_size
    engine.seconds = 1e-13 * spec.size**2 * weights * _COST[spec.precision] * (1 + (spec.backend.name == "onnxruntime"))
    return engine


engines.EngineSpec.open = _opened
engines.frame_seconds = lambda engine, *rows: getattr(engine, "seconds", None) or _measured(engine, *rows)
