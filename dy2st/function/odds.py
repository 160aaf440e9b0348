"""What a trace tells of whether the original function might be faster than its program."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from dy2st.ir.jaxprs import Equation, Jaxpr, equations, inner_jaxprs, product_sizes, size_of
from dy2st.ir.placement import work_of
from dy2st.ir.primitives.host_function import host_function_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.staging.trace import Trace

_SECONDS_PER_NUMBER, _SECONDS_PER_ARRAY = 5e-9, 1e-7
"""Less than the Python behind an equation takes, on numbers and on arrays."""
_SECONDS_PER_BYTE, _NOTICED = 1e-10, 1e-3
_COLD_SECONDS_PER_BYTE = 4e-9
_TRIPS_IF_COUNTED, _LARGE_OPERATION = 16, 2**10
_THIN, _LARGE_PRODUCT = 64, 2**26
_FEW_JAX_OPERATIONS, _MANY_READS = 3, 200


@dataclass(frozen=True)
class Odds:
    """What is known of the original before it has run."""

    least_seconds: float
    """The original takes longer than this."""
    cold_seconds: float
    """What its first runs may lose to memory that comes fresh from the system."""
    original_goes_first: bool
    takes_numpy: bool
    is_mostly_jax: bool
    """Then the original would dispatch each operation, and at first compile each too."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, trace: Trace) -> "Odds | None":
        """None if the program is sure enough to win."""
        notes, inputs = trace.notes, [entry.real for entry in trace.shadows.inputs.values()]
        has_host_work = notes.stages_numpy or len(trace.shadows.reads.steps) >= _MANY_READS
        is_mostly_jax = notes.jax_operations > (_FEW_JAX_OPERATIONS if has_host_work else 0)
        if is_mostly_jax and any(isinstance(real, jax.Array) for real in inputs):
            return None
        sizes = [real.nbytes for real in inputs if type(real) is np.ndarray]
        least = _least_seconds(jaxpr)
        if notes.imitates_python:
            least = min(least, len(jaxpr.eqns) * _SECONDS_PER_NUMBER)
        least += trace.budget.python_trips * _SECONDS_PER_NUMBER
        is_long_to_copy = sum(sizes) * _SECONDS_PER_BYTE > max(least, _NOTICED)
        # After a large product, BLAS's threads spin and halve the program's speed.
        goes_first = is_long_to_copy and not any(map(_is_a_large_product, equations(jaxpr)))
        cold = sum(sizes) * _COLD_SECONDS_PER_BYTE
        return cls(least, cold, goes_first, bool(sizes), is_mostly_jax)


def _is_a_large_product(equation: Equation) -> bool:
    if equation.primitive is not jax.lax.dot_general_p:
        return False
    _, *sides = sizes = product_sizes(equation)
    return min(sides) >= _THIN and math.prod(sizes) >= _LARGE_PRODUCT


def _least_seconds(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        inner = max(map(_least_seconds, inner_jaxprs(equation)), default=0)
        if equation.primitive is loop_p:
            total += inner and inner * _trips_of(Loop.of(equation.invars, equation.params))
        elif equation.primitive.name == "cond":
            total += inner
        else:
            is_on_arrays = any(size_of(var) > 1 for var in equation.outvars)
            total += _SECONDS_PER_ARRAY if is_on_arrays else _SECONDS_PER_NUMBER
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
