"""The gate on each precision in turn, until it has judged the one that `auto` will run."""

from collections.abc import Callable
from contextlib import suppress

from ..edge import Bundle, CheckFailedError, Progress
from ..edge.inference.engines import EngineSpec, candidates, time_backends
from ..evaluation.verification import Verification


def gate_precisions(
    bundle: Bundle, backend: str, precision: str, judge: Callable[[EngineSpec], Verification], progress: Progress
) -> tuple[list[Verification], list[str]]:
    """Fastest first. Returns the gates, of which the last gives the verdict, and why any engine was passed over."""
    if backend == "auto":
        with suppress(CheckFailedError):  # An engine that cannot be built is dealt with below.
            time_backends(bundle, precision, progress)
    best = next(candidates(bundle, backend, precision)).backend.name
    specs, gates, setbacks = list(candidates(bundle, best, precision)), [], []
    for spec, following in zip(specs, [*specs[1:], None], strict=True):
        try:
            gates.append(gate := judge(spec))
        except CheckFailedError as error:
            if following is None:
                raise
            setback = str(error)
        else:
            record = gate.record  # An engine that passes alone will run, whatever became of its shortcuts.
            slower = record.verdict == "pass" and record.speedup is not None and record.speedup <= 1
            hopeless = record.weak_reference or record.falls_short
            failed = spec.standing(record.threshold) == "failed verification"  # Perhaps in a gate that judged more.
            if following is None or not (failed or slower) or hopeless:
                break
            setback = f"{spec} passed, but is no faster" if slower else f"{spec} failed the gate"
        setbacks.append(f"{setback}; {following} was verified instead")
        progress.note(f"{setback}: verifying {following}")
    return gates, setbacks
