"""Calling code that is not converted, and telling whose fault its errors are."""

import functools
import math
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import jax

from dy2st.errors import Advice, Reason, Refusal, Site, call_from
from dy2st.ir.jax_compat import TRACER_ERRORS
from dy2st.ir.sizes.cases import Case, Renaming
from dy2st.ir.sizes.reshapes import checking_reshapes
from dy2st.ir.sizes.size import Question, collecting_doubts
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.foreign import sized_calls
from dy2st.runtime.foreign.handed_back import is_jaxs_only_here, numpys_outcome, with_originals
from dy2st.runtime.foreign.handover import Handover, HeldChoice, Holder
from dy2st.runtime.foreign.routing import Routed, routed
from dy2st.runtime.foreign.size_cases import Failure
from dy2st.runtime.foreign.static_arguments import StaticArgument, static_arguments
from dy2st.runtime.foreign.surroundings import acting_library
from dy2st.runtime.foreign.tracer_text import shows_a_tracer, without_tracers
from dy2st.runtime.foreign.watch import NotForJax
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.sizes import noted
from dy2st.staging.branches import split
from dy2st.staging.raised import check_genuine
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip
from dy2st.state import unlisted
from dy2st.state.call_values import ExactPerCall, Pin
from dy2st.state.provenance import describe, library_of, module_of, package_of
from dy2st.values.operations import DECLINED, Args, Kwargs, active

MAX_OPERATIONS = 200_000
_NAME_THEIR_CALLER = ("collections", "enum", "typing")
"""A class that one of these modules makes takes its `__module__` from the calling frame."""


def call_library(
    trace: Trace,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    numeric: bool = True,
    cases: tuple[Case, ...] = (),
    is_retry: bool = False,
    gives_constants: bool = False,
) -> Any:
    """`cases` is what holds of the operands' sizes. A retry keeps its function and its integers."""
    handover, outer = Handover(trace, numeric, Renaming(cases)), trace.calls.handover
    handover.fit(function, is_retry)
    handover.gives_constants = gives_constants
    doubts: list[Question] = []
    operations = statics = None
    if _keeps_its_trace(trace, function):
        statics = static_arguments(trace, [*args, *kwargs.values()])
    try:
        target = handover.give(function, Holder.LIBRARY_OBJECT)
        given = [handover.give(arg) for arg in args]
        if given and type(given[0]) is Routed and hasattr(function, "__objclass__"):
            raise Refusal(Reason.IMPURE_CALL, describe(function))  # As `f.cache_clear` is.
        keywords = {name: handover.give(arg) for name, arg in kwargs.items()}
        handover.give_hidden_arguments(function, args)
        if not numeric:
            route = functools.partial(routed, function, has_numbers=handover.has_numbers)
            given = [route(at, arg) for at, arg in enumerate(given)]
            keywords = {name: route(name, arg) for name, arg in keywords.items()}
        trace.budget.operations += handover.has_tracers or numeric
        trace.notes.jax_operations += _jax_operations(handover, function)
        if trace.budget.operations > MAX_OPERATIONS:
            raise Refusal(Reason.TOO_LARGE, "the number of operations in the unrolled program")
        trace.calls.handover, operations = handover, trace.budget.operations
        try:
            is_checked = handover.renaming.sizes and not handover.has_callbacks
            with collecting_doubts(doubts), checking_reshapes() if is_checked else nullcontext():
                result = invoke(trace, target, given, keywords, statics)
        finally:
            trace.calls.handover = outer
            handover.take_back()
    except HeldChoice as held:
        if handover.call[0] is not None:  # The library has begun.
            raise
        handover.take_back()
        again = functools.partial(call_library, trace, function, args, kwargs, numeric, cases)
        return _for_each_option(trace, held, again)
    except Refusal as refusal:
        if refusal.reason is not Reason.NEEDS_VALUE or not _needs_arrays(handover, operations):
            raise
        handover.undo()
        return call_library(trace, function, args, kwargs, is_retry=handover.has_raw_numbers)
    except Exception as error:
        failed = error
    else:
        tells_of_tracer = handover.checks.has_seen_a_tracer and type(result) in (str, bool)
        if tells_of_tracer or (handover.has_tracers and shows_a_tracer(trace, result)):
            raise Refusal(Reason.NEEDS_VALUE, describe(function))
        if isinstance(result, str | bytes | Iterator):
            handover.need_key_orders()
        tracking.refuse_finalizers(trace, result)
        result = tracking.adopt(trace, with_originals(handover, result, args, kwargs))
        if eager := numpys_outcome(handover, result, args, kwargs):
            return _with_numpy(handover, eager[0], args, kwargs)
        tracking.note_made(trace, function, result)
        handover.checks.stage()
        return result
    # What a callback into the user's code has done cannot be undone.
    can_retry = operations == trace.budget.operations and failed is not handover.callback_error
    if failed is not handover.callback_error and _needs_arrays(handover, operations):
        handover.undo()
        return call_library(trace, function, args, kwargs, is_retry=handover.has_raw_numbers)
    if can_retry and numeric:
        needs_values = isinstance(failed, (*TRACER_ERRORS, TypeError))
        if needs_values and handover.has_constants and not gives_constants:
            handover.undo()
            return call_library(trace, function, args, kwargs, True, cases, is_retry, True)
        call = _Call(function, args, kwargs, is_retry)
        if (result := _retried(handover, call, failed, doubts)) is not DECLINED:
            return result
    explained = _explain(handover, failed, function, args, kwargs)
    if failed is not handover.callback_error:
        trace.errors.from_libraries[id(explained)] = explained
    raise explained from None


