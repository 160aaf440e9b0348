"""What a trace does about values whose shapes differ between paths.

Such arrays at first stay apart, as the options of a `Choice`, which keeps each shape a constant and
each NumPy view a view. In a loop the options can pile up, as they do for `if keep: a = append(a,
item)` and for `a = a[1:]`. The trace is then made again with other `Shapes`: the arrays are joined
into one bounded array, and the views that piled up are *detached*. A detached view is a copy that
is known to overlap its base, so that any use which could tell the difference is refused.
"""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from dy2st.errors import Escape, Reason, Refusal, Site
from dy2st.values.choices import Choice
from dy2st.values.numpy_arrays import NumpyArray, NumpyView

T = TypeVar("T")

_FEW, _MOST = 3, 8


class _PiledUp(Escape):
    """A value has so many forms that each operation on it would be too costly to stage."""

    def __init__(self, sites: Collection[Site] = ()) -> None:
        self.sites = frozenset(sites)
        """The lines that made the views among them."""


@dataclass(frozen=True)
class Shapes:
    """How one trace treats arrays of different shapes that meet."""

    are_joined: bool = False
    detached: frozenset[Site] = frozenset()
    """The lines whose NumPy views are detached."""
    most: int | None = None
    """How many forms a value may have inside a loop statement."""
    may_detach: bool = False

    def check_count(self, count: int) -> None:
        if self.most and count > self.most:
            raise _PiledUp

    def check_views(self, views: Collection[NumpyView], is_carried: bool) -> None:
        """These are options of one value. A loop can carry no more than one form of view."""
        sites = {view.site for view in views if view.site}
        forms = len({view.layout() for view in views})
        if self.may_detach and is_carried and forms > 1 and sites - self.detached:
            raise _PiledUp(sites)
        if self.most and max(forms, 2 ** max(map(_choices_behind, views))) > self.most:
            raise _PiledUp(sites)


def _choices_behind(value: object) -> int:
    """Each doubles the work of reading a view."""
    if isinstance(value, Choice):
        return 1 + max(map(_choices_behind, value.options))
    return _choices_behind(value.base) if isinstance(value, NumpyView) else 0


def buffers_behind(value: object) -> list[NumpyArray]:
    """The arrays whose memory this one may show."""
    if isinstance(value, Choice):
        return [buffer for option in value.options for buffer in buffers_behind(option)]
    if isinstance(value, NumpyView):
        return buffers_behind(value.base)
    return [value] if isinstance(value, NumpyArray) else []


def without_pile_ups(trace_with: Callable[[Shapes], T]) -> T:
    shapes = Shapes(most=_FEW, may_detach=True)
    refusal = Refusal(Reason.TOO_LARGE, "the number of shapes that one array may have")
    while True:
        try:
            return trace_with(shapes)
        except _PiledUp as pile:
            if shapes.are_joined and pile.sites <= shapes.detached:
                break
            shapes = Shapes(True, shapes.detached | pile.sites, _MOST, may_detach=True)
        except Refusal as error:
            if not shapes.are_joined:
                raise
            refusal = error
            break
    # What a bounded array or a detached view cannot do may still work for each of a few forms.
    with contextlib.suppress(_PiledUp):
        return trace_with(Shapes(most=_MOST))
    raise refusal
