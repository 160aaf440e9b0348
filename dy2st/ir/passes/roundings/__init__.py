"""Rounding between operations where eager mode does, and XLA on the CPU would not.

A fused multiply-add is more exact, and so `r * r - x * x` can be negative where `r` equals `x`.
That gives NaN under a root, and another integer after a `floor`. So a product is rounded if it
reaches such an edge (`edges.py`), may be the maximum that is taken from it, or is taken from
another. What eager mode compiles as a whole, such as a `jax.jit` or a `lax.scan`, is left as it is.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import Any

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import precision_of
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.kernels import LOOPS
from dy2st.ir.passes.roundings.edges import ONCE_THROUGH, Flags, at_edges, inner_flags, is_real
from dy2st.ir.primitives.loop import loop_p
from dy2st.ir.primitives.settled import hidden_p, settled_p
from dy2st.ir.rewriting import Builder, Pass, rewrite, value_of

_SUMS, _PRODUCTS = {"add", "add_any", "sub"}, {"div", "integer_pow", "mul", "square"}
_EXTREMES = {"cummax", "cummin", "max", "min", "reduce_max", "reduce_min"}
_MOVES = frozenset(
    """broadcast_in_dim convert_element_type copy dynamic_slice gather name neg reduce_precision
    reshape rev slice squeeze stop_gradient transpose""".split()
)
_STEPWISE = ONCE_THROUGH - {"closed_call", "jit"} | {loop_p.name}


def _has(equation: Equation, names: Set[str]) -> bool:
    return not names.isdisjoint(_fused_names(equation))


def _fused_names(equation: Equation) -> Set[str]:
    """A call is inlined, but the values of a branch or a loop go through memory."""
    name = equation.primitive.name
    inner = () if name in (*LOOPS, "cond") else jaxprs.inner_jaxprs(equation)
    return {name}.union(*map(_names_in, inner))


@jaxprs.once_per_jaxpr
def _names_in(jaxpr: Jaxpr) -> Set[str]:
    return set[str]().union(*map(_fused_names, jaxpr.eqns))


def _with_a_constant(equation: Equation, names: Set[str]) -> bool:
    return equation.primitive.name in names and core.Literal in map(type, equation.invars)


class _Flow:
    """Who makes and who reads each float of one jaxpr, past operations that only move items."""

    def __init__(self, jaxpr: Jaxpr, flags: Flags) -> None:
        self.at_edges = at_edges(jaxpr, flags)
        self.readers: defaultdict[Atom, list[Equation]] = defaultdict(list)
        self.makers: dict[Atom, Equation] = {}
        self._moved_from: dict[Atom, Atom] = {}
        for equation in jaxpr.eqns:
            operands = self._sources(equation.invars)
            if operands and _only_moves(equation):
                self._moved_from[equation.outvars[0]] = operands[0]
                continue
            self.makers.update(dict.fromkeys(equation.outvars, equation))
            for var in operands:
                self.readers[var].append(equation)
        self.roundings: dict[Atom, tuple[core.Primitive, dict[str, Any]]] = {}
        """What follows a result. `reduce_precision` stops only XLA, and `settled_p` LLVM too."""
        for var in filter(_is_native_float, self.readers.keys() & self.makers.keys()):
            if self._must_not_be_fused(var):
                self.roundings[var] = settled_p, {}
            elif self._would_be_regrouped(var):
                self.roundings[var] = lax.reduce_precision_p, precision_of(var.aval.dtype)

    def _must_not_be_fused(self, var: Atom) -> bool:
        readers = self.readers[var]
        if not _has(self.makers[var], _PRODUCTS):
            return False
        sums = [reader for reader in readers if _has(reader, _SUMS)]
        is_compared = any(_has(reader, _EXTREMES) for reader in readers)
        return any(is_compared or self._has_an_edge(var, reader) for reader in sums)

    def _has_an_edge(self, var: Atom, reader: Equation) -> bool:
        if reader.primitive.name not in _SUMS:
            return var in self.at_edges
        terms = self._sources(reader.invars)
        products = [v for v in terms if v in self.makers and _has(self.makers[v], _PRODUCTS)]
        may_cancel = reader.primitive is lax.sub_p and len(products) == 2
        return may_cancel or reader.outvars[0] in self.at_edges

    def _would_be_regrouped(self, var: Atom) -> bool:
        maker, readers = self.makers[var], self.readers[var]
        if maker.primitive in (lax.exp_p, lax.sqrt_p):
            return any(self._is_merged_with(var, reader) for reader in readers)
        kinds = [kind for kind in (_SUMS, _PRODUCTS) if _with_a_constant(maker, kind)]
        return any(_with_a_constant(reader, kind) for kind in kinds for reader in readers)

    def _is_merged_with(self, var: Atom, reader: Equation) -> bool:
        """As `a / exp(b)` becomes `a * exp(-b)`, and `exp(a) * exp(b)` one `exp`."""
        operands = self._sources(reader.invars[reader.primitive is lax.div_p :])
        makers = [self.makers[v].primitive for v in operands if v in self.makers]
        is_product = reader.primitive is lax.mul_p and makers == [lax.exp_p] * 2
        return is_product or (reader.primitive in (lax.div_p, lax.pow_p) and var in operands)

    def _sources(self, atoms: Sequence[Atom]) -> list[Atom]:
        return [self._moved_from.get(var, var) for var in jaxprs.variables(atoms)]


def _is_native_float(atom: Atom) -> bool:
    return is_real(atom) and atom.aval.dtype.itemsize >= 4


def _only_moves(equation: Equation) -> bool:
    is_move = equation.primitive.name in _MOVES and type(equation.invars[0]) is not core.Literal
    return is_move and bool(equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype)


def _divides_by_a_constant(equation: Equation) -> bool:
    """XLA would multiply by its inverse, which only for a power of two is the same."""
    is_division = equation.primitive is lax.div_p and _is_native_float(equation.outvars[0])
    divisor = value_of(equation.invars[1]) if is_division else None
    return divisor is not None and abs(math.frexp(divisor)[0]) != 0.5


def _hidden(constant: Any) -> list[Any]:
    return [hidden_p.bind(constant)]


def _rule(flow: _Flow, builder: Builder, equation: Equation) -> list[Atom] | None:
    roundings, changed = flow.roundings, equation
    if _divides_by_a_constant(equation) and equation.outvars[0] in flow.at_edges:
        changed = equation.replace(
            [equation.invars[0], *builder.emit_pure(_hidden, equation.invars[1])]
        )
    elif equation.primitive.name in _STEPWISE:
        changed = jaxprs.with_inner(equation, _rounding(inner_flags(equation, flow.at_edges)))
    if changed is equation and roundings.keys().isdisjoint(equation.outvars):
        return None
    builder.add(changed)
    results = [core.Var(var.aval) if var in roundings else var for var in equation.outvars]
    for var, result in zip(equation.outvars, results, strict=True):
        if var in roundings:
            builder.add(equation.replace([var], [result], *roundings[var], core.no_effects))
    return results


@functools.lru_cache(maxsize=256)
def _rounding(flags: Flags) -> Pass:
    return jaxprs.once_per_jaxpr(
        lambda jaxpr: rewrite(jaxpr, functools.partial(_rule, _Flow(jaxpr, flags)))
    )


def keep_roundings(jaxpr: Jaxpr) -> Jaxpr:
    return _rounding((False,) * len(jaxpr.outvars))(jaxpr)
