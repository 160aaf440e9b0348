"""Tracing a loop's first trip on trial, to learn whether it is worth unrolling. It is undone."""

import enum
from collections.abc import Collection
from types import CellType

from dy2st.errors import Refusal
from dy2st.ir import jaxprs
from dy2st.ir.jax_compat import Tracer
from dy2st.staging.array_types import scalar_type_of, type_of
from dy2st.staging.exits import NORMAL, Block, Exit, Raised
from dy2st.staging.loop_variables import Variables
from dy2st.staging.plans import Forced
from dy2st.staging.records import Hints
from dy2st.staging.regions import Traced, trace_region
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import VALUE
from dy2st.values.lazy import force, same
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import Contents
from dy2st.values.scalars import Scalar

_LOOP, _DEEPEST = 4, 6
_KERNELS = {
    **dict.fromkeys(("dy2st_loop", "scan", "while"), _LOOP),
    **dict.fromkeys(
        """argmax argmin conv_general_dilated cumsum dot_general reduce_max reduce_min reduce_sum
        sort""".split(),
        1,
    ),
}
"""XLA fuses arithmetic, but compiles each of these by itself, with what leads up to it."""


def kernels_in(trace: Trace, trip: Block, dead: Collection[int]) -> int:
    """About how many kernels the trip makes, or 0 if it cannot be tried."""
    tried = _on_trial(trace, trip, dead)
    return kernels_of(tried.graph.jaxpr) if tried and tried.graph else 0


def _on_trial(trace: Trace, trip: Block, dead: Collection[int]) -> Traced | None:
    before, trace.hints = (trace.hints, trace.budget.operations), Hints()
    try:
        return trace_region(trace, trip, dead=dead)
    except Refusal:
        return None
    finally:
        trace.hints, trace.budget.operations = before


class Ending(enum.Enum):
    """What ends a `while` whose first trip is like the others."""

    AN_ARRAY = enum.auto()
    COUNTERS = enum.auto()


def ending_of(trace: Trace, trip: Block, variables: Variables) -> Ending | None:
    """For a `while` that Python enters. None if its first trip is best unrolled.

    `trip` gives the condition after it as the value of a `NORMAL` jump.
    """
    tried = _on_trial(trace, trip, variables.scratch & variables.dead)
    ways = [exit for exit in tried.exits if not isinstance(exit.kind, Raised)] if tried else []
    ends = [exit for exit in ways if exit.kind is NORMAL]
    if len(ends) != 1 or ends[0].value is False or any(exit.axis for exit in ways):
        return None
    end, cells = ends[0], variables.cells
    is_counted = len(ways) == 1 and not isinstance(end.value, Tracer)
    sums = {id(cells[name]) for name in variables.sums if name in cells}
    for identity, (obj, before) in end.region.start.saved.items():
        is_new = type(obj) is CellType and before.get(VALUE) is UNBOUND
        if is_new or identity in variables.scratch or (is_counted and type(obj) is list):
            continue
        counts = (int, float) if is_counted else (int,) if identity in sums else ()
        if not _are_alike(trace, end, counts, before, trace.journal.read(obj, end.state)):
            return None
    return Ending.COUNTERS if is_counted else Ending.AN_ARRAY


def _are_alike(
    trace: Trace,
    end: Exit,
    counts: Collection[type],
    before: Contents,
    after: Contents,
    depth: int = 0,
) -> bool:
    """Whether the parts differ only in the values of arrays, and of numbers of these types."""

    def is_alike(old: object, new: object) -> bool:
        if same(old, new):
            return True
        old, new = force(old), force(new)
        if isinstance(new, Tracer | Scalar | Forced):
            return (type_of(old), _eager_type(old)) == (type_of(new), _eager_type(new))
        if type(old) is not type(new) or depth > _DEEPEST or not adapter_for(new):
            return type(old) is type(new) and type(new) in counts
        parts = trace.journal.read(old), trace.journal.read(new, end.state)
        return _are_alike(trace, end, (), *parts, depth + 1)

    return before.keys() == after.keys() and all(is_alike(before[k], after[k]) for k in before)


def _eager_type(value: object) -> object:
    kind = scalar_type_of(value)
    return kind and kind.eager_type


def kernels_of(jaxpr: jaxprs.Jaxpr) -> int:
    return sum(_KERNELS.get(equation.primitive.name, 0) for equation in jaxprs.equations(jaxpr))
