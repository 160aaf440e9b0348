"""What one trace remembers of its loops, to decide which to roll.

A rolled loop may have to turn a Python value into an array, as when `if step % 10 == 0` sets a
flag. That changes no result, but the code after the loop may need the Python value. So it is tried
first, and if the trace is then refused, it is made again with such loops unrolled. The same
goes for a loop over a list.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from dy2st.errors import Escape, Refusal, Site
from dy2st.staging.reshaping import Shapes
from dy2st.values.numpy_arrays import NumpyBuffer

T = TypeVar("T")

MANY_ITEMS = 32
"""From this many, a list or an iterator is gone through by position."""


@dataclass
class Rolling:
    """The choices of one trace."""

    shapes: Shapes = field(default_factory=Shapes)
    may_lift: bool = False
    """Whether a rolled loop, or a write to a long list, may turn Python values into arrays."""
    has_lifted: bool = False
    may_index: bool = False
    """Whether a loop over a long list, `map`, `itertools` or a generator may be rolled."""
    has_indexed: bool = False
    depth: int = 0
    """How many loop statements are running."""
    begun: int = 0
    """How many have started so far."""
    costly: set[Site | None] = field(default_factory=set)
    """The short loops whose trips have been found to be costly."""
    tried: set[Site | None] = field(default_factory=set)
    """Those whose first trip has been traced on trial."""
    entered_by_python: set[Site | None] = field(default_factory=set)
    """The `while` loops whose first trip was found to be best unrolled."""
    irregular: set[Site | None] = field(default_factory=set)
    """The loops whose lists were found to be no recurrences."""
    joining: dict[Site | None, bool] = field(default_factory=dict)
    """The loops that merge like objects of any age (`kept_objects.py`), or False if that failed."""
    joins_objects: bool = False
    """Whether one of them is running."""
    written: dict[Site | None, list[NumpyBuffer]] = field(default_factory=dict)
    """The NumPy arrays that each loop wrote to when it was traced last."""


class OneByOne(Escape):
    """A list, an iterator or a generator must be gone through as Python does, after all."""


class Miscounted(Refusal):
    """A `while` did not make the trips that were foreseen from one of them."""


_rolling: ContextVar[Rolling | None] = ContextVar("dy2st_rolling", default=None)


def choices() -> Rolling:
    return _rolling.get() or Rolling()


def may_index() -> bool:
    return choices().may_index


def lifting_if_possible(trace_once: Callable[[], T], shapes: Shapes) -> T:
    attempt = Rolling(shapes, may_lift=True, may_index=True)
    while True:
        try:
            return _with_choices(attempt, trace_once)
        except (Refusal, OneByOne):
            if not (attempt.has_indexed or attempt.has_lifted):
                raise
        attempt = Rolling(shapes, may_lift=attempt.has_indexed)


def _with_choices(rolling: Rolling, trace_once: Callable[[], T]) -> T:
    reset = _rolling.set(rolling)
    try:
        return trace_once()
    finally:
        _rolling.reset(reset)
