"""What a run records, and reading it back."""

from .database import Entry, Mark, Picture, Study

__all__ = ["Entry", "Mark", "Picture", "Study"]
