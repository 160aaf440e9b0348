"""Refusing a model that writes to one NumPy array and reads the same memory through another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dy2st.errors import ConversionError
from dy2st.export.weights import name_of
from dy2st.staging.merge import same_contents
from dy2st.staging.trace import Trace


class Use(NamedTuple):
    """An outside NumPy array that a trace has met."""

    name: str
    array: np.ndarray[Any, Any]
    is_written: bool


def uses_of(trace: Trace) -> list[Use]:
    def is_written(shadow: object, initial: dict[Any, Any]) -> bool:
        states = [None, *trace.journal.snapshots]
        return not all(same_contents(trace.journal.read(shadow, s), initial) for s in states)

    return [
        Use(name_of(origin.source.label), origin.real, is_written(origin.shadow, origin.initial))
        for origin in trace.shadows.origins.values()
        if isinstance(origin.real, np.ndarray)
    ]


def refuse_overlaps(uses: Sequence[Use]) -> None:
    """Each array is saved apart, so a write would not be seen through the other."""
    for written in (use for use in uses if use.is_written):
        for other in uses:
            if other.array is not written.array and np.shares_memory(other.array, written.array):
                raise ConversionError(
                    f"it writes to {written.name}, which shares its memory with {other.name}"
                )
