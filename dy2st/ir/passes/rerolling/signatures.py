"""Numbering equations, so that those of an unrolled loop's trips get the same numbers."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr, size_of

_ONLY_CALL = ("custom_jvp_call", "custom_vjp_call")
"""Their other parameters are for derivatives, and new in each equation."""


def identity_of(atom: Atom) -> Hashable:
    """Equal for one variable, and for literals of one type and value."""
    if isinstance(atom, core.Var):
        return atom
    if atom.aval.shape or not isinstance(atom.aval.dtype, np.dtype):
        return id(atom.val), atom.aval
    return np.asarray(atom.val, atom.aval.dtype).tobytes(), atom.aval


def is_window(equation: Equation) -> bool:
    """Whether it is a slice that could start anywhere."""
    return equation.primitive is lax.slice_p and {*(equation.params["strides"] or ())} <= {1}


def _is_plain(atom: Atom) -> bool:
    is_array = hasattr(atom.aval, "dtype") and not jaxprs.is_ref(atom)
    return is_array and size_of(atom) < 2**31 and atom.aval.sharding.mesh.empty


class Signatures:
    """Equations of one number do the same to their operands, but for where a slice starts."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._of_jaxprs: dict[Jaxpr, int] = {}

    def _number(self, key: Hashable) -> int:
        try:
            return self._numbers.setdefault(key, len(self._numbers))
        except TypeError:  # A parameter that cannot be hashed.
            return self._number(object())

    def of(self, equation: Equation) -> int:
        atoms, params = (*equation.invars, *equation.outvars), equation.params
        if equation.effects or not all(map(_is_plain, atoms)):
            return self._number(object())
        if equation.primitive.name in _ONLY_CALL:
            params = {"call_jaxpr": params["call_jaxpr"]}
        keys = () if is_window(equation) else tuple(map(self._parameter, params.items()))
        return self._number((equation.primitive, equation.ctx, keys, *jaxprs.types_of(atoms)))

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            constants = getattr(value, "consts", ())
            jaxpr = value if isinstance(value, core.Jaxpr) else value.jaxpr
            return self._of_jaxpr(jaxpr), *map(id, constants)
        if type(value) in (tuple, list):
            return tuple(map(self._parameter, value))
        return type(value), repr(value) if isinstance(value, float) else value

    def _of_jaxpr(self, jaxpr: Jaxpr) -> int:
        if jaxpr not in self._of_jaxprs:
            made = [*jaxprs.inputs_of(jaxpr), *(v for e in jaxpr.eqns for v in e.outvars)]
            places: dict[Hashable, int] = {var: place for place, var in enumerate(made)}

            def named(atoms: list[Atom]) -> Hashable:
                return tuple(places.get(key, key) for key in map(identity_of, atoms))

            body = [
                (self.of(e), named(e.invars), is_window(e) and tuple(e.params["start_indices"]))
                for e in jaxpr.eqns
            ]
            types = tuple(jaxprs.types_of(jaxprs.inputs_of(jaxpr)))
            self._of_jaxprs[jaxpr] = self._number((types, *body, named(jaxpr.outvars)))
        return self._of_jaxprs[jaxpr]
