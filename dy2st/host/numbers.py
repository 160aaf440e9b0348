"""Python numbers that a program computed.

They are instances of `int`, `float` and `complex`. They also answer what a 0-d array does, such as
`.item()` and `.shape`, because such results once were arrays and programs rely on that.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np


class _LikeAnArray:
    """Forwards to a 0-d array what a number lacks. NumPy and JAX take it as the plain number."""

    __slots__ = ()

    def item(self) -> Any:
        return plain(self)

    tolist = item

    def block_until_ready(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name) and name not in _OF_EACH_ARRAY:
            raise AttributeError(f"{type(plain(self)).__name__!r} object has no attribute {name!r}")
        try:
            return getattr(self.__jax_array__(), name)
        except OverflowError:
            return getattr(np.asarray(plain(self)), name)

    def __jax_array__(self) -> jax.Array:
        with jax.core.eval_context():
            return jnp.asarray(plain(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        given, named = jax.tree.map(plain, (args, kwargs))
        return getattr(function, "_implementation", function)(*given, **named)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(plain(self)), (plain(self),)


class Int(_LikeAnArray, int):
    """An `int` that depends on an array."""

    __slots__ = ()


class Float(_LikeAnArray, float):
    """A `float` that depends on an array."""

    __slots__ = ()


class Complex(_LikeAnArray, complex):
    """A `complex` that depends on an array."""

    __slots__ = ()


_OF_EACH_ARRAY = ("aval", "weak_type", "devices")
SUBCLASSES: dict[type, type] = {int: Int, float: Float, complex: Complex}
PLAIN_TYPES: dict[type, type] = {subclass: kind for kind, subclass in SUBCLASSES.items()}


def like_an_array(number: object) -> object:
    return SUBCLASSES[type(number)](number) if type(number) in SUBCLASSES else number


def plain(value: Any) -> Any:
    """The number itself for one of these, and any other value as it is."""
    return PLAIN_TYPES[type(value)](value) if type(value) in PLAIN_TYPES else value
