"""Harmless questions to the outside world, which every call asks again before it runs."""

from collections.abc import Callable
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import calling
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.objects import probes
from dy2st.runtime.objects.direct import with_keywords
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe
from dy2st.values.lazy import force
from dy2st.values.operations import Args, Kwargs
from dy2st.values.plain import PLAIN
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, is_exact


def query(
    trace: Trace, function: Callable[..., Any], args: Args, kwargs: Kwargs | None = None
) -> Any:
    """`function(*args)`, as an outside value. Its operands must exist before the program runs."""
    shadows = trace.shadows
    reals, operands = [], []
    kwargs = kwargs or {}
    for value in (function, *args, *kwargs.values()):
        operand = value = value.concrete() if isinstance(value := force(value), Exact) else value
        if origin := shadows.origins.get(id(value)):
            value, operand = origin.real, origin.source
        elif id(value) in shadows.atoms:
            operand = shadows.atoms[id(value)][1]
        elif is_made_by_the_trace(value):
            raise Refusal(Reason.IMPURE_CALL, describe(function))
        reals.append(value)
        operands.append(operand)
    if kwargs:
        reals[:1] = with_keywords, reals[0], tuple(kwargs)
        operands[:1] = with_keywords, operands[0], tuple(kwargs)
    with probes.eagerly():
        answer = reals[0](*reals[1:])
    known = shadows.atoms.get(id(args[0])) if args else None
    label = f"{known[1].label}.{args[1]}" if known and function is getattr else describe(function)
    return shadows.of(answer, shadows.reads.define(calling(*operands), label))


def real_of(trace: Trace, value: object) -> object:
    """The outside value that it stands for, if any."""
    value = value.concrete() if isinstance(value := force(value), Exact) else value
    origin = trace.shadows.origins.get(id(value)) or trace.shadows.records.get(id(value))
    return origin.real if origin else value


def is_made_by_the_trace(value: object) -> bool:
    is_traced = adapter_for(value) or isinstance(value, Tracer | StandIn)
    return bool(is_traced) and not (is_exact(value) or callable(value) or _is_nest(value))


def _is_nest(value: object) -> bool:
    """Whether it is plain values in tuples, as the keys of a cache often are."""
    return all(map(_is_nest, value)) if type(value) is tuple else type(value) in PLAIN
