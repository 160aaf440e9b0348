"""Calls that are answered on the real objects: `inspect`'s, `os.path.exists`, a cached function."""

import functools
import inspect
import sys
import typing
from types import FrameType, FunctionType
from typing import Any

from dy2st.errors import Escape, Reason, Refusal
from dy2st.rewrite.source import nested_code
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.queries import is_made_by_the_trace, query, real_of
from dy2st.staging.exits import NORMAL
from dy2st.staging.merge import same_contents
from dy2st.staging.regions import trace_region
from dy2st.staging.trace import Trace
from dy2st.state.provenance import describe, is_users, library_of, may_be_library, package_of
from dy2st.state.walk import reachable
from dy2st.values import operations
from dy2st.values.operations import DECLINED, Args, Kwargs
from dy2st.values.scalars import FreeSize

_CACHED_FUNCTION = type(functools.cache(len))
_PREDICATES = tuple(f for name, f in vars(inspect).items() if name.startswith("is") and callable(f))
"""They go by an object's type and code, which are guarded already."""


def answer(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result of such a call, or `DECLINED` for any other."""
    if function is typing.cast and len(args) == 2 and not kwargs:
        return args[1]
    if type(function) is _CACHED_FUNCTION and not trace.journal.is_known(function):
        inner = function.__wrapped__
        if is_users(inner) or library_of(inner).is_watched:
            return _cached(trace, function, args, kwargs)
    library = library_of(function)
    if not library.is_standard:
        return DECLINED
    if any(function is predicate for predicate in _PREDICATES) and not kwargs:
        return function(*(real_of(trace, arg) for arg in args))
    if not library.is_question(function):
        return DECLINED
    if args and callable(args[0]) and trace.journal.birth(args[0]):  # Defined in this very call.
        return tracking.adopt(trace, function(*args, **kwargs))
    return query(trace, function, args, kwargs)


def _cached(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Each call asks the real cache, even one that would not come to this line."""
    if may_be_library(package_of(function.__wrapped__)) and _has_sizes([*args, *kwargs.values()]):
        inner = tracking.outside(trace, function.__wrapped__, function.__name__)
        return operations.call(inner, args, kwargs)  # To a library the cache only saves time.
    if _reads_a_change(trace, function, [*args, *kwargs.values()]):
        if not _is_hit(trace, function, args, kwargs):
            subject = f"{describe(function)}, which is cached and reads what this call has changed,"
            raise Refusal(Reason.IMPURE_CALL, subject)
    may_be_skipped = trace.region.depth or trace.region.exits
    if may_be_skipped and not _is_hit(trace, function, args, kwargs):
        inner = tracking.outside(trace, function.__wrapped__, function.__name__)
        if _has_effects(trace, functools.partial(operations.call, inner, args, kwargs)):
            subject = f"{describe(function)}, which is cached and is called on only some paths,"
            raise Refusal(Reason.IMPURE_CALL, subject)
    return query(trace, function, args, kwargs)


def _reads_a_change(trace: Trace, function: Any, arguments: list[object]) -> bool:
    """Whether its variables lead to something that has been written to. It would run on the real
    objects, which are not yet."""
    shadows, inner, saved = trace.shadows, function.__wrapped__, trace.root.start.saved
    if not saved or type(inner) is not FunctionType:
        return False
    changed = {
        k for k, (obj, old) in saved.items() if not same_contents(old, trace.journal.read(obj))
    }
    namespace = inner.__globals__
    names = [name for code in nested_code(inner.__code__) for name in code.co_names]
    variables = (shadows.variables.get((id(namespace), name)) for name in names)
    if any(variable and id(variable.cell) in changed for variable in variables):
        return True
    reals = {id(shadows.origins[key].real) for key in changed if key in shadows.origins}
    roots = [*(inner.__closure__ or ()), *map(namespace.get, names)]
    roots += [real_of(trace, value) for value in arguments if shadows.is_outside(value)]
    return bool(reals) and any(id(part) in reals for part in reachable(roots))


def _has_sizes(values: list[object]) -> bool:
    return any(isinstance(part, FreeSize) for part in reachable(values))


class _Miss(Escape):
    """Stops a cached function before its first line."""


def _is_hit(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> bool:
    values = [real_of(trace, value) for value in (*args, *kwargs.values())]
    code, previous = getattr(function.__wrapped__, "__code__", None), sys.gettrace()
    if code is None or any(map(is_made_by_the_trace, (*args, *kwargs.values()))):
        return False

    def stop(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is code:
            raise _Miss

    with probes.eagerly():
        sys.settrace(stop)
        try:
            function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        except _Miss:
            return False
        finally:
            sys.settrace(previous)
    return True


def _has_effects(trace: Trace, call: functools.partial[Any]) -> bool:
    """Whether it prints, raises or writes to an outside object. Nothing of it is kept."""

    def run() -> None:
        call()

    traced, journal = trace_region(trace, run), trace.journal
    *others, last = traced.exits
    if others or last.kind is not NORMAL or (traced.graph and traced.graph.jaxpr.effects):
        return True
    outside = [(obj, parts) for obj, parts in last.state.saved.values() if not journal.birth(obj)]
    return not all(same_contents(parts, journal.read(obj)) for obj, parts in outside)
