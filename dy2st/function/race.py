"""Letting the original function run where its program cannot win.

NumPy needs no dispatch to a device and no copy of its inputs, so a few large products, or a few
tiny operations, are faster as they are. Only a clock can tell. So a program that takes and gives
only the host's values is timed on its first warm calls, and if it is slow enough to lose, so is
the original. Each of these calls is a real one: nothing runs twice.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dy2st.function.programs import Program
from dy2st.function.tracing import Invocation, Tracing
from dy2st.host import fast_call
from dy2st.host.fast_call import MISS, FastCall
from dy2st.host.numbers import PLAIN_TYPES
from dy2st.host.result_numbers import Finish, finish_like
from dy2st.ir.jax_compat import is_eager
from dy2st.ir.jaxprs import Equation, Jaxpr, equations, inner_jaxprs, product_sizes
from dy2st.ir.placement import work_of
from dy2st.ir.primitives.host_function import host_function_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.staging.trace import Trace
from dy2st.state.walk import parts_of, reachable
from dy2st.values.protocol import Contents

_SECONDS_PER_EQUATION = 1e-7
"""Less than the Python behind an equation takes."""
_SECONDS_PER_BYTE, _NOTICED = 1e-10, 1e-3
_CLEAR_LEAD, _ROUT = 2.0, 20.0
_MOST_HEATS, _MOST_HEATS_IF_COLD = 3, 7
_COLD_SECONDS_PER_BYTE = 4e-9
"""What the original's first runs may lose to memory that comes fresh from the system."""
_TRIPS_IF_COUNTED, _LARGE_OPERATION = 16, 2**10
_THIN, _LARGE_PRODUCT = 64, 2**26
_PLAIN_RESULTS = (np.ndarray, np.generic, str, bytes)

clock: Callable[[], float] = time.perf_counter

NativeOf = Callable[[Any], Callable[..., Any]]
"""From the function that was traced, the one that runs in its place in Python."""


def enter(
    program: Program,
    tracing: Tracing,
    on_loss: Callable[[FastCall], FastCall],
    native_of: NativeOf | None = None,
) -> None:
    """`on_loss` is given the guarded call of the original, and says how later calls are made.

    A piece that loses runs as native code with no guards, so with `native_of` only that is timed.
    """
    inputs = [entry.real for entry in tracing.trace.shadows.inputs.values()]
    if not any(isinstance(real, jax.Array) for real in inputs):
        sizes = [real.nbytes for real in inputs if type(real) is np.ndarray]
        program.call = _Race(program, tracing.trace, on_loss, native_of, sizes)


