"""Tracing a loop's first trip on trial, to learn whether it is worth unrolling. It is undone."""

from collections.abc import Collection
from types import CellType

from dy2st.errors import Refusal
from dy2st.ir import jaxprs
from dy2st.ir.jax_compat import Tracer
from dy2st.staging.array_types import scalar_type_of, type_of
from dy2st.staging.exits import NORMAL, Block, Exit, Raised
from dy2st.staging.loop_variables import Variables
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


def is_staged_from_the_start(trace: Trace, trip: Block, variables: Variables) -> bool:
    """Whether an array ends a `while` that Python enters, and its first trip is like the others.

    `trip` gives the condition after it as the value of a `NORMAL` jump.
    """
    tried = _on_trial(trace, trip, variables.scratch & variables.dead)
    ways = [exit for exit in tried.exits if not isinstance(exit.kind, Raised)] if tried else []
    ends = [exit for exit in ways if exit.kind is NORMAL]
    if len(ends) != 1 or ends[0].value is False or any(exit.axis for exit in ways):
        return False
    if len(ways) == 1 and not isinstance(ends[0].value, Tracer):
        return False
    end, cells = ends[0], variables.cells
    counters = {id(cells[name]) for name in variables.sums if name in cells}
    for identity, (obj, before) in end.region.start.saved.items():
        after = trace.journal.read(obj, end.state)
        if identity in counters and type(before.get(VALUE)) is type(after.get(VALUE)) is int:
            continue
        is_new = type(obj) is CellType and before.get(VALUE) is UNBOUND
        if not (is_new or identity in variables.scratch or _are_alike(trace, end, before, after)):
            return False
    return True


def _are_alike(trace: Trace, end: Exit, before: Contents, after: Contents, depth: int = 0) -> bool:
    """Whether the parts differ only in the values of arrays, which any loop would carry."""

    def is_alike(old: object, new: object) -> bool:
        if same(old, new):
            return True
        old, new = force(old), force(new)
        if isinstance(new, Tracer | Scalar):
            types = [(type_of(x), _eager_type(x)) for x in (old, new)]
            return types[0] == types[1]
        if type(old) is not type(new) or depth > _DEEPEST or not adapter_for(new):
            return False
        parts = trace.journal.read(old), trace.journal.read(new, end.state)
        return _are_alike(trace, end, *parts, depth + 1)

    return before.keys() == after.keys() and all(is_alike(before[k], after[k]) for k in before)


def _eager_type(value: object) -> object:
    kind = scalar_type_of(value)
    return kind and kind.eager_type


def kernels_of(jaxpr: jaxprs.Jaxpr) -> int:
    return sum(_KERNELS.get(equation.primitive.name, 0) for equation in jaxprs.equations(jaxpr))
