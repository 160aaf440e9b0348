"""`print`, `logging` and `warnings.warn`, which the running program replays on the host."""

import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from dy2st.errors import Reason, Refusal, Site, call_from, current_site
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.foreign.tracer_text import shows_a_tracer
from dy2st.runtime.objects import text, tracking
from dy2st.runtime.objects.queries import query
from dy2st.staging.effects import stage_effect
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import is_users, module_of
from dy2st.values import operations

_LEVELS = frozenset("debug info warning error critical fatal log".split())


def print_(trace: Trace, *values: Any, **options: Any) -> None:
    values = tuple(text.show(trace, str, v) if is_users(type(v)) else v for v in values)
    if any(type(value) is str and shows_a_tracer(trace, value) for value in values):
        raise Refusal(Reason.NEEDS_VALUE, "text that unconverted code built")
    trace.note("print staged: the program calls the host here")
    if not adapter_for(file := options.get("file")):
        stage_effect(trace, _print, values, options)
        return
    # The user's own object collects the text, which is a change of state like any other.
    write = operations.get_attribute(file, "write")
    sep, end = (default if options.get(name) is None else options[name] for name, default in _GAPS)
    pieces = [piece for value in values for piece in (sep, text.show(trace, str, value))]
    for piece in [*pieces[1:], end]:
        operations.call(write, (piece,), {})
    if options.get("flush"):
        operations.call(operations.get_attribute(file, "flush"), (), {})


_GAPS = (("sep", " "), ("end", "\n"))


def _print(values: tuple[Any, ...], options: dict[str, Any]) -> None:
    print(*values, **options)


def handler_for(function: Any) -> Callable[..., Any] | None:
    """How to trace a call of `function`, if it is one of `logging` or `warnings`."""
    name = getattr(function, "__name__", None)
    if function is warnings.warn or (module_of(function) == "logging" and name in _LEVELS):
        return functools.partial(_report, function)
    if function is logging.getLogger or function is logging.Logger.isEnabledFor:
        return lambda trace, *args: query(trace, function, args)
    return None


def _report(function: Any, trace: Trace, /, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        raise Refusal(Reason.IMPURE_CALL, "logging a traceback")
    frame: Any = sys._getframe()
    while frame and not is_rewritten(frame.f_code):
        frame = frame.f_back
    site, namespace = current_site() or Site("", 1, ""), frame.f_globals if frame else {}

    def report(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call_from(site, namespace, functools.partial(function, *args, **kwargs))

    trace.note("message staged: the program calls the host here")
    stage_effect(trace, report, args, tracking.new(kwargs))
