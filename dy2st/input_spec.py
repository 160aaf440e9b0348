"""Descriptions of a function's inputs, and the check that a call fits them."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Size = int | str | None

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
# A Python number has no width, so it fits any dtype that can hold its kind.
_NUMBER_FITS: dict[type, tuple[Any, ...]] = {
    bool: (np.bool_,),
    int: (np.number,),
    float: (np.inexact,),
    complex: (np.complexfloating,),
}
_KEY_KINDS = (
    "threefry2x32",
    "rbg",
    "unsafe_rbg",
    "threefry4x32",
    "philox2x32",
    "philox4x32",
)


@dataclass(frozen=True, init=False, repr=False)
class InputSpec:
    """The shape, dtype and name of one input array.

    >>> InputSpec([None, 28, 28, 1], "float32", "image")
    InputSpec([None, 28, 28, 1], 'float32', 'image')

    A size of `None` or -1 may be anything. A string may be anything too, but is the same size
    wherever it appears among a function's inputs. The dtype `"key"` is that of `jax.random.key`.
    """

    shape: tuple[Size, ...]
    dtype: np.dtype[Any]
    name: str | None

    def __init__(
        self, shape: Iterable[Size], dtype: Any = "float32", name: str | None = None
    ) -> None:
        if isinstance(shape, str | bytes | Mapping | set) or not isinstance(shape, Iterable):
            raise TypeError(f"shape must be a list of sizes, such as [None, 3], not {shape!r}")
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name must be None or a non-empty string, not {name!r}")
        object.__setattr__(self, "shape", tuple(map(_size, shape)))
        object.__setattr__(self, "dtype", _dtype(dtype))
        object.__setattr__(self, "name", name)

    @classmethod
    def from_array(cls, array: Any, name: str | None = None) -> "InputSpec":
        """The spec with exactly this array's shape and dtype."""
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise TypeError(f"from_array needs an array, not {type(array).__name__}")
        return cls(array.shape, array.dtype, name)

    def check(self, value: Any, label: str, sizes: dict[str, tuple[Any, str]]) -> None:
        """Raise unless `value` fits. `sizes` gathers each shared size, and who set it."""
        label = self.name or label
        if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
            value = next(kind for kind in _NUMBER_FITS if isinstance(value, kind))(value)
        shape: Sequence[Any]
        if type(value) in _NUMBER_FITS:
            shape, given = (), f"a Python {type(value).__name__}"
            fits = any(jnp.issubdtype(self.dtype, kind) for kind in _NUMBER_FITS[type(value)])
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            shape, given = value.shape, value.dtype
            fits = given == self.dtype or _same_in_jax(given, self.dtype)
        else:
            raise TypeError(
                f"input {label!r} must be an array of shape {shape_text(self.shape)} and dtype "
                f"{self.dtype}, but got {type(value).__name__}"
            )
        if is_key(self.dtype) and not fits:
            raise TypeError(
                f"input {label!r} must be a random key of dtype {self.dtype}, as from "
                f"jax.random.key or jax.random.wrap_key_data, but got {given}"
            )
        if len(shape) != len(self.shape):
            raise ValueError(self._wrong_shape(label, shape))
        for expected, size in zip(self.shape, shape, strict=True):
            if type(expected) is str:
                known, setter = sizes.setdefault(expected, (size, label))
                if known != size:
                    why = f"{expected!r} is {known} in input {setter!r}"
                    raise ValueError(f"{self._wrong_shape(label, shape)}, and {why}")
            elif expected is not None and expected != size:
                raise ValueError(self._wrong_shape(label, shape))
        if not fits:
            raise TypeError(f"input {label!r} must have dtype {self.dtype}, but got {given}")
        if type(value) in _NUMBER_FITS or isinstance(value, np.ndarray | np.generic):
            check_range(value, self.dtype, label)

    def _wrong_shape(self, label: str, shape: Sequence[Any]) -> str:
        expected = shape_text(self.shape)
        return f"input {label!r} must have shape {expected}, but got {shape_text(shape)}"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        dtype = (
            str(self.dtype) if is_key(self.dtype) else self.dtype
        )  # Its functions do not pickle.
        return type(self), (self.shape, dtype, self.name)

    def __repr__(self) -> str:
        name = f", {self.name!r}" if self.name else ""
        return f"InputSpec({list(self.shape)}, {str(self.dtype)!r}{name})"


