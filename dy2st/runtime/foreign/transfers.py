"""`jax.device_get`, which gives NumPy's arrays in eager mode but would hand a tracer back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dy2st.ir.arrays import has_kind
from dy2st.ir.jax_compat import Tracer, is_eager, owner_of
from dy2st.runtime.objects.direct import Direct
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.operations import DECLINED
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import NumpyScalar


def handler_for(function: Any) -> Callable[..., Any] | None:
    return _device_get if function is jax.device_get else None


def _device_get(trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    trees = [*args, *kwargs.values()]
    if len(trees) != 1 or not kwargs.keys() <= {"x"}:
        return DECLINED
    is_direct = trace.options.is_for_saving
    is_direct = is_direct or trace.is_direct("the transformations around the call", is_eager)
    return operations.call(jax.tree.map, (Direct(_on_host, trace, is_direct), *trees), {})


def _on_host(trace: Trace, is_direct: bool, leaf: Any) -> Any:
    """A tracer that eager mode has too stays as it is."""
    is_value = isinstance(leaf, Tracer) and is_direct and trace.is_open(owner_of(leaf))
    if (is_value and has_kind(leaf, "biufcV")) or isinstance(leaf, NumpyScalar):
        return operations.call(np.asarray, (leaf,), {})
    return leaf if isinstance(leaf, StandIn) else jax.device_get(leaf)
