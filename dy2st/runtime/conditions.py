"""Truth, `if`, and the expressions that evaluate only some of their operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime import (
    attributes,
    calls,
    frames,
    free_sizes,
    growing_lists,
    numbers,
    objects,
    operators,
    probes,
)
from dy2st.staging.branches import branch, branch_value, land, run_steps, split
from dy2st.staging.exits import RETURN, Block, Jump
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import Trace, current
from dy2st.staging.trips import apply_exactly
from dy2st.state.adapters import adapter_for
from dy2st.state.call_values import CallValue
from dy2st.state.stand_ins import PLAIN, Choice, NumpyArray, StandIn, Symbol

Thunk = Callable[[], Any]


def truth(trace: Trace | None, value: Any) -> Any:
    """A Python boolean, or one that is not known yet: a 0-d tracer or a `TripValue`."""
    if trace is None or type(value) in PLAIN:
        return bool(value)
    if free_sizes.is_free(value):
        return truth(trace, operators.binary(">", value * value, 0))
    if isinstance(value, Tracer):
        if math.prod(value.shape) != 1:
            bool(probes.dummy(trace, value))  # Raises the error that eager mode gives.
        value = value.reshape(()) if value.shape else value
        return value if value.dtype == bool else value != 0
    if isinstance(value, Symbol):
        test = value if type(value.sample) is bool else apply_exactly(bool, [value])
        return test.concrete() if isinstance(test, CallValue) else test
    if isinstance(value, Choice):
        return truth(trace, split(trace, value, lambda option: as_bool(trace, option)))
    if tail_of(value) is not None:
        return growing_lists.length(trace, value) > 0
    if isinstance(value, NumpyArray):
        return truth(trace, value.data)
    if adapter_for(value) and not isinstance(value, StandIn):
        for name in ("__bool__", "__len__"):
            if method := attributes.python_method(trace, value, name):
                return truth(trace, calls.call(trace, method, (), {}))
        if hasattr(type(value), "__len__"):
            objects.touch(trace, value)
    elif trace.shadows.is_outside(value) and hasattr(type(value), "__len__"):
        return bool(calls.query(trace, bool, (value,)))
    return bool(value)


def as_bool(trace: Trace | None, value: Any) -> Any:
    """What `bool(value)` gives."""
    test = truth(trace, value)
    return numbers.as_number(trace, test, bool) if trace and isinstance(test, Tracer) else test


def testable(value: Any) -> Any:
    """A condition that Python itself is about to test, in a generator or a comprehension."""
    trace = current()
    if trace is None:
        return value
    test = truth(trace, value)
    if isinstance(test, Tracer):
        raise Refusal(Reason.NEEDS_VALUE, "a condition that decides what is yielded or collected")
    return value.concrete() if isinstance(value, Symbol) else value


def if_(
    test: Any, then: Block | None, orelse: Block | None = None, dead: tuple[str, ...] = ()
) -> Jump | None:
    trace = current()
    test = truth(trace, test)
    if trace is None:
        block = then if test else orelse
        return block() if block else None
    if isinstance(test, bool):
        trace.note("branch left in Python: its condition is a Python value")
        return frames.run_block(trace, then if test else orelse)
    trace.note("branch staged as cond: its condition is not known while compiling")
    arms = [functools.partial(frames.run_block, trace, block) for block in (then, orelse)]
    return branch(
        trace, test, arms[0], arms[1], frames.cell_ids(frames.cells_named([then, orelse]), dead)
    )


def choose(test: Any, then: Thunk, orelse: Thunk) -> Any:
    trace = current()
    test = truth(trace, test)
    if trace is None or isinstance(test, bool):
        return then() if test else orelse()
    trace.note("expression staged as cond: its condition is not known while compiling")
    return branch_value(trace, test, then, orelse)


def _until(stop: bool, operands: Sequence[Thunk]) -> Any:
    """The first operand whose truth is `stop`, or else the last."""
    trace = current()
    for index, operand in enumerate(operands[:-1]):
        value = operand()
        test = truth(trace, value)
        if not isinstance(test, bool):
            arms: list[Any] = [
                lambda value=value: value,
                functools.partial(_until, stop, operands[index + 1 :]),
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
    return [lambda operand=operand: as_bool(current(), operand()) for operand in operands]  # type: ignore[misc]


def both(*operands: Thunk) -> Any:
    return _until(False, _truths(operands))


def either(*operands: Thunk) -> Any:
    return _until(True, _truths(operands))


def not_(value: Any) -> Any:
    trace = current()
    test = truth(trace, value)
    if trace and isinstance(test, Tracer):
        return numbers.as_number(trace, ~test, bool)
    return not test if isinstance(test, bool) else operators.binary("==", test, False)


def chain(left: Any, *links: tuple[str, Thunk]) -> Any:
    """`a < b < c`, where each link is an operator and its right operand."""
    (symbol, operand), *rest = links
    right = operand()
    result = operators.binary(symbol, left, right)
    return and_(lambda: result, lambda: chain(right, *rest)) if rest else result


def sequence(*steps: Block) -> Jump | None:
    trace = current()
    if trace is None:
        for step in steps:
            if jump := step():
                return jump
        return None
    return run_steps(trace, (functools.partial(frames.run_block, trace, step) for step in steps))


def body(*steps: Block) -> Any:
    """The rest of a function, from its first statement that may return."""
    trace = current()
    if trace is None:
        jump = sequence(*steps)
    else:
        jump = land(trace, lambda: sequence(*steps), RETURN, since=trace.frames[-1].born)
    return jump.value if jump else None
