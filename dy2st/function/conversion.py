"""`convert`: a function rewritten, but neither compiled nor cached."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from dy2st.errors import ConversionError, Refusal
from dy2st.function.programs import Options, Program
from dy2st.function.static import Static
from dy2st.function.tracing import Invocation, Tracing
from dy2st.ir.jax_compat import runs_now
from dy2st.rewrite.build import cells_of, rebuild, rewritten_code
from dy2st.rewrite.nodes import RUNTIME
from dy2st.rewrite.source import NotRewritable
from dy2st.runtime import hooks
from dy2st.staging.records import FIRST_CAPACITY, TraceOptions
from dy2st.staging.trace import current
from dy2st.state.wrappers import unwrapped
from dy2st.values import operations

F = TypeVar("F", bound=Callable[..., Any])


def convert(fn: F) -> F:
    """The rewritten function alone, with no `jit` or cache, for use under one's own `jax.jit`."""
    if not callable(fn):
        raise TypeError(
            f"convert needs a function, but the given {type(fn).__name__} is not callable"
        )
    target = unwrapped(fn)
    rewritten = _rewritten(target)
    bound = fn._cache.options.max_list_length if isinstance(fn, Static) else None

    @functools.wraps(target, updated=("__dict__",) if inspect.isfunction(target) else ())
    def converted(*args: Any, **kwargs: Any) -> Any:
        if current():
            return operations.call(target, args, kwargs)
        if runs_now():
            return rewritten(*args, **kwargs)
        try:
            options = TraceOptions(capacity=bound or FIRST_CAPACITY)
            tracing = Tracing(Invocation(target, args, kwargs), options)
            program = Program(
                tracing, Options(full_graph=True, max_list_length=bound), compiled=False
            )
        except Refusal as refusal:
            raise ConversionError(f"{converted.__name__}: {refusal}") from None
        return program.call(target, args, kwargs)

    return converted  # type: ignore[return-value]


def _rewritten(target: Any) -> Any:
    if type(target) is MethodType:
        return MethodType(_rewritten(target.__func__), target.__self__)
    if type(target) is not FunctionType:
        return target
    try:
        code = rewritten_code(target.__code__, target.__globals__)
    except NotRewritable:
        return target
    return rebuild(target, code, {RUNTIME: CellType(hooks)} | cells_of(target))
