"""The one array that can stand for any of several values, and what it stands for in eager mode.

No value may change on the way. Values that no array holds alike, such as -1 and a `uint8`, have no
common type, and a merge keeps them apart in a `Choice`.
"""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir import widths
from dy2st.ir.arrays import cast, placed_like, spec
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.jaxprs import ArrayType
from dy2st.staging.plans import Forced
from dy2st.state.provenance import package_of
from dy2st.values.bounded_lists import BoundedList
from dy2st.values.bounds import INT64, SMALL, WHOLE_IN_A_DOUBLE, Bounds, hull, widened
from dy2st.values.numpy_arrays import fits_a_graph
from dy2st.values.plain import NUMBERS
from dy2st.values.scalars import Exact, FreeSize, Scalar, ScalarType, exact_dtype

_PYTHON_ORDER = (bool, int, float, complex)


class CommonType(NamedTuple):
    """The type of an array, and what it stands for unless that is a JAX array."""

    array: ArrayType
    scalar: ScalarType | None


def type_of(value: Any) -> Any:
    """The type of the array that holds `value` by itself, if there is one."""
    if isinstance(value, Forced):
        return value.type
    if isinstance(array := value.array if isinstance(value, Scalar) else value, Tracer):
        return array.aval
    if isinstance(value, Scalar | jax.Array):
        return jax.typeof(array)
    if isinstance(value, np.ndarray):
        is_plain = package_of(type(value)) == "jax" or type(value) is np.ndarray  # JAX's constants.
        return widths.type_of(value) if is_plain and _is_held_by_jax(value.dtype) else None
    kind = None if isinstance(value, BoundedList) else scalar_type_of(value)
    return spec((), exact_dtype(kind), weak=kind.eager_type in _PYTHON_ORDER[1:]) if kind else None


def scalar_type_of(value: Any) -> ScalarType | None:
    """What that array stands for, if not for a JAX array."""
    if isinstance(value, Forced | Scalar | Exact):
        return value.scalar_type
    if isinstance(value, BoundedList):
        return value.items
    if isinstance(value, FreeSize):
        return ScalarType(int, SMALL)
    if type(value) is int:
        return ScalarType(int, Bounds(value, value)) if INT64.may_be(value) else None
    if type(value) is float:
        return ScalarType(float, is_short=_keeps_its_digits(value, np.dtype(np.float32)))
    is_numpy = isinstance(value, np.generic) and _is_held_by_jax(value.dtype)
    return ScalarType(type(value)) if is_numpy or type(value) in NUMBERS else None


def _is_held_by_jax(dtype: np.dtype[Any]) -> bool:
    """Its short numbers, such as `int4`, are of the kind that records are of."""
    return fits_a_graph(dtype) or (dtype.kind == "V" and not issubclass(dtype.type, np.void))


def common_type(values: Sequence[object], in_loop: bool = False) -> CommonType | None:
    """The values must have types, of one shape. `in_loop`, the first is that before any trip."""
    kinds = [scalar_type_of(value) for value in values]
    types = [type_of(value) for value in values]
    if not any(kinds) and types.count(types[0]) == len(types):
        return CommonType(types[0], None)
    numbers = [kind for kind in kinds if kind and kind.is_python]
    if len(numbers) == len(values):
        is_narrow = all(t.dtype == np.float32 for t in types)
        found = _of_python_numbers(numbers, is_narrow, in_loop)
        return found and found._replace(array=placed_like(found.array, types))
    arrays = [t for t, kind in zip(types, kinds, strict=True) if not kind]
    with widths.as_user() if arrays and not _are_all_wide(arrays) else widths.wide():
        dtype, weak = _promoted(types, kinds) if arrays else (_as_numpy_promotes(kinds), False)
    if not all(map(_is_held, values, itertools.repeat(dtype))):
        return None
    array_type = placed_like(spec(types[0].shape, dtype, weak), types)
    return CommonType(array_type, None if arrays else ScalarType(dtype.type))


def eager_dtype(value: object) -> object:
    kind = scalar_type_of(value)
    return kind.eager_type if kind and kind.is_python else type_of(value).dtype


def apart_unless_held(classes: list[Any], values: Sequence[object]) -> list[Any]:
    """`classes` has a merge's class for each value. Split those that no one array holds."""
    for shared in {each for each in classes if each[0] == "array"}:
        members = [index for index, other in enumerate(classes) if other == shared]
        dtypes = [eager_dtype(values[index]) for index in members]
        is_mixed = len(set(dtypes)) > 1
        if is_mixed and common_type([values[index] for index in members]) is None:
            for index, dtype in zip(members, dtypes, strict=True):
                classes[index] = (*shared, str(dtype), not scalar_type_of(values[index]))
    return classes


def apart_by_type(classes: list[Any], values: Sequence[object]) -> list[Any]:
    """The same for what is yet to be made into text, in which `3` must not become `3.0`."""

    def shown_type(value: object) -> object:
        kind = scalar_type_of(value)
        return kind.eager_type if kind else (str(type_of(value).dtype), type_of(value).weak_type)

    pairs = zip(classes, values, strict=True)
    return [(*each, shown_type(value)) if each[0] == "array" else each for each, value in pairs]


