"""Truth, and the expressions that evaluate only some of their operands."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.lookups import python_method
from dy2st.runtime.objects.queries import query
from dy2st.staging.branches import branch_value
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters import adapter_for
from dy2st.values import operations
from dy2st.values.operations import Rank
from dy2st.values.plain import PLAIN
from dy2st.values.scalars import Exact, as_number

Thunk = Callable[[], Any]


@operations.truth.rule(object, Rank.OBJECT)
def _truth(trace: Trace, value: Any) -> Any:
    if type(value) in PLAIN:
        return bool(value)
    tracking.use(trace, value, in_any_order=True)
    if adapter_for(value):
        for name in ("__bool__", "__len__"):
            if method := python_method(trace, value, name):
                return operations.truth(operations.call(method, (), {}))
        if hasattr(type(value), "__len__"):
            tracking.touch(trace, value, in_any_order=True)
    elif trace.shadows.is_outside(value) and hasattr(type(value), "__len__"):
        return bool(query(trace, bool, (value,)))
    return bool(value)


def as_bool(value: Any) -> Any:
    """What `bool(value)` gives."""
    test = operations.truth(value)
    return as_number(test, bool) if current() and isinstance(test, Tracer) else test


def testable(value: Any) -> Any:
    """A condition that Python itself is about to test, in a generator or a comprehension."""
    trace = current()
    if trace is None:
        return value
    test = operations.truth(value)
    if isinstance(test, Tracer):
        raise Refusal(Reason.NEEDS_VALUE, "a condition that decides what is yielded or collected")
    return value.concrete() if isinstance(value, Exact) else value


def choose(test: Any, then: Thunk, orelse: Thunk) -> Any:
    trace = current()
    test = operations.truth(test)
    if trace is None or isinstance(test, bool):
        return then() if test else orelse()
    trace.note("expression staged as cond: its condition is not known while compiling")
    return branch_value(trace, test, then, orelse)


def _until(stop: bool, operands: Sequence[Thunk], are_bools: bool = False) -> Any:
    """The first operand whose truth is `stop`, or else the last.

    If they `are_bools` that is `stop` itself, so that `x > 0 and False` is known to be false.
    """
    for index, operand in enumerate(operands[:-1]):
        value = operand()
        test = operations.truth(value)
        if not isinstance(test, bool):
            arms: list[Any] = [
                lambda value=value: stop if are_bools else value,
                functools.partial(_until, stop, operands[index + 1 :], are_bools),
            ]
            return choose(test, *(arms if stop else arms[::-1]))
        if test is stop:
            return value
    return operands[-1]()


def and_(*operands: Thunk) -> Any:
    return _until(False, operands)


def or_(*operands: Thunk) -> Any:
    return _until(True, operands)


def _truths(operands: Sequence[Thunk]) -> list[Thunk]:
    return [lambda operand=operand: as_bool(operand()) for operand in operands]  # type: ignore[misc]


def both(*operands: Thunk) -> Any:
    return _until(False, _truths(operands), are_bools=True)


def all_at_once(*operands: Thunk) -> Any:
    """`both`, for operands that have no effects. It needs no branch for each."""
    tests = [operations.truth(operand()) for operand in operands]
    may_hold = all(test is not False for test in tests)
    return may_hold and as_bool(functools.reduce(operator.and_, tests))


def either(*operands: Thunk) -> Any:
    return _until(True, _truths(operands), are_bools=True)


def not_(value: Any) -> Any:
    trace = current()
    test = operations.truth(value)
    if trace and isinstance(test, Tracer):
        return as_number(~test, bool)
    return not test if isinstance(test, bool) else operations.binary("==", test, False)


def chain(left: Any, *links: tuple[str, Thunk]) -> Any:
    """`a < b < c`, where each link is an operator and its right operand."""
    (symbol, operand), *rest = links
    right = operand()
    result = operations.binary(symbol, left, right)
    return and_(lambda: result, lambda: chain(right, *rest)) if rest else result
