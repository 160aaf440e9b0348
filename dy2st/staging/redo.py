"""Leaving a call to Python after all, when its program meets a value that it cannot compute with.

An integer past 64 bits is the usual cause. The program then ends as if by an exception that the
user's code cannot catch. It has stored nothing, so the function's cache runs the original instead.
"""

import jax

from dy2st.errors import current_site
from dy2st.staging.branches import raise_if
from dy2st.staging.exits import Redo
from dy2st.staging.trace import Trace


def redo_in_python_if(trace: Trace, test: jax.Array, why: str) -> None:
    """`why` completes "this line ...", as in "computes an integer of more than 64 bits"."""
    site = current_site()
    text = f"this line {why}, which compiled code cannot do" + (f"\n{site}" if site else "")
    trace.notes.may_be_redone = True
    raise_if(trace, test, lambda: Redo(text))
