"""Making a NumPy call on bounded arrays, in as many cases as their sizes call for."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable
from operator import getitem, setitem
from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer
from dy2st.ir.sizes import examples
from dy2st.ir.sizes.cases import Case, Renaming
from dy2st.ir.sizes.indices import Span, as_eager
from dy2st.ir.sizes.size import Question, Size, collecting_doubts
from dy2st.libraries.numpy.selections import FOR_BOUNDED
from dy2st.runtime.foreign.size_cases import Failure
from dy2st.runtime.objects import probes
from dy2st.staging.trace import Trace
from dy2st.state.provenance import describe
from dy2st.state.walk import parts_of, reachable
from dy2st.values.lazy import Lazy, force
from dy2st.values.numpy_arrays import NumpyArray, NumpyView
from dy2st.values.operations import DECLINED, Args, Kwargs
from dy2st.values.protocol import Contents
from dy2st.values.scalars import FreeSize

_MOST_NUMBERS = 6
_RESHAPES = np.reshape, np.ndarray.reshape
_TAKES = np.take, np.ndarray.take


def by_cases(
    trace: Trace,
    attempt: Callable[[Renaming], Any],
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    cases: tuple[Case, ...] = (),
) -> Any:
    renaming, doubts = Renaming(cases), list[Question]()
    sizes = _sizes_in([args, kwargs]) if trace.sizes.is_used else []
    for choose in (examples.typical, examples.largest):
        try:
            with examples.assuming(choose(sizes, cases)), collecting_doubts(doubts):
                return attempt(renaming)
        except Exception as error:
            if not (sizes or renaming.given()):
                raise
            failed = error
        trace.errors.from_libraries.pop(id(failed), None)
        # These forms check an index themselves, so any example that is long enough will do.
        is_too_short = isinstance(failed, IndexError) and function in (getitem, setitem, *_TAKES)
        if not (is_too_short or isinstance(failed, examples.BadExample)):
            break
    for size in sizes:
        renaming.size(size)
    given = args[::2] if function in (getitem, setitem) else [*args, *kwargs.values()]
    _note_numbers(renaming, function, given)
    again = functools.partial(by_cases, trace, attempt, function, args, kwargs)
    eager_error = functools.partial(_eager_error, trace, function, args, kwargs)
    failure = Failure(trace, failed, doubts, renaming, again, eager_error)
    for way in (failure.by_question, failure.by_doubts):
        if (result := way()) is not DECLINED:
            return result
    if renaming.sizes and (trial_sizes := examples.ample(renaming)):
        last = Renaming(cases)
        last.trial_sizes = trial_sizes
        with contextlib.suppress(Exception), examples.assuming(trial_sizes[0]):
            return attempt(last)
    subject = f"{_name(function)}, on an array whose size is known only at run time,"
    raise Refusal(Reason.UNSUPPORTED, subject) from failed


def _name(function: Callable[..., Any]) -> str:
    originals = (old for old, new in FOR_BOUNDED.items() if new is function)
    return "indexing" if function in (getitem, setitem) else describe(next(originals, function))


def _note_numbers(renaming: Renaming, function: object, values: Iterable[object]) -> None:
    """What a size may have to match. NumPy raises on examples, and so leaves no doubts."""
    given = [*map(force, values)]
    integers = [value for value in given if type(value) is int][:_MOST_NUMBERS]
    above_one = [number for number in integers if number > 1]
    renaming.numbers |= {*above_one, math.prod(above_one)} - {1}
    renaming.divides |= (function in _RESHAPES and -1 in integers) or function is np.split
    for value in given:
        if type(value) in (tuple, list):
            renaming.fixed.add(len(value))
            _note_numbers(renaming, function, value[:_MOST_NUMBERS])
        elif isinstance(value, NumpyView):
            maker, options = (getattr(value.select, name, ()) for name in ("function", "args"))
            _note_numbers(renaming, maker, [value.base, *options])
        elif isinstance(value, NumpyArray | np.ndarray):
            shape = value.shape if isinstance(value, np.ndarray) else value.data.shape
            renaming.fixed.update(size for size in shape if type(size) is int)


def _sizes_in(values: list[object]) -> list[Size]:
    def read(value: Any) -> Contents | None:
        if type(value) is Span:
            return {0: value.size}
        if isinstance(value, Lazy):
            return {0: force(value)} if hasattr(value, "value") else None
        return parts_of(value) if isinstance(value, tuple | list | dict | NumpyArray) else None

    found: dict[Size, None] = {}
    for value in reachable(values, read):
        own = [value.size] if type(value) is FreeSize else ()
        for size in value.shape if isinstance(value, Tracer) else own:
            found |= {size: None} if type(size) is Size else {}
    return list(found)


def _eager_error(
    trace: Trace, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Exception | None:
    def on_examples(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings(action="ignore"):
            function(*map(as_eager, args), **kwargs)

    try:
        return probes.certain_error(trace, on_examples, args, kwargs)
    except examples.BadExample as error:
        return error