def _jax_operations(handover: Handover, function: object) -> float:
    library = library_of(function)
    if not (handover.numeric and (handover.has_tracers or library.takes_arrays)):
        return 0
    is_one = library.is_standard or library.is_one_operation(function)
    return 1 if is_one and not (handover.has_callbacks or handover.trace.region.depth) else math.inf


def _needs_arrays(handover: Handover, operations: int | None) -> bool:
    """Whether a call that failed on stand-ins can be made again with arrays for them.

    It may be a constructor that computes, or one of Equinox's filters around JAX's own function.
    """
    can_repeat = operations == handover.trace.budget.operations or handover.can_be_repeated
    has_stand_ins = not handover.numeric and (handover.has_numbers or handover.has_numpy)
    may_compute = has_stand_ins and acting_library(handover.call[0]).is_watched
    return can_repeat and (may_compute or handover.has_raw_numbers)


def _with_numpy(handover: Handover, eager: object, args: Args, kwargs: Kwargs) -> Any:
    """Python's operators on the stand-ins may be all that it needs. Else it must be rewritten."""
    function: Any = handover.call[0]
    handover.undo()
    with suppress(Refusal, Exception):
        result = call_library(handover.trace, function, args, kwargs, numeric=False)
        if not is_jaxs_only_here(result, eager):
            return result
    if library_of(function).can_be_rewritten and (attempt := unlisted.attempt.get()):
        attempt.met.add(package_of(function))
    raise NotForJax(Reason.NEEDS_VALUE, describe(function))


def _for_each_option(trace: Trace, held: HeldChoice, call: Callable[[], Any]) -> Any:
    obj, key, journal = held.obj, held.key, trace.journal

    def with_option(option: object) -> Any:
        journal.protect(obj)
        journal.restore(obj, journal.read(obj) | {key: option})
        result = call()
        if (now := journal.read(obj)).get(key) is option:
            journal.restore(obj, now | {key: held.choice})
        return result

    return split(trace, held.choice, with_option)


class _Call(NamedTuple):
    """A call that failed."""

    function: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    is_retry: bool


