"""Which of the queued frames are worth scoring before their turn."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .feed import Arrival
from .prefilter import Prefilter
from .screen import Screen


@dataclass(frozen=True)
class Lookahead:
    queued: Callable[[], list[Arrival]]
    prefilter: Prefilter | None
    screen: Screen | None = None

    def __call__(self, arrival: Arrival, after: int) -> Iterator[Arrival]:
        """It ends before the first frame that may be a view at rest, since that depends on the scores before it."""
        later = (each for each in self.queued() if each.index > arrival.index)
        for before, each in itertools.pairwise([arrival, *later]):
            if each.index <= after:
                continue
            if self.prefilter and not self.prefilter.surely_moved(before.small, each.small):
                return
            if not (self.screen and self.screen.may_skip(each)):
                yield each
