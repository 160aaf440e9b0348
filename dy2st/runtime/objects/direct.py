"""Functions of the runtime's own that the user's code gets hold of."""

import functools
from collections.abc import Callable
from typing import Any

from dy2st.staging.cleanups import close_dropped
from dy2st.staging.trace import Trace, current
from dy2st.values import operations
from dy2st.values.operations import Args, Kwargs, Rank
from dy2st.values.plain import OnlyWhileTracing


class Direct(OnlyWhileTracing):
    """Runs as it is, on stand-ins. The `item` in `x.item()` is one."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._run = functools.partial(function, *args)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


@operations.call.rule(Direct, Rank.PLAIN)
def _call(trace: Trace, function: Direct, args: Args, kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


def callee(function: Any) -> Any:
    """What rewritten code calls in place of `function`."""
    if current() is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        result = operations.call(close_dropped(function), args, kwargs)
        del args, kwargs  # They may be all that holds a generator.
        return close_dropped(result)

    return call


def with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: object) -> Any:
    """Call `function`, with the last values as the keywords `names`."""
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))
