"""Holding a program to the outside settings of the libraries that it calls."""

from dy2st.host.expressions import Aspect, Code
from dy2st.staging.trace import Trace
from dy2st.state.libraries import Library


def guard_settings(trace: Trace, library: Library) -> None:
    """As they were when the trace began: a `with` in the traced function may have changed them."""
    if known := trace.shadows.settings.get(library):
        label = f"the settings of {library.packages[0]}"
        trace.shadows.reads.guard(Code("{}() == {}", *known), label, Aspect.VALUE)