def is_key(dtype: np.dtype[Any]) -> bool:
    return not isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def check_range(value: Any, dtype: np.dtype[Any], label: str) -> None:
    """Raise if a Python number or NumPy array would wrap, or become infinite, in `dtype`."""
    if type(value) is bool or getattr(value, "dtype", None) is dtype or not np.size(value):
        return
    if jnp.issubdtype(dtype, np.integer):
        limits = jnp.iinfo(dtype)
        ends = (value,) if type(value) is int else (int(value.min()), int(value.max()))
        outside = [end for end in ends if not limits.min <= end <= limits.max]
    else:
        outside = list(_overflowing(value, dtype))
    if outside:
        is_huge = type(outside[0]) is int and outside[0].bit_length() > 128
        shown = f"an integer of {outside[0].bit_length()} bits" if is_huge else outside[0]
        raise ValueError(f"input {label!r} holds {shown}, which does not fit its dtype {dtype}")


def _overflowing(value: Any, dtype: np.dtype[Any]) -> Sequence[Any]:
    if type(value) in (int, float) and dtype in (np.float32, np.float64) and abs(value) < 1e38:
        return ()  # The commonest case, in a tenth of the time.
    try:
        array = np.asarray(float(value) if type(value) is int else value)
    except OverflowError:
        return [value]
    with np.errstate(over="ignore", invalid="ignore"):
        fits = np.isfinite(array.astype(dtype))
    return () if fits.all() else array[np.isfinite(array) & ~fits].tolist()


def shape_text(shape: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _size(size: Any) -> Size:
    if size is None or (isinstance(size, str) and size.isidentifier() and size.isascii()):
        return size
    if isinstance(size, str):
        raise ValueError(f"the name of a size must be an ASCII identifier, not {size!r}")
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"a size must be an integer, a string or None, not {size!r}")
    if (number := operator.index(size)) < -1:
        raise ValueError(f"a size cannot be {number}; None or -1 stands for any size")
    return None if number == -1 else number


def _key_dtype(given: Any) -> Any:
    """The dtype of random keys that `given` is or names, if any."""
    if not isinstance(given, str):
        with contextlib.suppress(TypeError, ValueError):
            return given if not isinstance(given, type) and is_key(given) else None
    elif given == "key":
        return jax.random.key_dtype()
    elif given.startswith("key<"):
        for kind in _KEY_KINDS:
            with contextlib.suppress(ValueError):  # An older JAX lacks some.
                if str(dtype := jax.random.key_dtype(kind)) == given:
                    return dtype
    return None


def _dtype(dtype: Any) -> np.dtype[Any]:
    if (key := _key_dtype(dtype)) is not None:
        return key  # type: ignore[no-any-return]
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or not (found.kind == "b" or jnp.issubdtype(found, np.number)):
        raise TypeError(
            f"dtype must be a numeric or boolean dtype, such as 'float32', or 'key', not {dtype!r}"
        )
    native: np.dtype[Any] = found.newbyteorder("=")
    return native


def _same_in_jax(given: Any, expected: np.dtype[Any]) -> bool:
    """Without `jax_enable_x64`, JAX takes a 64-bit array as a 32-bit one."""
    canonical = jax.dtypes.canonicalize_dtype
    are_numeric = isinstance(given, np.dtype) and isinstance(expected, np.dtype)
    return are_numeric and canonical(given) == canonical(expected)


def _normalized(spec: Any) -> Any:
    """An example array stands for its own spec."""
    if isinstance(spec, _ARRAYS):
        return InputSpec.from_array(spec)
    if isinstance(spec, Mapping):
        return {key: _normalized(part) for key, part in spec.items()}
    if isinstance(spec, list | tuple):
        parts = [_normalized(part) for part in spec]
        return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)
    return spec


