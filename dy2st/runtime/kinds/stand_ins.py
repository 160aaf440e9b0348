"""What holds for every kind of stand-in.

Each answers questions about its type and shape as its eager value would. For any other operation
that it has no rule for, it gives the error that eager mode would, or else is refused.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.objects import probes
from dy2st.staging.trace import Trace
from dy2st.state.provenance import describe
from dy2st.values import operations
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, FreeSize, Scalar

_OF_THE_TYPE = frozenset({"__class__", "dtype", "itemsize", "ndim"})
_OF_THE_SHAPE = frozenset({"shape", "size", "nbytes"})
_QUESTIONS = {
    id(getattr(module, name)): name
    for module in (np, jnp)
    for name in "isscalar ndim iscomplexobj isrealobj iterable result_type shape size".split()
}


def _python_on_example(trace: Trace, operation: Callable[..., Any], *operands: object) -> Any:
    """A stand-in that has a real value is replaced by it, and any other is refused."""
    if error := probes.certain_error(trace, operation, operands, {}):
        raise error
    return operation(*(v.concrete() if isinstance(v, StandIn) else v for v in operands))


@operations.get_attribute.rule(StandIn, Rank.STAND_IN)
def _get_attribute(trace: Trace, value: StandIn, name: str) -> Any:
    member = getattr(probes.example(trace, value), name)
    if name in _OF_THE_TYPE or name in _OF_THE_SHAPE:
        return member
    raise Refusal(
        Reason.NEEDS_VALUE, f"the attribute .{name} of {describe(probes.example(trace, value))}"
    )


@operations.call_with.rule(StandIn | Tracer, Rank.IDENTITY)
def _ask_about(trace: Trace, function: object, args: Args, kwargs: Kwargs) -> Any:
    name = _QUESTIONS.get(id(function))
    if name is None or kwargs or not all(isinstance(a, StandIn | Tracer | type) for a in args):
        return DECLINED
    if name in _OF_THE_SHAPE and not isinstance(args[0], Scalar | Exact | FreeSize):
        has_shape = not args[1:] and hasattr(probes.example(trace, args[0]), name)
        return operations.get_attribute(args[0], name) if has_shape else DECLINED
    examples = probes.example(trace, args)
    with probes.eagerly():
        return operations.call(function, examples, {})


for _operation in (
    operations.set_attribute,
    operations.get_item,
    operations.set_item,
    operations.contains,
    operations.truth,
    operations.length,
    operations.iterate,
):
    _operation.rule(StandIn, Rank.STAND_IN)(
        lambda trace, *operands, operation=_operation: _python_on_example(
            trace, operation, *operands
        )
    )


@operations.call_with.rule(list, Rank.IDENTITY)
def _list_is_no_scalar(trace: Trace, function: object, args: Args, kwargs: Kwargs) -> Any:
    """That needs no look at its items, of which there may be an unknown number."""
    is_asked = _QUESTIONS.get(id(function)) == "isscalar" and len(args) == 1
    return False if is_asked else DECLINED
