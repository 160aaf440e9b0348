"""Leaving a call to Python after all, when its program meets a value that it cannot compute with.

An integer past 64 bits is the usual cause. The program then ends as if by an exception that the
user's code cannot catch. It has stored nothing, so the function's cache runs the original instead.
"""

from collections.abc import Callable

import jax

from dy2st.errors import current_site
from dy2st.staging.branches import raise_if
from dy2st.staging.exits import Redo
from dy2st.staging.trace import Trace


def redo_in_python_if(trace: Trace, test: jax.Array, why: str) -> None:
    raise_if(trace, test, redo_maker(trace, why))


def redo_maker(trace: Trace, why: str) -> Callable[[], Redo]:
    """`why` completes "this line ...", as in "computes an integer of more than 64 bits"."""
    site = current_site()
    text = f"this line {why}, which compiled code cannot do" + (f"\n{site}" if site else "")
    trace.notes.may_be_redone = True
    return lambda: Redo(text)
