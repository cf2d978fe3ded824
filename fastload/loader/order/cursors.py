"""Where a Loader stands while any number of loops run over it.

Each loop has a cursor of its own. One of them leads: its cursor is the Loader's state, and the next epoch follows its
epoch. So a peek inside a loop changes nothing, also where only one rank peeks.
"""

from dataclasses import dataclass

from fastload.loader.order.shuffle import Order


@dataclass(eq=False)
class Cursor:
    epoch: int
    position: int = 0  # All ranks together have handed out this many samples of the epoch.
    order: Order | None = None  # A resumed epoch keeps the paged layout in which it began.
    is_taken: bool = False  # It is true once a loop has started from this cursor.


class Cursors:
    def __init__(self) -> None:
        self.current = Cursor(0)  # The Loader saves this cursor as its state.
        self.chosen: Cursor | None = None  # The next loop starts here, if a cursor has been chosen.
        self._running: list[Cursor] = []  # The oldest loop comes first.
        self._last_to_advance: Cursor | None = None

    def choose(self, cursor: Cursor) -> None:
        self.current = self.chosen = cursor

    def upcoming(self) -> Cursor:
        """Where the next loop would start."""
        cursor = self.chosen or self.current
        return Cursor(1 + max(other.epoch for other in [self.current, *self._running])) if cursor.is_taken else cursor

    def begin(self, cursor: Cursor) -> None:
        if self.chosen:
            self.current = cursor
        cursor.is_taken, self.chosen = True, None
        self._running.append(cursor)

    def note_step(self, cursor: Cursor) -> None:
        """Decides which loop leads, as one is about to move on by a batch.

        That is the oldest, unless a younger one takes two batches in a row, since then the older is idle.
        """
        if self._leads(cursor) or self._last_to_advance is cursor:
            self.current = cursor
        self._last_to_advance = cursor

    def end(self, cursor: Cursor, exhausted: bool) -> None:
        if cursor not in self._running:
            return
        if exhausted and self.chosen is None and self._leads(cursor):
            # A loop that kept pace with this one, as in zip(loader, loader), has used its epoch up too.
            used_up = [other.epoch for other in self._running if other.position == cursor.position]
            self.current = Cursor(max(used_up) + 1)
        self._running.remove(cursor)

    def _leads(self, cursor: Cursor) -> bool:
        if self.current not in self._running:
            return True
        return self._running.index(cursor) <= self._running.index(self.current)
