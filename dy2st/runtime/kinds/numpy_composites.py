"""NumPy functions that are written here in terms of others, because they are not one computation.

They call back, iterate, give views of several operands, or give a dtype that the data decides.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dy2st.errors import Reason, Refusal
from dy2st.runtime.kinds import numpy_calls
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.statements.loops import for_
from dy2st.staging.branches import branch_value, split
from dy2st.staging.promotions import need_eager_type
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import StandIn

Composite = Callable[..., Any]
_COMPOSITES: dict[int, Composite] = {}
_VECTORIZE_SETTINGS = ("otypes", "excluded", "signature", "cache")


def _composite(*functions: object) -> Callable[[Composite], Composite]:
    """It is given the trace and the function, and then NumPy's arguments."""

    def register(composite: Composite) -> Composite:
        _COMPOSITES.update(dict.fromkeys(map(id, functions), composite))
        return composite

    return register


@operations.call_with.rule(object, Rank.NUMPY + 2)
def _call(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    composite = _COMPOSITES.get(id(function))
    return composite(trace, function, *args, **kwargs) if composite else DECLINED


def _do(function: object, *args: object, **kwargs: object) -> Any:
    return operations.call(function, args, kwargs)


@_composite(np.result_type, np.common_type, np.iscomplexobj, np.isrealobj, np.isfortran)
def _about_types(trace: Trace, function: Composite, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = probes.example(trace, (args, kwargs), 0)
    with probes.eagerly():
        return function(*args, **kwargs)


@_composite(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def _for_each_array(trace: Trace, function: Composite, /, *arrays: Any) -> Any:
    return tuple(_do(function, array) for array in arrays) if arrays[1:] else DECLINED


@_composite(np.broadcast_arrays)
def _broadcast_arrays(trace: Trace, _: object, /, *values: Any, subok: bool = False) -> Any:
    arrays = [_do(np.asanyarray if subok else np.asarray, value) for value in values]
    shapes = [operations.get_attribute(array, "shape") for array in arrays]
    shape = _do(np.broadcast_shapes, *shapes)

    def stretched(array: Any) -> Any:
        view = _do(np.broadcast_to, array, shape)  # Unlike NumPy's own result, it is read-only.
        trace.journal.unwritable[id(view)] = view, "a result of numpy.broadcast_arrays()"
        return view

    return tuple(a if own == shape else stretched(a) for a, own in zip(arrays, shapes, strict=True))


@_composite(np.ix_)
def _open_mesh(trace: Trace, _: object, /, *values: Any) -> Any:
    arrays = [_do(np.asarray, value) for value in values]
    if not all(array.ndim == 1 and array.dtype.kind in "iu" for array in arrays):
        return DECLINED
    shapes = 1 - 2 * np.eye(len(arrays), dtype=int)
    return tuple(map(_do, itertools.repeat(np.reshape), arrays, map(tuple, shapes.tolist())))


@_composite(np.ndindex)
def _ndindex(trace: Trace, _: object, /, *shape: Any) -> Any:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    if not all(type(size) is int and size >= 0 for size in sizes):
        return DECLINED
    return _do(itertools.product, *map(range, sizes))


@_composite(np.ndenumerate)
def _ndenumerate(trace: Trace, _: object, /, arr: Any) -> Iterator[Any]:
    array = _do(np.asarray, arr)
    places = itertools.product(*map(range, array.shape))
    items: Iterator[Any] = tracking.new((p, operations.get_item(array, p)) for p in places)
    return items


@_composite(np.fromiter)
def _fromiter(trace: Trace, _: object, /, iter: Any, dtype: Any, count: Any = -1) -> Any:
    if type(count) is not int or count >= 0 or np.dtype(dtype).kind not in "biufc":
        return DECLINED
    array = _do(np.array, _do(list, iter), dtype)
    if array.ndim != 1:
        raise ValueError("setting an array element with a sequence.")
    return array


@_composite(np.fromfunction)
def _fromfunction(
    trace: Trace, _: object, /, function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    return _do(function, *operations.iterate(_do(np.indices, shape, dtype)), **kwargs)


@_composite(np.apply_along_axis)
def _apply_along_axis(
    trace: Trace, _: object, /, func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    array = _do(np.asanyarray, arr)
    if type(axis) is not int or array.ndim != 2 or not -2 <= axis < 2 or 0 in array.shape:
        return DECLINED
    rows = _do(np.moveaxis, array, axis, -1)
    first = _do(np.asarray, _do(func1d, operations.get_item(rows, 0), *args, **kwargs))
    results = _do(np.zeros, (rows.shape[0], *first.shape), first.dtype)
    operations.set_item(results, 0, first)

    def one_row(index: object) -> None:
        value = _do(func1d, operations.get_item(rows, index), *args, **kwargs)
        operations.set_item(results, index, _do(np.asarray, value))

    for_(range(1, rows.shape[0]), one_row)
    return results if axis % 2 else _do(np.moveaxis, results, 0, -1)


@operations.call.rule(np.vectorize, Rank.NUMPY)
def _vectorized(trace: Trace, vectorized: np.vectorize, args: Args, kwargs: Kwargs) -> Any:
    """NumPy calls the function once more for the first item, to find the result's dtype."""
    settings = [operations.get_attribute(vectorized, name) for name in _VECTORIZE_SETTINGS]
    if kwargs or not args or any(operations.truth(setting) for setting in settings):
        return DECLINED
    arrays = operations.iterate(_do(np.broadcast_arrays, *args))
    shape = _do(np.broadcast_shapes, *(_do(np.shape, arg) for arg in args))
    columns, function = (
        [_do(np.ravel, a) for a in arrays],
        operations.get_attribute(vectorized, "pyfunc"),
    )
    if not (count := len(columns[0])):
        return DECLINED

    def with_dtype_of(first: object) -> Any:
        example = _do(np.asarray, first)
        if not isinstance(example, NumpyArray) or example.ndim:
            raise Refusal(Reason.UNSUPPORTED, "a vectorized function that gives no single number")
        if not need_eager_type(trace, first, lambda kind: np.dtype(kind) != example.dtype):
            raise Refusal(Reason.NEEDS_VALUE, "the dtype of a vectorized function's result")
        results = _do(np.zeros, count, example.dtype)

        def one_item(index: object) -> None:
            items = [operations.get_item(column, index) for column in columns]
            numbers = [_do(operations.get_attribute(item, "item")) for item in items]
            operations.set_item(results, index, _do(function, *numbers))

        for_(range(count), one_item)
        return _do(np.reshape, results, shape)

    first = _do(function, *(operations.get_item(column, 0) for column in columns))
    return split(trace, first, with_dtype_of) if type(first) is Choice else with_dtype_of(first)


@functools.wraps(np.linalg.eigvals, updated=())
def _complex_eigenvalues(matrix: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    values = np.linalg.eigvals(matrix)
    return (values.astype(np.result_type(values, 1j)),)


@functools.wraps(np.linalg.eig, updated=())
def _complex_eigenpairs(matrix: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    return tuple(part.astype(np.result_type(part, 1j)) for part in np.linalg.eig(matrix))


@_composite(np.linalg.eig, np.linalg.eigvals)
def _eigenvalues(trace: Trace, function: Composite, /, a: Any) -> Any:
    """A real matrix's are real numbers if all of them can be."""
    matrix = _do(np.asarray, a)
    is_always_complex = np.linalg.eigvals(np.eye(1, dtype=matrix.dtype)).dtype.kind == "c"
    if isinstance(matrix.data, np.ndarray) or is_always_complex:
        return DECLINED
    has_vectors = function is np.linalg.eig
    compute = _complex_eigenpairs if has_vectors else _complex_eigenvalues
    parts = numpy_calls.call(trace, compute, (matrix,), {})

    def result(arrays: Any) -> Any:
        return type(np.linalg.eig(np.eye(1)))(*arrays) if has_vectors else arrays[0]

    is_complex = operations.truth(_do(np.any, _do(np.imag, parts[0])))
    real = [_do(np.copy, _do(np.real, part)) for part in parts]
    return branch_value(trace, is_complex, lambda: result(parts), lambda: result(real))


class Flat(StandIn):
    """An array's `flat`, as long as it is only indexed, measured, or gone through once."""

    def __init__(self, array: NumpyArray) -> None:
        self.array, self.is_used_up = array, False

    @property
    def eager_type(self) -> type:
        return np.flatiter

    def concrete(self) -> Any:
        raise Refusal(Reason.UNSUPPORTED, "this use of a NumPy array's .flat")

    def items(self, index: object = 0) -> Any:
        """A copy of them, in a row."""
        if self.is_used_up or isinstance(index, tuple | bool | None):
            self.concrete()
        return _do(np.ndarray.flatten, self.array)


@operations.get_attribute.rule(NumpyArray, Rank.NUMPY + 1)
def _flat(trace: Trace, array: NumpyArray, name: str) -> Any:
    return Flat(array) if name == "flat" else DECLINED


@operations.get_item.rule(Flat, Rank.NUMPY + 1)
def _get_flat(trace: Trace, flat: object, index: object) -> Any:
    return operations.get_item(flat.items(index), index) if isinstance(flat, Flat) else DECLINED


@operations.set_item.rule(Flat, Rank.NUMPY + 1)
def _set_flat(trace: Trace, flat: object, index: object, value: object) -> Any:
    if not isinstance(flat, Flat):
        return DECLINED
    items = flat.items(index)
    try:
        operations.set_item(items, index, value)
    except ValueError:  # `flat` would repeat or cut values of another length.
        flat.concrete()
    return operations.set_item(flat.array, ..., _do(np.reshape, items, flat.array.shape))


@operations.length.rule(Flat, Rank.NUMPY)
def _length(trace: Trace, flat: Flat) -> Any:
    return flat.array.size


@operations.iterate.rule(Flat, Rank.NUMPY)
def _iterate(trace: Trace, flat: Flat) -> Iterator[Any]:
    count, flat.is_used_up = len(flat.items()), True
    places = (np.unravel_index(place, flat.array.shape) for place in range(count))
    return (operations.get_item(flat.array, place) for place in places)
