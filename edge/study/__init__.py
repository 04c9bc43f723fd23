"""What a run records, and reading it back."""

from .database import Entry, Mark, Study
from .pictures import Picture

__all__ = ["Entry", "Mark", "Picture", "Study"]
