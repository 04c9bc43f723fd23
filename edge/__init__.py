"""What runs on the device: bundles, sources, engines, the monitor and its study."""

from .bundle.combining import combine
from .bundle.folder import Bundle
from .core.errors import CheckFailedError, HanetError
from .core.progress import Progress
from .imaging.frames import Crop, prepare
from .inference.engines import choose_engine
from .inference.policy import Policy
from .pipeline.feed import Reading
from .pipeline.frame_scorer import FrameScore, FrameScorer
from .pipeline.monitor import Monitor
from .sources import PushSource, Source
from .study.database import Study
from .study.events import Event, FaultEvent, FindingEvent, FrameEvent, StartEvent, SummaryEvent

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
    "PushSource",
    "Reading",
    "Source",
    "StartEvent",
    "Study",
    "SummaryEvent",
    "choose_engine",
    "combine",
    "prepare",
]