class _Race:
    """Takes the place of a program's call until it is known which way is faster."""

    def __init__(
        self,
        program: Program,
        trace: Trace,
        on_loss: Callable[[FastCall], FastCall],
        native_of: NativeOf | None,
        input_bytes: list[int],
    ) -> None:
        self.program, self.on_loss, self.compiled = program, on_loss, program.call
        self.native_of = native_of
        self.is_warm, self.takes_numpy = False, bool(input_bytes)
        count = _equations_run(program.graph.jaxpr)
        if trace.notes.imitates_python:
            count = min(count, len(program.graph.jaxpr.eqns))
        self.least_original = _SECONDS_PER_EQUATION * count
        self.outside = [
            o.real for o in (*trace.shadows.origins.values(), *trace.shadows.records.values())
        ]
        """The caller's objects, until the first call has ended."""
        copies = sum(input_bytes) * _SECONDS_PER_BYTE
        self.head_start = 2 if copies > max(self.least_original, _NOTICED) else 0
        """Calls of the original, where the copies alone may take longer. Its first is cold."""
        if any(map(_is_a_large_product, equations(program.graph.jaxpr))):
            self.head_start = -1  # After one, BLAS's threads spin and halve the program's speed.
        self.cold_start = sum(input_bytes) * _COLD_SECONDS_PER_BYTE
        self.with_numbers: Finish | None = None
        """Gives the original's result the program's kind of numbers, if that has any."""
        self.ours: list[float] = []
        self.originals: list[float] = []

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_eager():
            return self.compiled(target, args, kwargs)
        is_ours = not self.is_warm or len(self.ours) + self.head_start <= len(self.originals)
        if is_ours:
            call = self.compiled
        elif not self.native_of:
            call = self.original
        elif self.guards(target, args, kwargs) is MISS:
            return MISS
        else:
            call, target = _run, self.native_of(target)
        start = clock()
        if (result := call(target, args, kwargs)) is MISS:
            return MISS
        if self.is_warm:
            (self.ours if is_ours else self.originals).append(clock() - start)
            self._judge()
        elif not self._is_fair(result):
            self.program.call = self.compiled
        self.is_warm, self.outside = True, []
        return result

    def _is_fair(self, result: object) -> bool:
        parts = [*reachable([result], _items_of)]
        if not self.native_of:
            self.with_numbers = finish_like(result)
            if not (self.with_numbers and self._has_callers_part(parts)):
                parts = [part for part in parts if type(part) not in PLAIN_TYPES]
        uses_numpy = self.takes_numpy or any(isinstance(part, np.ndarray) for part in parts)
        return uses_numpy and all(map(_is_alike_either_way, parts))

    def _has_callers_part(self, parts: list[object]) -> bool:
        """Such a container must keep its items, and a tuple its identity."""
        held = [part for real in self.outside for part in (real, *(parts_of(real) or {}).values())]
        containers = (part for part in parts if isinstance(part, list | tuple | dict) and part)
        return not {*map(id, held)}.isdisjoint(map(id, containers))

    @functools.cached_property
    def original(self) -> FastCall:
        namespace = self.program.namespace
        run = f"{namespace.quote(_run)}(target, args, kwargs)"
        run = f"{namespace.quote(self.with_numbers)}({run})" if self.with_numbers else run
        body = [f"return {run}"]
        return fast_call.compile_call(namespace, self.program.steps, body, [])

    @functools.cached_property
    def guards(self) -> FastCall:
        return fast_call.compile_call(self.program.namespace, self.program.steps, ["return"], [])

    def _judge(self) -> None:
        if not self.ours:
            return
        ours = min(self.ours)
        if not self.originals:
            if ours < self.least_original:
                self.program.call = self.compiled
            return
        ratio = ours / max(min(self.originals), 1e-9)
        # One slow run of either may be bad luck, as with fresh memory, and the verdict is for good.
        slower = self.ours if ratio > 1 else self.originals
        is_clear = ratio < 1 / _ROUT or (slower[1:] and not 1 / _CLEAR_LEAD <= ratio <= _CLEAR_LEAD)
        may_catch_up = min(self.originals) - self.cold_start < ours <= min(self.originals)
        if may_catch_up and len(self.originals) < _MOST_HEATS_IF_COLD:
            return
        if is_clear or (slower[1:] and len(self.originals) >= _MOST_HEATS):
            self.program.call = self.on_loss(self.original) if ratio > 1 else self.compiled


def _run(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return Invocation(target, args, kwargs).run()


def _items_of(value: object) -> Contents | None:
    """JAX's own walk fails on keys that cannot be sorted, and on a list that holds itself."""
    return parts_of(value) if isinstance(value, list | tuple | dict) else None


def _is_alike_either_way(leaf: object) -> bool:
    """A JAX array may not be ready yet, and a program's numbers have more methods than Python's."""
    is_subclass = isinstance(leaf, int | float) and type(leaf) not in (bool, int, float)
    return isinstance(leaf, _PLAIN_RESULTS) or not (is_subclass or isinstance(leaf, jax.Array))


def _is_a_large_product(equation: Equation) -> bool:
    if equation.primitive is not jax.lax.dot_general_p:
        return False
    _, *sides = sizes = product_sizes(equation)
    return min(sides) >= _THIN and math.prod(sizes) >= _LARGE_PRODUCT


def _equations_run(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        inner = max(map(_equations_run, inner_jaxprs(equation)), default=0)
        if equation.primitive is not loop_p:
            total += inner if equation.primitive.name == "cond" else 1
        else:
            total += inner * _trips_of(Loop.of(equation.invars, equation.params))
    return total


def _trips_of(loop: Loop) -> float:
    """Where the data decides that, the program may win by any margin, unless no trip need win."""
    is_fixed = isinstance(loop.length, int)
    if (loop.may_stop or not is_fixed) and _may_lose_each_trip(loop.body):
        return 1
    return loop.length if is_fixed else math.inf if loop.count is None else _TRIPS_IF_COUNTED


def _may_lose_each_trip(body: Jaxpr) -> bool:
    """It calls the host, or its arrays are so large that Python's own time hardly counts."""
    parts = [*equations(body)]
    calls_host = any(equation.primitive is host_function_p for equation in parts)
    return calls_host or work_of(body, trips_if_unknown=1)[1] > _LARGE_OPERATION * len(parts)
