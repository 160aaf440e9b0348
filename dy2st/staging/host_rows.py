"""Results that are many rows of one array, as the list of losses that a long loop returns.

XLA takes milliseconds to compile each result. So the program gives the array, and the host cuts it.
"""

from collections import Counter
from collections.abc import Hashable

import jax

from dy2st.host import conversions
from dy2st.host.expressions import Applied, Code, Constant, Form, Once, Output
from dy2st.staging.scan_rows import ScanRow, is_stackable
from dy2st.staging.trace import Trace

_OWN_RESULTS = 16
"""So many rows are left to the program, which may then not keep the others."""
_LARGE = 2**16
"""Elements. Each such array has that allowance, and all smaller ones share it."""


class HostRows:
    """The rows that one ending of a program needs."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._counts = Counter[int]()
        self._cuts: dict[Hashable, tuple[Form, list[int]]] = {}
        self._forms: dict[Hashable, Form | None] = {}

    def form_of(self, array: jax.Array, is_only_read: bool) -> Form | None:
        """None if the program is to give this array itself."""
        row = self._trace.merges.rows.get(id(array))
        if not isinstance(row, ScanRow) or not is_stackable(row):
            return None
        if (key := (id(array), is_only_read)) not in self._forms:
            group = id(row.stacked) if row.stacked.size > _LARGE else 0
            self._counts[group] += 1
            is_many = self._counts[group] > _OWN_RESULTS
            self._forms[key] = self._cut(row, is_only_read) if is_many else None
        return self._forms[key]

    def _cut(self, row: ScanRow, is_only_read: bool) -> Form:
        if (key := (id(row.stacked), is_only_read)) not in self._cuts:
            cut = conversions.numpy_rows_at if is_only_read else conversions.rows_at
            places = list[int]()  # Later rows are added to it, before any code is written.
            self._cuts[key] = Once(Applied(cut, Output(row.stacked), Constant(places))), places
        rows, places = self._cuts[key]
        places.append(row.index)
        return Code("{}[{}]", rows, len(places) - 1)
