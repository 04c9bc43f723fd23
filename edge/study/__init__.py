"""What a run records, and reading it back."""

from .database import Entry, Study
from .pictures import Picture

__all__ = ["Entry", "Picture", "Study"]