def has_specs(spec: Any) -> bool:
    parts = spec.values() if isinstance(spec, dict) else spec
    is_nested = isinstance(spec, dict | list | tuple)
    return any(map(has_specs, parts)) if is_nested else isinstance(spec, InputSpec)


@dataclass(frozen=True)
class Argument:
    """One parameter of a function, and the spec, nested specs or plain value given for it."""

    name: str
    position: int | None
    spec: Any


def match_parameters(input_spec: Any, function: Callable[..., Any], skip: int) -> list[Argument]:
    """Pair a list of specs with parameters by position after the first `skip`, a dict by name."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
    kinds = {parameter.kind: parameter.name for parameter in parameters}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][skip:]
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    spec = _normalized(input_spec)
    spec = [spec] if isinstance(spec, InputSpec) else spec
    if not isinstance(spec, dict | list | tuple) or (spec and not has_specs(spec)):
        raise TypeError(
            f"input_spec must be a list or dict of InputSpec, such as [InputSpec([None, 3])], "
            f"not {input_spec!r}"
        )
    if isinstance(spec, dict):
        known = positional + keywords
        unknown = [name for name in spec if name not in known]
        if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise ValueError(
                f"input_spec names {unknown}, but the parameters are {known}; "
                "for one argument that is a dict, put the dict of specs in a list"
            )
        places = {name: skip + index for index, name in enumerate(positional)}
        return [Argument(name, places.get(name), part) for name, part in spec.items()]
    rest = kinds.get(inspect.Parameter.VAR_POSITIONAL)
    if len(spec) > len(positional) and not rest:
        raise ValueError(
            f"input_spec has {len(spec)} items, but the positional parameters are {positional}"
        )
    names = positional + [f"{rest}_{index}" for index in range(len(spec) - len(positional))]
    return [Argument(names[index], skip + index, part) for index, part in enumerate(spec)]


def takes_self(function: Callable[..., Any]) -> bool:
    try:
        return next(iter(inspect.signature(function).parameters), None) in ("self", "cls")
    except (TypeError, ValueError):
        return False


class CallCheck:
    """Checks the arguments of each call of one function. What has no spec may be anything."""

    def __init__(self, input_spec: Any, function: Callable[..., Any]) -> None:
        self._input_spec, self._function = input_spec, function
        self._plain = match_parameters(input_spec, function, int(takes_self(function)))
        self._bound: list[Argument] | None = None

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any], bound: bool = False) -> None:
        """With `bound`, the first of `args` is a method's instance, whatever it is called."""
        if bound and self._bound is None:
            self._bound = match_parameters(self._input_spec, self._function, 1)
        sizes: dict[str, tuple[Any, str]] = {}
        for argument in (self._bound or ()) if bound else self._plain:
            if argument.position is not None and argument.position < len(args):
                _check_nested(argument.spec, args[argument.position], argument.name, sizes)
            elif argument.name in kwargs:
                _check_nested(argument.spec, kwargs[argument.name], argument.name, sizes)


def _check_nested(spec: Any, value: Any, label: str, sizes: dict[str, tuple[Any, str]]) -> None:
    if isinstance(spec, InputSpec):
        spec.check(value, label, sizes)
    elif has_specs(spec):
        check_container(spec, value, label)
        for key in spec if isinstance(spec, dict) else range(len(spec)):
            _check_nested(spec[key], value[key], f"{label}.{key}", sizes)


def check_container(expected: Any, value: Any, label: str) -> None:
    """Raise unless `value` has the keys of a dict, or the length of a list or tuple."""
    if isinstance(expected, dict):
        if not isinstance(value, Mapping) or value.keys() != expected.keys():
            given = f"the keys {[*value]}" if isinstance(value, Mapping) else type(value).__name__
            raise TypeError(
                f"input {label!r} must be a dict with the keys {[*expected]}, but got {given}"
            )
    elif not isinstance(value, list | tuple) or len(value) != len(expected):
        given = f"{len(value)}" if isinstance(value, list | tuple) else type(value).__name__
        raise TypeError(
            f"input {label!r} must be a list or tuple of {len(expected)} items, but got {given}"
        )
