"""Where a Loader stands while any number of loops run over it.

Each loop has a place of its own. One of them leads: its place is the Loader's state, and the next epoch follows its
epoch. So a peek inside a loop changes nothing, also where only one rank peeks.
"""

from dataclasses import dataclass

from fastload.loader.order.shuffle import Order


@dataclass(eq=False)
class Place:
    epoch: int
    position: int = 0  # All ranks together have handed out this many samples of the epoch.
    order: Order | None = None  # A resumed epoch keeps the paged layout in which it began.
    is_taken: bool = False  # It is true once a loop has started from this place.


class Loops:
    def __init__(self) -> None:
        self.current = Place(0)  # The Loader saves this place as its state.
        self.chosen: Place | None = None  # The next loop starts here, if a place has been chosen.
        self._running: list[Place] = []  # The oldest loop comes first.
        self._last_to_advance: Place | None = None

    def choose(self, place: Place) -> None:
        self.current = self.chosen = place

    def upcoming(self) -> Place:
        """Where the next loop would start."""
        place = self.chosen or self.current
        return Place(1 + max(other.epoch for other in [self.current, *self._running])) if place.is_taken else place

    def begin(self, place: Place) -> None:
        if self.chosen:
            self.current = place
        place.is_taken, self.chosen = True, None
        self._running.append(place)

    def note_step(self, place: Place) -> None:
        """Decides which loop leads, as one is about to move on by a batch.

        That is the oldest, unless a younger one takes two batches in a row, since then the older is idle.
        """
        if self._leads(place) or self._last_to_advance is place:
            self.current = place
        self._last_to_advance = place

    def end(self, place: Place, exhausted: bool) -> None:
        if place not in self._running:
            return
        if exhausted and self.chosen is None and self._leads(place):
            # A loop that kept pace with this one, as in zip(loader, loader), has used its epoch up too.
            used_up = [other.epoch for other in self._running if other.position == place.position]
            self.current = Place(max(used_up) + 1)
        self._running.remove(place)

    def _leads(self, place: Place) -> bool:
        if self.current not in self._running:
            return True
        return self._running.index(place) <= self._running.index(self.current)
