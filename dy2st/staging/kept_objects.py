"""Finding the loops in which a variable gets an object that an earlier trip has made.

Objects are merged into one copy only if some are new, and else become the options of a `Choice`.
These loops would pile up options, so in them like objects of any age are merged.
"""

from collections.abc import Collection, Iterator

from dy2st.staging.exits import Exit
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import Journal, Snapshot
from dy2st.values.choices import Choice
from dy2st.values.lazy import peek
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.protocol import StandIn


class Assignments:
    """What a trip from `start` to `end` left in each place, of a loop that began at `since`."""

    def __init__(
        self, journal: Journal, since: int, start: Snapshot, end: Exit, ignored: Collection[int]
    ) -> None:
        self._journal, self._since = journal, since
        self._changes = [
            ([*_objects(before[key])], [*_objects(value)])
            for identity, (holder, before) in start.saved.items()
            if identity not in ignored
            for key, value in journal.read(holder, end.state).items()
            if key in before and value is not before[key]
        ]

    def _has_a_new(self, objects: list[object], like: object) -> bool:
        return any(type(v) is type(like) and self._journal.birth(v) > self._since for v in objects)

    def keep_or_replace(self) -> bool:
        """As `if loss < least: best = params` does."""
        return any(
            self._has_a_new([v for v in after if not _is_among(v, before)], kept)
            for before, after in self._changes
            for kept in before
            if _is_among(kept, after)
        )

    def shift(self) -> bool:
        """As `last, params = params, step(params)` does. NumPy's arrays may be buffers to reuse."""
        moved = {id(v) for _, after in self._changes for v in after if type(v) is not NumpyBuffer}
        return any(
            id(old) in moved and self._has_a_new(after, old)
            for before, after in self._changes
            for old in before
            if self._journal.birth(old) < self._since
        )


def _is_among(value: object, values: list[object]) -> bool:
    return any(value is other for other in values)


def _objects(value: object) -> Iterator[object]:
    for option in map(peek, value.options if isinstance(value, Choice) else [value]):
        adapter = None if isinstance(option, StandIn) else adapter_for(option)
        if type(option) is NumpyBuffer or adapter:
            yield option