def _retried(handover: Handover, call: _Call, error: Exception, doubts: list[Question]) -> Any:
    """The result, if a size was in the way and another attempt gets round it. Else `DECLINED`."""
    trace, renaming, (function, args, kwargs, is_retry) = handover.trace, handover.renaming, call
    if not (renaming.given() or isinstance(error, (*TRACER_ERRORS, TypeError, IndexError))):
        return DECLINED
    again = functools.partial(call_library, trace, cases=renaming.cases, is_retry=True)
    attempt = functools.partial(
        call_library, trace, function, args, kwargs, True, is_retry=is_retry
    )
    eager_error = functools.partial(probes.certain_error, trace, function, args, kwargs)
    failure = Failure(trace, error, doubts, renaming, attempt, eager_error)
    ways: list[Callable[[], Any]] = []
    if not is_retry:
        ways.append(lambda: sized_calls.by_replacement(again, function, args, kwargs))
    ways += [failure.by_question] if renaming.sizes else []
    if not is_retry:
        ways.append(lambda: sized_calls.by_sizes(trace, again, function, args, kwargs))
    ways += [failure.by_doubts] if renaming.given() else []
    changes = handover.undo()
    for way in ways:
        if (result := way()) is not DECLINED:
            return noted(trace, result, *args)
    for obj, contents in changes:  # Eager mode keeps what a call changed before it raised.
        trace.journal.restore(obj, contents)
    return DECLINED


def _keeps_its_trace(trace: Trace, function: object) -> bool:
    return library_of(function).keeps_its_trace(function) and trace.shadows.is_outside(function)


def invoke(
    trace: Trace,
    function: Any,
    args: list[Any],
    kwargs: dict[str, Any],
    statics: Mapping[int, StaticArgument] | None = None,
) -> Any:
    if function is type or module_of(function) in _NAME_THEIR_CALLER:
        return _from_the_users_module(functools.partial(function, *args, **kwargs))
    if statics is None:
        return function(*args, **kwargs)

    def real(value: object) -> object:
        return statics[id(value)].real if id(value) in statics else value

    # JAX keeps what it traces here for calls to come, so nothing of this trace may get in.
    with ExitStack() as stack:
        stack.callback(active.reset, active.set(None))
        for static in (static for static in statics.values() if static.changes):
            stack.enter_context(static.showing_changes())
        return function(*map(real, args), **{name: real(arg) for name, arg in kwargs.items()})


def _from_the_users_module(call: Callable[[], Any]) -> Any:
    frames = (frame for frame, _ in traceback.walk_stack(None) if is_rewritten(frame.f_code))
    if (frame := next(frames, None)) is None:
        return call()
    site = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return call_from(site, frame.f_globals, call)


def _explain(
    handover: Handover, error: Exception, function: Any, args: Any, kwargs: Any
) -> BaseException:
    """Tell the user's own error from one that only tracing caused."""
    trace = handover.trace
    if error is handover.callback_error:
        return error  # It comes from a converted callback, which has looked at it already.
    for symbol in handover.symbols:
        if isinstance(symbol, ExactPerTrip):
            return symbol.unroll(f"{describe(function)} needs its index as a Python value")
    if labels := {n for s in handover.symbols if isinstance(s, ExactPerCall) for n in s.labels}:
        return Pin(labels)
    if not isinstance(error, TRACER_ERRORS):
        check_genuine(error)
        # A transformation gives tracers to its function in eager mode too.
        is_as_eager = handover.has_callbacks and handover.numeric and not handover.has_numbers
        is_as_eager &= not (acting_library(function).is_watched or handover.has_numbers_inside)
        if not handover.has_tracers or (is_as_eager and not handover.renaming.given()):
            return error
        if not handover.has_callbacks and not handover.renaming.given():
            if certain := probes.certain_error(trace, function, args, kwargs):
                return certain
    name = "indexing" if function is operator.getitem else describe(function)
    refusal = Refusal(Reason.NEEDS_VALUE, name, None, _advice(error))
    if not isinstance(error, TRACER_ERRORS):
        first_line = without_tracers(trace, str(error).strip().partition("\n")[0])
        refusal = Refusal(
            Reason.LIBRARY_ERROR, f"{name} raised {type(error).__name__}: {first_line}"
        )
    refusal.__context__ = error
    return refusal


def _advice(error: Exception) -> Advice | None:
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return Advice.MASK
    return Advice.SHAPE if isinstance(error, jax.errors.TracerIntegerConversionError) else None
