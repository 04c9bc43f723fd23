"""How long jobs say what they are doing. The library prints nothing itself."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Reports nothing. Subclass it to show progress."""

    def track(self, items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
        """Yield `items`, counting each as one step of the job called `label`."""
        yield from items

    def note(self, message: str) -> None:
        """Something that the user should know, such as a choice that was made for them."""


SILENT = Progress()
