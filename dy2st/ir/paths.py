"""Telling the choices that Python would have made from the user's own `where` and `cond`.

Only the former drop a value outright, so that it gets no gradient. Their tests carry a mark.
Another mark is on the test of whether an exception is raised.
"""

from collections.abc import Mapping
from typing import Any

from jax.ad_checkpoint import checkpoint_name

from dy2st.ir import jaxprs
from dy2st.ir.arrays import select
from dy2st.ir.jaxprs import Atom, Equation
from dy2st.ir.rewriting import everywhere

_MARK, _RAISES = "dy2st_path", "dy2st_raises"
_TEST_KEEPING = ("convert_element_type", "clamp")


def marked(test: Any) -> Any:
    return checkpoint_name(test, _MARK) if jaxprs.is_recording() else test


def raising(test: Any) -> Any:
    return checkpoint_name(test, _RAISES) if jaxprs.is_recording() else test


def choose(test: Any, if_true: Any, if_false: Any) -> Any:
    """One of two arrays of one type, of which Python would have only the one."""
    return select(marked(test), if_true, if_false)


def is_mark(equation: Equation) -> bool:
    return bool(equation.primitive.name == "name" and equation.params["name"] == _MARK)


def is_raising(equation: Equation) -> bool:
    return bool(equation.primitive.name == "name" and equation.params["name"] == _RAISES)


def is_staged_choice(equation: Equation, makers: Mapping[Atom, Equation]) -> bool:
    """Whether it is a `select_n` or a `cond` on a marked scalar."""
    if equation.primitive.name not in ("select_n", "cond") or equation.invars[0].aval.shape:
        return False
    tests = jaxprs.variables(equation.invars[:1])
    while tests and (maker := makers.get(tests[0])):
        if maker.primitive.name not in _TEST_KEEPING:
            return is_mark(maker)
        tests = jaxprs.variables(maker.invars)
    return False


without_marks = everywhere(lambda _, e: e.invars if is_mark(e) or is_raising(e) else None)
