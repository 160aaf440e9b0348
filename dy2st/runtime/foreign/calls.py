"""Calling a function whose code is not converted: staged by a rule, run once, or refused."""

import functools
from abc import ABCMeta
from types import FunctionType
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.builtin_functions.registry import handler_for
from dy2st.runtime.foreign import equinox_calls, jax_calls, library, purity, questions, reporting
from dy2st.runtime.objects import attributes, probes, tracking
from dy2st.runtime.objects.direct import callee, with_keywords
from dy2st.runtime.objects.queries import query
from dy2st.staging.branches import for_each_option
from dy2st.staging.regions import is_on_every_path
from dy2st.staging.trace import Trace
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.provenance import describe, library_of
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank
from dy2st.values.protocol import StandIn


@operations.call.rule(object, Rank.OBJECT)
def call_foreign(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not callable(function) or isinstance(function, jax.Array | StandIn):
        return probes.example(trace, function)(*args, **kwargs)
    trace.notes.calls_jax |= library_of(function).takes_arrays
    values = [*args, *kwargs.values()]
    if any(isinstance(value, Choice) for value in values) and function not in (print, setattr):
        again = functools.partial(with_keywords, callee(function), tuple(kwargs))
        return for_each_option(trace, values, again)
    if "__name__" in (instance_dict(function) or ()):  # Rules go by it, so it must have been read.
        tracking.opened(trace, function)
    handler = handler_for(function) or reporting.handler_for(function)
    handler = handler or equinox_calls.handler_for(function) or jax_calls.handler_for(function)
    if handler and (result := handler(trace, *args, **kwargs)) is not DECLINED:
        return result
    if (result := questions.answer(trace, function, args, kwargs)) is not DECLINED:
        return result
    if type(function) is FunctionType and args and hasattr(function, "registry"):
        return operations.call(_variant(trace, function, args[0]), args, kwargs)
    if not purity.is_pure(function) or _registers_for_good(trace, function, args):
        raise Refusal(Reason.IMPURE_CALL, describe(function))
    if function is functools.update_wrapper and args and type(args[0]) is FunctionType:
        if is_rewritten(args[0].__code__):
            attributes.before_lasting_write(trace, args[0], "__name__")
    if (result := operations.call_with(function, args, kwargs)) is not DECLINED:
        return result
    is_boxed = args and library_of(function).wraps_stand_in(args[0])
    numeric = purity.takes_arrays(function) and not is_boxed
    return library.call_library(trace, function, args, kwargs, numeric)


def _registers_for_good(trace: Trace, function: object, args: Args) -> bool:
    """Whether it adds to a registry on only some paths, or to a dispatcher of the caller's."""
    if function is ABCMeta.register:
        return not any(is_on_every_path(trace, cls) for cls in args)
    name = function.__code__.co_qualname if type(function) is FunctionType else ""
    if name != "singledispatch.<locals>.register":
        return False
    return trace.shadows.is_outside(function) or not is_on_every_path(trace, function)


def _variant(trace: Trace, function: FunctionType, argument: object) -> object:
    """What a `functools.singledispatch` function runs for this argument."""
    dispatch, cls = vars(function)["dispatch"], operations.call(type, (argument,), {})
    is_outside = trace.shadows.is_outside(function) and not trace.journal.birth(cls)
    return query(trace, dispatch, (cls,)) if is_outside else dispatch(cls)
