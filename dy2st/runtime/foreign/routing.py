"""A function that one library calls on stand-ins, as in `jax.tree.map(jnp.add, ...)`."""

import functools
from typing import Any

from dy2st.runtime.foreign import purity
from dy2st.runtime.objects.direct import callee
from dy2st.state import provenance
from dy2st.state.adapters import adapter_for


class Routed(provenance.Detour):
    """A library function that library code calls as converted code would."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return callee(self.__wrapped__)(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def routed(function: object, place: int | str, value: object, has_numbers: bool) -> object:
    """What `function` gets for its argument `value`, which is at this position or keyword."""
    is_partial = type(value) is functools.partial
    if not callable(value) or (adapter_for(value) and not is_partial):
        return value
    is_called = provenance.library_of(function).calls_on_items(function, place)
    if is_partial or isinstance(value, type):
        return Routed(value) if is_called else value
    is_needed = is_called or (has_numbers and type(place) is int)
    return Routed(value) if is_needed and purity.takes_arrays(value) else value
