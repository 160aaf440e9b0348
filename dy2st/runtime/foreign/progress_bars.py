"""`tqdm`. The running program has the host make the real bar, and tells it how far a loop is."""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from dy2st.errors import Escape, Reason, Refusal
from dy2st.host.expressions import calling
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.indexed import Indexed, IndexedIterator, as_indexed, taken_whole
from dy2st.runtime.objects.logic import choose
from dy2st.runtime.statements import loops
from dy2st.staging.effects import stage_effect
from dy2st.staging.exits import Jump
from dy2st.staging.trace import Trace, current
from dy2st.values import operations
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank, binary
from dy2st.values.scalars import Exact, as_scalar

_TICKS = 25
"""How often a loop reports, at most. Each time costs as much as a print."""
_COMMANDS = frozenset(
    "update close refresh reset clear write set_description set_description_str set_postfix "
    "set_postfix_str".split()
)


class _Place:
    """Holds one call's real bar, which closes when the call drops this."""

    bar: Any = None

    def open(self, kind: type, args: Args, kwargs: Kwargs) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = kind(None, *args, **kwargs)
        self.start = self.bar.n

    def reach(self, done: int) -> None:
        self.bar.update(self.start + int(done) - self.bar.n)

    def end(self, count: int | None) -> None:
        """A loop that came to its last item is shown as complete."""
        if count is not None and self.bar.n - self.start == int(count) - 1:
            self.bar.update()
        self.bar.close()

    def command(self, name: str, args: Args, kwargs: Kwargs) -> None:
        getattr(self.bar, name)(*args, **kwargs)


class Bar:
    """What the traced code has for a bar that it makes."""

    def __init__(self, trace: Trace, kind: type, iterable: Any, args: Args, kwargs: Kwargs) -> None:
        self.trace, self.iterable, self._place = trace, iterable, _Place()
        is_off = kwargs.get("disable") is not None and operations.truth(kwargs["disable"]) is True
        self.is_shown = not is_off
        code = calling(functools.partial(_Place))  # Each bar has a source of its own.
        trace.shadows.atoms[id(self._place)] = (
            self._place,
            trace.shadows.reads.define(code, "a bar"),
        )
        if kwargs.get("total") is None and len(args) < 2 and hasattr(type(iterable), "__len__"):
            kwargs = {**kwargs, "total": operations.length(iterable)}
        self.tell(_Place.open, kind, args, tracking.new(dict(kwargs)))

    def tell(self, action: Any, *args: object) -> None:
        if self.is_shown:
            stage_effect(self.trace, action, self._place, *args)

    def command(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.tell(_Place.command, name, args, tracking.new(kwargs))

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not isinstance(error, Escape):
            self.command("close")


class _Ticking(Indexed):
    """A bar's items, of which some report their position."""

    def __init__(self, bar: Bar, inner: Indexed) -> None:
        self.bar, self.inner, self.count = bar, inner, inner.count

    def at(self, position: Any) -> Any:
        if self.bar.is_shown:
            # As arrays: a test on a rolled loop's index would be worked out for all trips.
            done, count = (
                as_scalar(v) if isinstance(v, Exact) else v for v in (position, self.count)
            )
            left = done if count is None else binary("-", binary("-", count, 1), done)
            stride = _TICKS if count is None else binary("+", binary("//", count, _TICKS), 1)
            is_due = binary("==", binary("%", left, stride), 0)
            choose(is_due, lambda: self.bar.tell(_Place.reach, done), lambda: None)
        return self.inner.at(position)

    def finish(self) -> None:
        self.inner.finish()
        self.bar.tell(_Place.end, self.count)


@operations.by_position.rule(Bar, Rank.USERS)
def _by_position(trace: Trace, bar: Bar) -> Indexed | None:
    inner = None if isinstance(bar.iterable, Iterator) else as_indexed(bar.iterable)
    return inner and _Ticking(bar, inner)


@operations.iterate.rule(Bar, Rank.USERS)
def _iterate(trace: Trace, bar: Bar) -> Iterator[Any]:
    for done, item in enumerate(operations.iterate(bar.iterable), 1):
        yield item
        bar.tell(_Place.reach, done)
    bar.tell(_Place.end, None)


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
