"""Seeing through decorators and libraries' wrappers to the user's own code."""

from collections.abc import Sized
from types import FunctionType
from typing import Any

from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value
from dy2st.state.provenance import Wrapper, is_users, library_of
from dy2st.state.walk import parts_of, reachable
from dy2st.values.protocol import Contents, StandIn

_MAX_ITEMS_IN_A_WRAPPER = 256


def unwrapped(value: Any) -> Any:
    while isinstance(value, Wrapper):
        value = value.__wrapped__
    return value


def leads_to_user(value: object) -> bool:
    """Whether it is the user's code or model, or a library's wrapper around one."""
    return any(map(_is_users_own, reachable([value], _inside)))


def _is_users_own(value: object) -> bool:
    if type(value) is FunctionType:
        return is_users(value)
    adapter = None if isinstance(value, type | Wrapper) else adapter_for(value)
    is_unknown = is_users(type(value)) or library_of(type(value)).is_watched
    return adapter is not None and (is_unknown or adapter.is_model)


def _inside(value: object) -> Contents | None:
    if isinstance(value, Wrapper):
        return {0: value.__wrapped__}
    if type(value) is FunctionType:
        return dict(enumerate(map(cell_value, value.__closure__ or ())))
    if isinstance(value, type) or not adapter_for(value) or isinstance(value, StandIn):
        return None
    is_large = isinstance(value, Sized) and len(value) > _MAX_ITEMS_IN_A_WRAPPER
    return None if is_large else parts_of(value)
