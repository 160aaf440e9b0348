"""Python's built-in functions on traced values. Importing a module registers its handlers."""

from dy2st.runtime.builtin_functions import iterables, reductions, reflection, scalars
from dy2st.runtime.builtin_functions.iterables import length
from dy2st.runtime.builtin_functions.reflection import type_
from dy2st.runtime.builtin_functions.registry import HANDLERS, UNHANDLED, handler_for

__all__ = [
    "HANDLERS",
    "UNHANDLED",
    "handler_for",
    "iterables",
    "length",
    "reductions",
    "reflection",
    "scalars",
    "type_",
]
