"""Padding the graph of a region that has ended, and naming the line that cannot be padded."""

from types import CodeType

from dy2st.errors import Reason, Refusal, Site
from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import Equation
from dy2st.ir.passes import padding
from dy2st.rewrite.nodes import RUNTIME


def padded(graph: Graph, is_root: bool) -> Graph:
    try:
        return padding.padded(graph, is_root)
    except padding.NoRule as error:
        subject = f"the operation `{error.name}`, on an array whose size is known only at run time,"
        if isinstance(error.__cause__, padding.Undefined):
            subject = "a run-time size that leaves the library's loop or branch that works it out"
        stack = next(filter(None, map(_lines_of, reversed(error.equations))), [])
        refusal = Refusal(Reason.UNSUPPORTED, subject, stack[-1] if stack else None)
        refusal.stack = stack or refusal.stack
        raise refusal from None


def _lines_of(equation: Equation) -> list[Site]:
    """The lines of rewritten code that made it, outermost first."""
    traceback = equation.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return [_site(code, at) for code, at in frames if RUNTIME in code.co_freevars][::-1]


def _site(code: CodeType, instruction: int) -> Site:
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return Site(code.co_filename, line or code.co_firstlineno, code.co_name)
