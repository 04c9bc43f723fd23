"""What runs on the device: bundles, sources, engines, the monitor and its study."""

import sys

from .bundle.folder import Bundle
from .core.errors import CheckFailedError, HanetError
from .core.progress import Progress
from .imaging.frames import Crop, prepare
from .inference.engines import choose_engine
from .inference.policy import Policy
from .pipeline.feed import Reading
from .pipeline.frame_scorer import FrameScore, FrameScorer
from .pipeline.monitor import Monitor
from .sources import Source
from .study.database import Study
from .study.events import Event, FaultEvent, FindingEvent, FrameEvent, StartEvent, SummaryEvent

# Plug-ins that were written for 0.1 import these modules from where they stood then.
for _moved in (
    *("core.errors", "core.files", "core.lazy", "core.machine", "core.progress", "imaging.frames", "bundle.graphs"),
    *(
        "bundle.int8_rules",
        "bundle.manifest",
        "backends.runtimes",
        "inference.engines",
        "study.events",
        "pipeline.feed",
    ),
):
    _name = _moved.partition(".")[2]
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[f"{__name__}.{_moved}"]

__all__ = [
    "Bundle",
    "CheckFailedError",
    "Crop",
    "Event",
    "FaultEvent",
    "FindingEvent",
    "FrameEvent",
    "FrameScore",
    "FrameScorer",
    "HanetError",
    "Monitor",
    "Policy",
    "Progress",
    "Reading",
    "Source",
    "StartEvent",
    "Study",
    "SummaryEvent",
    "choose_engine",
    "prepare",
]
