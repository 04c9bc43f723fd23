"""The rate of a whole scan, from decoding to the study."""

import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ..edge import FrameEvent, Monitor, Source
from ..edge.inference.engines import frame_seconds
from ..edge.pipeline.plan import Plan

_SECONDS, _FEWEST, _MOST = 1.5, 32, 1500


def scan_rate(plan: Plan, files: Sequence[Path]) -> float:
    """Frames a second, over those image files again and again, for long enough that the start counts for little."""
    with plan.engine.open() as engine:
        count = min(max(round(_SECONDS / frame_seconds(engine, 4)), _FEWEST), _MOST)
    with tempfile.TemporaryDirectory(prefix="hanet-timing-") as scratch:
        (folder := Path(scratch) / "frames").mkdir()
        for number, file in zip(range(count), itertools.cycle(files)):
            (folder / f"{number}{file.suffix}").symlink_to(file.resolve())
        with Monitor([plan], Source(folder), Path(scratch) / "study", realtime=False) as monitor:
            start = time.perf_counter()
            times = [time.perf_counter() for event in monitor.events() if isinstance(event, FrameEvent)]
    return len(times) / (times[-1] - start)
