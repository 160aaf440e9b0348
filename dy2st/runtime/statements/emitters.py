"""A `for` statement that hands its body to a generator: see `rewrite/passes/generators.py`."""

import inspect
from collections.abc import Callable, Hashable
from types import CodeType, GeneratorType
from typing import Any, NoReturn

from dy2st.errors import Reason, Refusal
from dy2st.runtime.objects import iteration, tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.lookups import python_method
from dy2st.staging import rolling
from dy2st.staging.branches import land, on_each_option, pending_jumps
from dy2st.staging.exits import BREAK, RETURN, Block, Jump
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace, current
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.plain import Marker

Trip = Callable[[Any], Jump | None]
_LEFT = Marker("LEFT")


def wants_to_emit() -> bool:
    """The first thing that such a generator asks."""
    trace = current()
    if trace is None or not trace.calls.wants_to_emit:
        return False
    trace.calls.wants_to_emit = False
    return True


def has_emitted() -> NoReturn:
    """What it does if it is asked for more after that, by a wrapper such as `islice`."""
    raise rolling.OneByOne


def _has_the_form(code: object) -> bool:
    return isinstance(code, CodeType) and wants_to_emit.__name__ in code.co_names


def can_emit(value: object) -> bool:
    is_new = type(value) is GeneratorType and inspect.getgeneratorstate(value) == "GEN_CREATED"
    return is_new and _has_the_form(value.gi_code) and rolling.may_index()  # type: ignore[attr-defined]


def emitter_of(trace: Trace, items: Any) -> Trip | None:
    """What runs a trip on each of the items, if a generator has that form."""
    if not rolling.may_index():
        return None
    wrapper, (items, start) = items, trace.calls.enumerated.get(id(items), (items, None))
    method = None if start is not None else python_method(trace, items, "__iter__")
    if method and _has_the_form(getattr(method.__func__, "__code__", None)):
        wrapper = items = operations.call(method, (), {})
    if not can_emit(items):
        return None
    rolling.choices().has_indexed = True
    for iterator in {id(items): items, id(wrapper): wrapper}.values():
        advance(trace, iterator, "a generator")
        trace.journal.spoil(iterator, Refusal(Reason.ITERATOR, "a generator"))
    trace.calls.wants_to_emit = True
    form, *arguments = next(items)

    def run(trip: Trip) -> Jump | None:
        trip = trip if start is None else _counting(trip, start)
        left: Any = None

        def emit(item: Any) -> Any:
            nonlocal left
            left = _how_it_left(trace, lambda: trip(item))
            return operations.binary("is not", left, None)

        hooks = Direct(emit), Direct(lambda: left)
        return _resumed(trace, iteration.unless_stopped(lambda: form(*hooks, *arguments)))

    return run


def _how_it_left(trace: Trace, trip: Block) -> Any:
    """A jump as a value that can pass through the generator: `()` or `(result,)`, or else None."""

    def as_value(kind: Hashable, value: Any) -> Any:
        if kind not in (BREAK, RETURN):
            raise rolling.OneByOne
        return () if kind is BREAK else (value,)

    def run() -> Jump:
        start = trace.journal.now()
        try:
            jump = trip()
        finally:
            for exit in pending_jumps(trace, start):
                if exit.axis:  # Python can tell which trip is the last.
                    raise rolling.OneByOne
                exit.kind, exit.value = _LEFT, as_value(exit.kind, exit.value)
        return Jump(_LEFT, jump and as_value(jump.kind, jump.value))

    jump = land(trace, run, _LEFT)
    return jump and jump.value


def _resumed(trace: Trace, left: Any) -> Jump | None:
    if isinstance(left, Choice):
        return on_each_option(trace, left, lambda option: _resumed(trace, option))
    if left is None:
        return None
    return Jump(RETURN, *left) if left else Jump(BREAK)


def _counting(trip: Trip, start: object) -> Trip:
    count = tracking.new([start])

    def with_count(item: Any) -> Jump | None:
        number = operations.get_item(count, 0)
        operations.set_item(count, 0, operations.binary("+", number, 1))
        return trip((number, item))

    return with_count
