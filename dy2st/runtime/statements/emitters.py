"""A `for` statement that hands its body to a generator: see `rewrite/passes/generators.py`."""

import inspect
from collections.abc import Callable
from types import CodeType, GeneratorType
from typing import Any, NoReturn

from dy2st.errors import Reason, Refusal
from dy2st.runtime.objects import iteration, tracking
from dy2st.runtime.objects.direct import Direct
from dy2st.runtime.objects.lookups import python_method
from dy2st.staging import rolling
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace, current
from dy2st.values import operations

Emit = Callable[[Any], None]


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


def _may_leave(block: CodeType) -> bool:
    """Whether it has a `break` or a `return`, which could not pass through the generator."""
    inner = (constant for constant in block.co_consts if isinstance(constant, CodeType))
    return not {"BREAK", "Return"}.isdisjoint(block.co_names) or any(map(_may_leave, inner))


def can_emit(value: object) -> bool:
    is_new = type(value) is GeneratorType and inspect.getgeneratorstate(value) == "GEN_CREATED"
    return is_new and _has_the_form(value.gi_code) and rolling.may_index()  # type: ignore[attr-defined]


def emitter_of(trace: Trace, items: Any, body: Any) -> Callable[[Emit], None] | None:
    """What calls a function on each of the items, if a generator has that form and `body` suits."""
    if not rolling.may_index() or _may_leave(body.__code__):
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

    def run(emit: Emit) -> None:
        trip = Direct(emit if start is None else _counting(emit, start))
        iteration.unless_stopped(lambda: form(trip, *arguments))

    return run


def _counting(emit: Emit, start: object) -> Emit:
    count = tracking.new([start])

    def emit_with_count(item: Any) -> None:
        number = operations.get_item(count, 0)
        operations.set_item(count, 0, operations.binary("+", number, 1))
        emit((number, item))

    return emit_with_count
