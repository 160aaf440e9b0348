"""Which handler stands in for which built-in function. A handler may decline with `DECLINED`."""

import functools
from collections.abc import Callable
from typing import Any

from dy2st.values.operations import DECLINED

HANDLERS: dict[Any, Callable[..., Any]] = {}


def handler_for(function: Any) -> Callable[..., Any] | None:
    return HANDLERS.get(function) if type(function) in (type, type(len)) else None


def handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """With several functions, the handler is told which one was called."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        for function in functions:
            bound = functools.partial(handler, function) if functions[1:] else handler
            HANDLERS[function] = functools.partial(_if_arguments_fit, bound)
        return handler

    return register


def _if_arguments_fit(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return handler(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return DECLINED  # Python's own function then gives the right message.
