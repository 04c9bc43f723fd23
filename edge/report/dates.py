"""Which of a study's dates can be believed."""

from ..study.database import Study
from ..study.events import StartEvent

UNSET_CLOCK = "this machine's clock was not set, so the study's dates and the length of any pause may be wrong"


def clock_was_set(utc: str) -> bool:
    """A machine with no battery for its clock starts in 1970, or in 2000."""
    return utc >= "2020"


def examined_utc(study: Study) -> str | None:
    """When the examination began, if the study saw that. A recording may be scored on any later day."""
    start = next((event for event in study.events() if isinstance(event, StartEvent)), None)
    return study.created if start and start.live and clock_was_set(study.created) else None
