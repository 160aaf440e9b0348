"""From the exits of a finished trace to what the host does after its program."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax import lax

from dy2st.errors import Site
from dy2st.function import writes
from dy2st.host.endings import Ending, Epilogue
from dy2st.host.expressions import Form, Output, Source, arrays_of, calling
from dy2st.ir.arrays import has_kind, select, zeros
from dy2st.staging.bounded_lists import Overflow
from dy2st.staging.exits import Doubt, Exit, Raised, Redo
from dy2st.staging.forms import FormBuilder
from dy2st.staging.host_rows import HostRows
from dy2st.staging.trace import Trace


def build_epilogue(
    trace: Trace, exits: list[Exit], forwarded: Mapping[int, Source] | None, site: Site | None
) -> Epilogue:
    """The last exit is the one taken when no other is. All others raise.

    `forwarded` is as in `FormBuilder`. With None, each array in a result is an output of its own.
    """

    def ending(exit: Exit, is_pending: bool) -> Ending:
        raised_at = exit.kind.traceback if isinstance(exit.kind, Raised) else None
        if isinstance(exit.value, Redo):  # Its `__context__` was left behind with all else.
            redo = calling(Redo, *exit.value.args)
            return Ending(redo, [], raised_at, redo if is_pending else None)
        if isinstance(exit.value, Overflow):
            overflow = calling(Overflow, exit.value.capacity)
            return Ending(overflow, [], raised_at, overflow if is_pending else None)
        by_callback = FormBuilder(trace, exit.state).of(exit.value) if is_pending else None
        forms = FormBuilder(trace, exit.state, forwarded)
        forms.joins_twins = True
        forms.host_rows = None if forwarded is None else HostRows(trace)
        doubt = _doubt(exit.value, raised_at or ()) if exit.kind in trace.errors.doubtful else None
        result = forms.of(exit.value)
        return Ending(result, writes.writes_of(trace, forms), raised_at, by_callback, doubt)

    *pending, last = exits
    codes = [lax.select(exit.taken, code, 0) for code, exit in enumerate(pending, 1)]
    code = Output(functools.reduce(lax.add, codes)) if codes else None
    endings = [ending(exit, is_pending=True) for exit in pending]
    check_writes = functools.partial(writes.check_no_leak, site)
    return Epilogue(ending(last, is_pending=False), endings, code, check_writes)


def _doubt(error: object, sites: tuple[Site, ...]) -> Form:
    line = "".join(f"\n{site}" for site in sites[-1:])
    return calling(Doubt, f"when compiled, this line raises {type(error).__name__}{line}")


def outputs_of(epilogue: Epilogue) -> list[Any]:
    """Its arrays, but a number that only an exception shows is 0 unless one is raised.

    Where the passes find that none is, the loops then stop carrying it.
    """
    if not epilogue.code:
        return epilogue.arrays()
    is_raised = epilogue.code.array != 0
    needed = set(map(id, arrays_of([epilogue.code, *epilogue.last.forms()])))
    return [
        select(is_raised, array, zeros(jax.typeof(array)))
        if id(array) not in needed and not array.shape and has_kind(array, "iuf")
        else array
        for array in epilogue.arrays()
    ]
