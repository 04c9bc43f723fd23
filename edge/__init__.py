"""What runs on the device: bundles, sources, engines, the monitor and its study."""

from .bundle import Bundle
from .engines import choose_engine
from .errors import CheckFailedError, HanetError
from .events import Event, FaultEvent, FindingEvent, FrameEvent, StartEvent, SummaryEvent
from .feed import Reading
from .frame_scorer import FrameScore, FrameScorer
from .frames import Crop, prepare
from .monitor import Monitor
from .progress import Progress
from .sources import Source
from .study import Study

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
    "Progress",
    "Reading",
    "Source",
    "StartEvent",
    "Study",
    "SummaryEvent",
    "choose_engine",
    "prepare",
]