def numbers_apart(
    classes: list[Any], values: Sequence[object], sentinels: Container[int]
) -> list[Any]:
    """The same for a trace that promotes no number. `sentinels` has the ids of some floats."""

    def apart(each: Any, value: object) -> Any:
        if id(value) in sentinels:
            return "atom", float, id(value)
        return (*each, kind.eager_type) if (kind := scalar_type_of(value)) else each

    pairs = zip(classes, values, strict=True)
    return [apart(each, value) if each[0] == "array" else each for each, value in pairs]


def _are_all_wide(types: Sequence[ArrayType]) -> bool:
    return all(widths.is_wide(array_type.dtype) for array_type in types)


def _of_python_numbers(
    kinds: list[ScalarType], is_narrow: bool, in_loop: bool
) -> CommonType | None:
    cls = max((kind.eager_type for kind in kinds), key=_PYTHON_ORDER.index)
    ranges = [_bounds_of(kind) for kind in kinds if kind.eager_type in (bool, int)]
    if cls is int:
        bounds = widened(ranges[0], ranges[1:]) if in_loop else hull(ranges)
        return CommonType(spec((), bounds.dtype, weak=True), ScalarType(int, bounds))
    if not all(bounds.within(WHOLE_IN_A_DOUBLE) for bounds in ranges):
        return None
    is_short = cls is float and all(kind.is_short for kind in kinds if kind.eager_type is float)
    is_short &= all(bounds.within(_whole_in(np.dtype(np.float32))) for bounds in ranges)
    dtype = np.dtype(np.float32 if is_narrow else cls)
    return CommonType(spec((), dtype, weak=cls is not bool), ScalarType(cls, None, is_short))


def _bounds_of(kind: ScalarType) -> Bounds:
    return kind.bounds or Bounds.of_dtype(np.dtype(kind.eager_type))


def _promoted(types: list[ArrayType], kinds: list[ScalarType | None]) -> tuple[Any, bool]:
    """As JAX promotes, with Python numbers weak."""
    if not any(kinds) and all(t.dtype == types[0].dtype for t in types):
        return types[0].dtype, all(t.weak_type for t in types)
    dtypes = [jax.dtypes.canonicalize_dtype(t.dtype) for t in types]  # Else JAX would warn.
    pairs = zip(types, dtypes, strict=True)
    examples = [np.zeros((), dtype).item() if t.weak_type else dtype for t, dtype in pairs]
    with jax.numpy_dtype_promotion("standard"):
        dtype, weak = jax.dtypes.result_type(*examples, return_weak_type_flag=True)
    return dtype, weak


def _as_numpy_promotes(kinds: Iterable[Any]) -> np.dtype[Any]:
    return np.result_type(*(k.eager_type() if k.is_python else k.eager_type for k in kinds))


def _is_held(value: Any, dtype: np.dtype[Any]) -> bool:
    kind, own = scalar_type_of(value), type_of(value).dtype
    if kind and not kind.is_python and dtype.kind == "c" != own.kind:
        return False  # NumPy's `eig` is real where it can be, and callers count on it.
    if own == dtype or own == np.bool_:
        return True
    if isinstance(value, float | complex | np.inexact):
        return _keeps_its_digits(value, dtype)
    if isinstance(value, np.integer):
        return _whole_in(dtype).may_be(int(value))
    if kind and kind.eager_type is int:
        return _bounds_of(kind).within(_whole_in(dtype))
    if own.kind in "iu":  # As in JAX and NumPy, it may become a float of its own width.
        is_float = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= max(own.itemsize, 4)
        return is_float or Bounds.of_dtype(own).within(_whole_in(dtype))
    is_short = bool(kind and kind.is_short)
    return bool(jnp.finfo(dtype).bits >= (32 if is_short else jnp.finfo(own).bits))


def _whole_in(dtype: np.dtype[Any]) -> Bounds:
    """The range in which it holds every integer."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return Bounds.of_dtype(dtype)
    limit = 2 ** (int(jnp.finfo(dtype).nmant) + 1)
    return Bounds(-limit, limit)


def _keeps_its_digits(value: Any, dtype: np.dtype[Any]) -> bool:
    """Whether it reads the same in that dtype, as 0.1 does in float32 and 1700000001.0 does not."""
    with np.errstate(all="ignore"):
        narrow = dtype.type(value)
    return bool(value != value or complex(narrow) == value or complex(str(narrow)) == value)


def is_key(array_type: ArrayType) -> bool:
    dtype = array_type.dtype
    return not isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jax.dtypes.extended))


def looked_up(numbers: Sequence[object], position: jax.Array) -> Scalar | None:
    """`numbers[position]`, if they are constants of one type that an array can hold."""
    kinds = set(map(type, numbers))
    if len(kinds) != 1 or not kinds <= {*NUMBERS} or None in map(type_of, numbers):
        return None
    found = common_type(numbers)
    assert found and found.scalar
    table = cast(np.array(numbers), found.array.dtype, weak=False)
    return found.scalar.of(widths.compute(lambda: table[position]))
