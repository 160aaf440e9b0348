"""Serial numbers, by which the host finds out that two merged objects are one.

After `if loss < least: best = params`, `best` is a copy that on some paths stands for `params`. If
both are handed out, the function is traced again, and then each object that can change has a
*serial*: a number for the place that made it, and the trip of each loop around that. Merges pass
serials along, and the host makes one object for each.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from dy2st.errors import Escape
from dy2st.ir.arrays import cast, spec
from dy2st.state.journal import Journal
from dy2st.values.lazy import force

_FIRST_LENGTH = 4


class IdentityMatters(Escape):
    """The trace needs serials of this many numbers."""

    def __init__(self, length: int) -> None:
        self.length = length


class Serials:
    """Those of one trace. With a `length` of 0 it keeps none."""

    def __init__(self, journal: Journal, length: int, trips_at: Callable[[int], list[Any]]) -> None:
        """`trips_at` gives the traced trip numbers of the open loops that had begun by a time."""
        self._journal, self.length, self._trips_at = journal, length, trips_at
        self.type, self.of_nothing = spec((length,), np.int32), np.zeros(length, np.int32)
        self.given: dict[int, Any] = {}
        """By id, those of the objects that were merged, or that have left their regions."""
        self._numbers: dict[int, tuple[int, object]] = {}

    def need(self) -> None:
        if not self.length:
            raise IdentityMatters(_FIRST_LENGTH)

    def of(self, obj: object) -> Any:
        if id(obj) in self.given:
            return force(self.given[id(obj)])
        number, _ = self._numbers.setdefault(id(obj), (len(self._numbers) + 1, obj))
        trips = self._trips_at(self._journal.birth(obj))
        if len(trips) >= self.length:
            raise IdentityMatters(2 * len(trips))
        start = np.pad(np.array([number], np.int32), (0, self.length - len(trips) - 1))
        if not trips:
            return start
        return jnp.concatenate([start, *(cast(trip, np.int32, False)[None] for trip in trips)])

    def fix(self, obj: object) -> Any:
        """Call while the region that made the object is open. None if no serials are kept."""
        if self.length:
            self.given[id(obj)] = self.of(obj)
        return self.given.get(id(obj))
