"""Errors that a library raises from a callback in a running program, as Equinox's solvers do.

XLA hides their type, and they pass by the function's handlers. So Python makes such a call again.
"""

from typing import NoReturn

from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import equations
from dy2st.staging.exits import Redo
from dy2st.staging.records import Notes
from dy2st.state import libraries


def may_arise_in(graph: Graph, notes: Notes) -> bool:
    """A package's own primitive may hide its callback until it is lowered."""
    names = (equation.primitive.name for equation in equations(graph.jaxpr))
    return notes.calls_unlisted or "pure_callback" in names


def raise_for(failure: Exception, may_redo: bool) -> NoReturn:
    """`failure` is what the program raised, before anything was stored."""
    for library in libraries.usable():
        if error := library.error_behind(failure):
            text = f"{library.packages[0]} raised an error inside the compiled program."
            raise (Redo(text) if may_redo else error) from None
    raise failure
