"""Calling a jitted program on NumPy arrays and Python numbers without losing their 64 bits."""

from collections.abc import Callable, Sequence
from typing import Any

from dy2st.ir import jaxprs, widths
from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import is_eager
from dy2st.ir.jaxprs import ArrayType


def keeping_widths(
    jitted: Callable[..., Any], graph: Graph, types: Sequence[ArrayType]
) -> Callable[..., Any]:
    """`jitted` replays `graph` on inputs of these types. Its 64-bit outputs need no help.

    A value from the host must have its input's dtype, and is weak if it is a Python number.
    """
    is_wide = [widths.is_wide(array_type.dtype) for array_type in types]
    if widths.user_is_wide() or not any(is_wide):
        return jitted

    def marking_each(*inputs: Any) -> Any:
        return jitted(*(_marked(x) if wide else x for x, wide in zip(inputs, is_wide, strict=True)))

    def in_scope(*inputs: Any) -> Any:
        if not is_eager():
            return marking_each(*inputs)
        with widths.wide():
            return jitted(*inputs)

    # The scope is cheaper, but a callback may run on this thread, and would find it still open.
    return marking_each if calls_back(graph) else in_scope


def calls_back(graph: Graph) -> bool:
    has_callback = any("callback" in e.params for e in jaxprs.equations(graph.jaxpr))
    return has_callback or bool(graph.jaxpr.effects)


def _marked(value: Any) -> Any:
    is_weak = type(value) in (int, float, complex)
    return widths.exact(value, widths.type_of(value) if is_weak else None)
