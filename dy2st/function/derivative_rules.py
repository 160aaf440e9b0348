"""The rules of `jax.custom_vjp` and `custom_jvp`, which JAX may call long after the trace."""

import functools
from types import FunctionType
from typing import Any

import jax

from dy2st.function.conversion import convert
from dy2st.rewrite.build import cells_of
from dy2st.rewrite.source import nested_code
from dy2st.runtime.foreign.calls import call_foreign
from dy2st.runtime.foreign.handover import Handover, Holder
from dy2st.runtime.objects import variables
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.operations import Args, Kwargs, Rank, active


@operations.call.rule((jax.custom_vjp, jax.custom_jvp), Rank.ARRAY)
def _call(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return call_foreign(trace, _with_standalone_rules(trace, function), args, kwargs)


def _with_standalone_rules(trace: Trace, function: Any) -> Any:
    """A copy whose rules each make a trace of their own when they are called."""
    if not (adapter := adapter_for(function)):  # A library's own, such as `jax.nn.relu`.
        return function
    contents = {key: force(value) for key, value in adapter.read(function).items()}
    for key, rule in contents.items():
        if key.name in ("fwd", "bwd", "jvp") and type(rule) is FunctionType and adapter_for(rule):
            origin = trace.shadows.origins.get(id(rule))
            _guard_what_it_names(trace, rule)
            contents[key] = _standalone(origin.real if origin else rule)
    copy = adapter.create(adapter.layout(function), contents)
    trace.journal.register(copy)
    return copy


def _standalone(rule: Any) -> Any:
    @functools.wraps(rule, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        reset = active.set(None)
        try:
            return convert(rule)(*args, **kwargs)
        finally:
            active.reset(reset)

    return run


def _guard_what_it_names(trace: Trace, rule: FunctionType) -> None:
    """JAX keeps what a rule computed, so all outside values that it may read must stay the same."""
    names = {name for code in nested_code(rule.__code__) for name in code.co_names}
    values = [
        variables.get_global(rule.__globals__, n) for n in sorted(names & {*rule.__globals__})
    ]
    cells = [cell for cell in cells_of(rule).values() if trace.journal.birth(cell) == 0]
    known = set(trace.shadows.inputs)
    handover = Handover(trace, numeric=False)
    handover.give((values, cells), Holder.LIBRARY_OBJECT)
    handover.take_back()
    for symbol in handover.symbols:
        symbol.concrete()
    for source, entry in trace.shadows.inputs.items():
        if source not in known or id(entry.tracer) in handover.tracers:
            trace.shadows.reads.guard_identity(source, entry.real)
