"""`tqdm`. The running program has the host make the real bar, and tells it how far a loop is."""

import sys
import time
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax import lax

from dy2st.errors import Escape, Reason, Refusal
from dy2st.host.expressions import calling
from dy2st.ir.arrays import cast
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.indexed import Indexed, IndexedIterator, as_indexed, taken_whole
from dy2st.runtime.objects.logic import choose
from dy2st.runtime.statements import loops
from dy2st.staging.effects import stage_effect
from dy2st.staging.exits import Jump
from dy2st.staging.trace import Trace, current
from dy2st.values import operations
from dy2st.values.bounds import INT32
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.scalars import as_index

_TICKS = 32
"""How often a loop reports, at most. Each time costs as much as a print."""
_COMMANDS = frozenset(
    "update close refresh reset clear write set_description set_description_str set_postfix "
    "set_postfix_str".split()
)


class _Pace:
    """How many trips fit between two redrawings of one bar, by its speed in the last call."""

    trips = 0

    def mask(self) -> np.int32:
        """One less than a power of two, which is quicker to test than a remainder."""
        return np.int32(2 ** min(self.trips.bit_length(), 30) - 1)


class _Place:
    """Holds one call's real bar, which closes when the call drops this."""

    bar: Any = None

    def __init__(self, pace: _Pace) -> None:
        self.pace = pace

    def open(self, kind: type, args: Args, kwargs: Kwargs) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = kind(None, *args, **kwargs)
        self.start, self.opened = self.bar.n, time.perf_counter()

    def reach(self, done: int) -> None:
        self.bar.update(self.start + int(done) - self.bar.n)
        speed = int(done) / (time.perf_counter() - self.opened)
        self.pace.trips = int(speed * getattr(self.bar, "mininterval", 1))  # A hidden bar has none.

    def end(self, last: int, count: int | None) -> None:
        """A loop that came to its last item is shown as complete."""
        self.reach(count if count is not None and int(last) == int(count) - 1 else max(last, 0))
        self.bar.close()

    def command(self, name: str, args: Args, kwargs: Kwargs) -> None:
        getattr(self.bar, name)(*args, **kwargs)


class Bar:
    """What the traced code has for a bar that it makes."""

    def __init__(self, trace: Trace, kind: type, iterable: Any, args: Args, kwargs: Kwargs) -> None:
        self.trace, self.iterable, self._place = trace, iterable, _Place(_Pace())
        is_off = kwargs.get("disable") is not None and operations.truth(kwargs["disable"]) is True
        self.is_shown = not is_off
        code = calling(_Place, self._place.pace)
        trace.shadows.atoms[id(self._place)] = (
            self._place,
            trace.shadows.reads.define(code, "a bar"),
        )
        if kwargs.get("total") is None and len(args) < 2 and hasattr(type(iterable), "__len__"):
            kwargs = {**kwargs, "total": operations.length(iterable)}
        self.tell(_Place.open, kind, args, tracking.new(dict(kwargs)))

    def tell(self, action: Any, *args: object, may_repeat: bool = True) -> None:
        """A call that is made again gets a new bar."""
        if self.is_shown:
            stage_effect(self.trace, action, self._place, *args, may_repeat=may_repeat)

    def command(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.tell(_Place.command, name, args, tracking.new(kwargs), may_repeat=name != "write")

    def is_due(self, done: Any, count: Any) -> jax.Array:
        shadows, pace = self.trace.shadows, self._place.pace
        mask = shadows.input(shadows.reads.define(calling(pace.mask), "a bar"), pace.mask())
        least: Any = np.int32(_TICKS - 1)
        if count is not None:
            least = lax.shift_right_logical(np.int32(INT32.high), lax.clz(count // _TICKS) - 1)
        return ~done & (mask | least) == 0  # type: ignore[no-any-return]

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not isinstance(error, Escape):
            self.command("close")


class _Ticking(Indexed):
    """A bar's items, of which some report their position."""

    def __init__(self, bar: Bar, inner: Indexed) -> None:
        self.bar, self.parts, self.count = bar, [inner], inner.count
        self.has_effects = inner.has_effects
        self.last = tracking.new([cast(-1, np.dtype(np.int32), weak=False)])

    def at(self, position: Any) -> Any:
        if self.bar.is_shown and self.bar.trace.options.dropped_effects is None:
            # As arrays: a test on a rolled loop's index would be worked out for all trips.
            done = as_index(position)
            operations.set_item(self.last, 0, done)
            is_due = self.bar.is_due(done, None if self.count is None else as_index(self.count))
            choose(is_due, lambda: self.bar.tell(_Place.reach, done), lambda: None)
        return self.parts[0].at(position)

    def finish(self) -> None:
        super().finish()
        self.bar.tell(_Place.end, operations.get_item(self.last, 0), self.count)


@operations.by_position.rule(Bar, Rank.USERS)
def _by_position(trace: Trace, bar: Bar) -> Indexed | None:
    inner = None if isinstance(bar.iterable, Iterator) else as_indexed(bar.iterable)
    return inner and _Ticking(bar, inner)


@operations.iterate.rule(Bar, Rank.USERS)
def _iterate(trace: Trace, bar: Bar) -> Iterator[Any]:
    for done, item in enumerate(operations.iterate(bar.iterable), 1):
        yield item
        bar.tell(_Place.reach, done)
    bar.command("close")


@operations.length.rule(Bar, Rank.USERS)
def _length(trace: Trace, bar: Bar) -> Any:
    return operations.length(bar.iterable)


@operations.get_attribute.rule(Bar, Rank.USERS)
def _get_attribute(trace: Trace, bar: Bar, name: str) -> Direct:
    if name not in _COMMANDS:
        raise Refusal(Reason.OPAQUE_OBJECT, f"a progress bar, whose .{name} is read,")
    return Direct(bar.command, name)


@operations.call.rule((type, FunctionType), Rank.USERS + 1)
def _call(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    base = getattr(sys.modules.get("tqdm"), "tqdm", None)
    if base is None or str(function.__module__).partition(".")[0] != "tqdm":
        return DECLINED
    if function.__name__ == "trange":
        function, args = function.__globals__["tqdm"], (operations.call(range, args, {}),)
    if isinstance(function, type) and issubclass(function, base):
        kwargs = dict(kwargs)
        iterable = args[0] if args else kwargs.pop("iterable", None)
        if isinstance(iterable, IndexedIterator) and (taken := taken_whole(trace, iterable)):
            iterable = taken
        return tracking.new(Bar(trace, function, iterable, args[1:], kwargs))
    if function.__name__ not in _COMMANDS:
        return DECLINED
    # A bar of the caller's, or `tqdm.write`.
    stage_effect(trace, _apply, function, args, tracking.new(dict(kwargs)))
    return None


def _apply(function: Any, args: Args, kwargs: Kwargs) -> None:
    function(*args, **kwargs)


def for_(items: Any, *blocks: Any, **names: Any) -> Jump | None:
    """The `for` statement, after which the bars that it went through close."""
    has_bars = isinstance(items, IndexedIterator) or (type(items) is Bar and current())
    indexed = as_indexed(items) if has_bars else None
    if indexed and type(items) is Bar:
        items = indexed
    jump = loops.for_(items, *blocks, **names)
    if indexed:
        indexed.finish()
    return jump
