"""What runs on the device: bundles, sources, engines, the monitor and its study."""

from .bundle import Bundle
from .engines import choose_engine
from .errors import CheckFailedError, HanetError
from .feed import Reading
from .frames import Crop, prepare
from .monitor import Monitor
from .progress import Progress
from .sources import Source
from .study import Study

__all__ = [
    "Bundle",
    "CheckFailedError",
    "Crop",
    "HanetError",
    "Monitor",
    "Progress",
    "Reading",
    "Source",
    "Study",
    "choose_engine",
    "prepare",
]
