"""NumPy code on traced data.

NumPy itself is run on made-up data of the same shapes. That gives its errors, the type and dtype of
its result, and whether the result is a view. Only the values come from `jax.numpy`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer, cast
from dy2st.runtime.foreign import library
from dy2st.runtime.foreign.handover import Handover
from dy2st.runtime.kinds import numpy_functions
from dy2st.runtime.objects import probes, tracking
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip
from dy2st.state.adapters import adapter_for
from dy2st.state.call_values import Pin
from dy2st.state.provenance import describe
from dy2st.values import operations, scalars
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer, NumpyView, view_data
from dy2st.values.operations import Rank
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, FreeSize, NumpyScalar, as_number

NARROWED = (
    "NumPy code that computes in 64 bits is compiled with JAX's 32, so results are less precise or "
    "may overflow; use 32-bit arrays, or set jax_enable_x64"
)


def leaves_of(trace: Trace, value: Any) -> list[Any]:
    value = force(value)
    if not isinstance(value, list | tuple | dict | slice):
        return [value]
    adapter = adapter_for(tracking.opened(trace, value))
    parts = adapter.read(value).values() if adapter else ()
    return [leaf for part in parts for leaf in leaves_of(trace, part)]


def is_traced_value(trace: Trace, value: Any) -> bool:
    if isinstance(value, NumpyView):
        return any(
            is_traced_value(trace, leaf) for leaf in leaves_of(trace, (value.base, value.indices))
        )
    if isinstance(value, NumpyArray):
        trace.journal.check(value)
        return isinstance(value.data, Tracer)
    return isinstance(value, Tracer | StandIn)


def data_of(value: Any) -> Any:
    """`value` with arrays in place of its stand-ins."""
    value = force(value)
    if isinstance(value, NumpyArray):
        return value.data
    if isinstance(value, list | tuple | dict | slice) and (adapter := adapter_for(value)):
        parts = {key: data_of(part) for key, part in adapter.read(value).items()}
        return adapter.create(adapter.layout(value), parts)
    if isinstance(value, type | np.dtype) and value in (np.float64, np.int64, np.complex128):
        return jax.dtypes.canonicalize_dtype(value)
    return value.size if isinstance(value, FreeSize) else scalars.staged(value)


@view_data.rule(NumpyView, Rank.NUMPY)
def _view_data(trace: Trace, view: NumpyView) -> Any:
    trace.journal.check(view.base)
    base, indices = view.base.data, data_of(view.indices)
    is_traced = any(is_traced_value(trace, leaf) for leaf in leaves_of(trace, view.indices))
    return view.select(jnp.asarray(base) if is_traced else base, *indices)


def call(
    trace: Trace,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    staged: Callable[..., Any] | None = None,
) -> Any:
    """Call a NumPy or SciPy function, for which `staged` can stand in."""
    if function is np.errstate and not {*kwargs.values()} <= {"ignore", "warn"}:
        raise Refusal(Reason.UNSUPPORTED, "acting on NumPy's floating-point errors")
    leaves = leaves_of(trace, (args, kwargs))
    if (out := kwargs.get("out")) is not None and isinstance(out, NumpyArray):
        rest = {name: value for name, value in kwargs.items() if name != "out"}
        if "where" not in rest:
            operations.set_item(out, ..., call(trace, function, args, rest, staged))
            return out
    is_traced = any(is_traced_value(trace, leaf) for leaf in leaves)
    if all(type(leaf) is FreeSize for leaf in leaves if isinstance(leaf, StandIn | Tracer)):
        is_traced = False  # NumPy can add and multiply sizes as objects.
    staged = staged or numpy_functions.counterpart(function, kwargs)
    if function is np.datetime64 and any(type(a) is str and a in ("now", "today") for a in args):
        raise Refusal(Reason.IMPURE_CALL, describe(function))
    # This refuses an operand whose contents cannot be tracked, such as a sparse matrix.
    Handover(trace, numeric=True).give(tuple(v for v in leaves if id(v) in trace.shadows.atoms))
    if any(adapter_for(leaf) and not isinstance(leaf, StandIn) for leaf in leaves) or (
        not any(isinstance(leaf, NumpyArray) for leaf in leaves) and not is_traced
    ):
        return library.call_library(trace, function, args, kwargs)
    if is_traced and not staged:
        for leaf in leaves:
            if isinstance(leaf, Exact):
                leaf.concrete()
        if any(is_traced_value(trace, leaf) and not isinstance(leaf, Exact) for leaf in leaves):
            raise Refusal(Reason.NEEDS_VALUE, describe(function))
        is_traced = False
    made: dict[int, Any] = {}
    probe_args, probe_kwargs = probes.example(trace, (args, kwargs), 1, made)
    try:
        with probes.eagerly(), warnings.catch_warnings(action="ignore"):
            expected = function(*probe_args, **probe_kwargs)
    except Exception as error:
        trace.errors.from_libraries[id(error)] = error
        if is_traced and not probes.certain_error(trace, function, args, kwargs):
            give_up(function, leaves)
        raise
    arrays = [leaf for leaf in leaves if isinstance(leaf, NumpyArray)]
    if not is_traced:
        for array in arrays:
            if not np.array_equal(made[id(array)], array.data, equal_nan=True):
                write(trace, array, made[id(array)].copy())
        return take_in(trace, function, args, kwargs, expected, None, made)
    assert staged
    values = stage(trace, function, staged, args, kwargs, expected, leaves)
    return take_in(trace, function, args, kwargs, expected, values, made)


def give_up(function: Any, leaves: list[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, ExactPerTrip):
            leaf.concrete()
    raise Refusal(Reason.NEEDS_VALUE, "indexing" if function is subscript else describe(function))


def stage(
    trace: Trace,
    function: Any,
    staged: Any,
    args: Any,
    kwargs: Any,
    expected: Any,
    leaves: list[Any],
) -> Any:
    trace.budget.operations += 1
    operands, options = list(data_of(args)), data_of(kwargs)
    is_elementwise = type(function) is np.ufunc or staged is function
    if (
        is_elementwise
        and isinstance(expected, np.ndarray | np.generic)
        and function is not subscript
    ):
        if expected.dtype.kind == "f":  # JAX would compute `int32 * float16` in 16 bits.
            dtype = jax.dtypes.canonicalize_dtype(expected.dtype)
            operands = [jnp.asarray(v) if isinstance(v, list | tuple) else v for v in operands]
            operands = [
                v.astype(dtype) if getattr(v, "dtype", dtype).kind in "biu" else v for v in operands
            ]
    if (
        staged is not function
        and type(function) is np.ufunc
        or getattr(staged, "__module__", "").startswith("jax")
    ):
        keeps_lists = function.__name__ in (
            "stack",
            "concatenate",
            "vstack",
            "hstack",
            "dstack",
            "column_stack",
            "block",
            "multi_dot",
        )
        if operands and isinstance(operands[0], list) and not keeps_lists:
            operands[0] = jnp.asarray(operands[0])
    try:
        return numpy_functions.mended(function, staged(*operands, **options), operands)
    except Exception:
        symbols = [leaf for leaf in leaves if isinstance(leaf, Exact)]
        if labels := {name for symbol in symbols for name in getattr(symbol, "labels", ())}:
            raise Pin(labels) from None
        give_up(function, leaves)


def take_in(
    trace: Trace,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    expected: Any,
    values: Any,
    made: dict[int, Any],
) -> Any:
    """The stand-in for a result like `expected`, holding `values` if those are traced."""
    if isinstance(expected, list | tuple) and any(
        isinstance(e, np.ndarray | np.generic) for e in expected
    ):
        parts = [None] * len(expected) if values is None else values
        taken = [
            take_in(trace, functools.partial(_part, function, i), args, kwargs, e, v, made)
            for i, (e, v) in enumerate(zip(expected, parts, strict=True))
        ]
        return tracking.new(taken) if type(expected) is list else _tuple_like(expected, taken)
    for position, arg in enumerate(args) if isinstance(expected, np.ndarray) else ():
        if isinstance(arg, NumpyArray) and expected is made[id(arg)]:
            return arg
        if isinstance(arg, NumpyArray) and np.may_share_memory(expected, made[id(arg)]):
            if position or expected.dtype != arg.dtype:
                raise Refusal(Reason.UNSUPPORTED, f"the view that {describe(function)} makes")
            return NumpyView(arg, _selector(function, kwargs), args[1:], arg.dtype)
    if values is None or not isinstance(values, jax.Array):
        return tracking.adopt(trace, expected if values is None else values)
    if isinstance(expected, jax.Array):
        return values
    if not isinstance(expected, np.ndarray | np.generic):
        return as_number(values, type(expected))
    if all(type(size) is int for size in values.shape) and values.shape != expected.shape:
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    data = _narrowed(trace, values, expected.dtype, getattr(function, "__name__", ""))
    if isinstance(expected, np.ndarray):
        return tracking.new(NumpyBuffer(data, expected.dtype))
    return NumpyScalar(data, expected.dtype)


def _tuple_like(example: Any, items: list[Any]) -> Any:
    return tuple.__new__(type(example), items)


def _narrowed(trace: Trace, values: Any, dtype: Any, name: str = "") -> Any:
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    if narrow != dtype and not name.startswith(("arg", "count", "search")):
        trace.notes.warnings[NARROWED] = None
    return cast(values, narrow, weak=False)


def _part(function: Any, index: int, /, *args: Any, **kwargs: Any) -> Any:
    return _on_any_array(function, kwargs)(*args)[index]


def _on_any_array(function: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    def apply(array: Any, *rest: Any) -> Any:
        staged = (
            None if isinstance(array, np.ndarray) else numpy_functions.counterpart(function, kwargs)
        )
        return (staged or function)(array, *rest, **kwargs)

    return apply


def _selector(function: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    return function if function is subscript else _on_any_array(function, kwargs)


def subscript(array: Any, index: Any) -> Any:
    return array[index]


def write(trace: Trace, array: NumpyArray, data: Any) -> None:
    """Replace all of an array's data, and for a view, that part of its base."""
    if isinstance(array, NumpyView):
        base = array.base.data
        if array.select is subscript:
            write(trace, array.base, assigned(base, data_of(array.indices[0]), data))
            return
        positions = array.select(np.arange(base.size).reshape(base.shape), *array.indices)
        write(trace, array.base, assigned(base.ravel(), positions, data).reshape(base.shape))
        return
    assert isinstance(array, NumpyBuffer)
    if not array.writable:
        raise ValueError("assignment destination is read-only")
    trace.journal.before_write(array)
    trace.budget.operations += isinstance(data, Tracer)
    array.data = _narrowed(trace, data, array.dtype) if isinstance(data, Tracer) else data


def assigned(data: Any, index: Any, value: Any) -> Any:
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((data, index, value))):
        data = data.copy("K")
        data[index] = value
        return data
    data = jnp.asarray(data)
    value = jnp.asarray(value).astype(data.dtype)
    if isinstance(index, Tracer) and index.dtype == bool:
        if value.size != 1 and value.ndim > data.ndim - index.ndim:
            raise Refusal(Reason.NEEDS_VALUE, "assigning several values through a mask")
        return jnp.where(index.reshape(index.shape + (1,) * (data.ndim - index.ndim)), value, data)
    target = jax.eval_shape(lambda: data[index])
    return data.at[index].set(value.reshape(value.shape[max(0, value.ndim - target.ndim) :]))
