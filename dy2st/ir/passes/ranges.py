"""Dropping the checks that the loops' bounds prove needless.

In `for j in range(i + 1, n)`, `x[j]` asks whether `j` is negative, and a NumPy array whether it is
too large. Each scalar integer is followed as a sum of loop indices and unknowns, with its least and
greatest value. A comparison that these decide becomes a constant, and so does what follows from it:
a select, a branch, a flag that a loop carries, and the loop's own need to stop.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, constants_of, literal, renamed, rewrite, value_of

_LONGEST_INLINED = 12


@dataclass(eq=False)
class Unknown:
    """An integer between two bounds. A loop's index is also at most `last`."""

    low: int
    high: int
    last: "Sum | None" = None
    depth: int = 0


@dataclass(frozen=True)
class Sum:
    """`offset` plus a multiple of each unknown."""

    offset: int
    terms: dict[Unknown, int] = field(default_factory=dict)

    def __add__(self, other: "Sum") -> "Sum":
        terms = {u: self.terms.get(u, 0) + other.terms.get(u, 0) for u in self.terms | other.terms}
        return Sum(self.offset + other.offset, {u: n for u, n in terms.items() if n})

    def __mul__(self, factor: int) -> "Sum":
        return Sum(self.offset * factor, {u: n * factor for u, n in self.terms.items() if factor})

    def __sub__(self, other: "Sum") -> "Sum":
        return self + other * -1

    @property
    def high(self) -> int:
        plain = self.offset + sum(n * (u.high if n > 0 else u.low) for u, n in self.terms.items())
        indices = [u for u, n in self.terms.items() if n > 0 and u.last is not None]
        if not indices:
            return plain
        index = max(indices, key=lambda u: u.depth)
        assert index.last is not None
        return min(plain, (self + (index.last - Sum(0, {index: 1})) * self.terms[index]).high)

    @property
    def low(self) -> int:
        return -(self * -1).high


def _between(low: int, high: int) -> Sum:
    return Sum(low) if low == high else Sum(0, {Unknown(low, high): 1})


def _is_integer(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and not atom.aval.shape and jnp.issubdtype(dtype, jnp.integer)


def _compare(name: str, difference: Sum) -> bool | None:
    low, high = difference.low, difference.high
    if name in ("eq", "ne"):
        is_open = low <= 0 <= high and low != high
        return None if is_open else (low == 0) == (name == "eq")
    at_low, at_high = (getattr(operator, name)(end, 0) for end in (low, high))
    return bool(at_low) if at_low == at_high else None


class Integers:
    """What is known of the scalar integers of one jaxpr, as its equations are shown to it."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.sums: dict[Atom, Sum] = {}
        self.if_positive: dict[Atom, Sum] = {}
        """For `max(x, 0)`, the sum `x`, which it equals when it is a count of trips made."""
        self.vectors: dict[Atom, list[Sum]] = {}
        """The short vectors in which JAX puts the indices of a scatter."""

    def of(self, atom: Atom) -> Sum:
        if isinstance(atom, core.Literal):
            return Sum(int(value_of(atom)))
        if atom not in self.sums:
            limits = jnp.iinfo(atom.aval.dtype)
            self.sums[atom] = _between(int(limits.min), int(limits.max))
        return self.sums[atom]

    def inside(self, inputs: Sequence[Atom], operands: Sequence[Atom]) -> "Integers":
        inner = Integers(self.depth + 1)
        pairs = zip(inputs, operands, strict=True)
        inner.sums = {var: self.of(atom) for var, atom in pairs if _is_integer(var)}
        return inner

    def in_body(self, loop: Loop) -> "Integers":
        inner = self.inside(loop.constant_inputs, loop.constants)
        if loop.count is not None:
            count = self.of(loop.count)
            if isinstance(loop.count, core.Var):
                count = self.if_positive.get(loop.count, count)
            index = Unknown(0, max(count.high - 1, 0), count - Sum(1), inner.depth)
            inner.sums[loop.index] = Sum(0, {index: 1})
        return inner

    def learn(self, equation: Equation) -> None:
        if items := self._items(equation):
            self.vectors[equation.outvars[0]] = items
        if len(equation.outvars) != 1 or not _is_integer(result := equation.outvars[0]):
            return
        found, limits = self._result(equation), jnp.iinfo(result.aval.dtype)
        if found is not None and limits.min <= found.low and found.high <= limits.max:
            self.sums[result] = found  # Otherwise it may have wrapped around.

    def _items(self, equation: Equation) -> list[Sum] | None:
        name, operands = equation.primitive.name, equation.invars
        if name == "broadcast_in_dim" and equation.params["shape"] == (1,):
            return [self.of(operands[0])] if _is_integer(operands[0]) else None
        if name not in ("concatenate", "slice"):
            return None
        parts = [self.vectors.get(x, []) if isinstance(x, core.Var) else [] for x in operands]
        if name == "concatenate":
            return [item for part in parts for item in part] if all(parts) else None
        bounds = (equation.params[key] for key in ("start_indices", "limit_indices", "strides"))
        return parts[0] and parts[0][slice(*(bound[0] if bound else None for bound in bounds))]

    def _result(self, equation: Equation) -> Sum | None:
        name, operands = equation.primitive.name, equation.invars
        if name == "select_n":
            cases = [self.of(atom) for atom in operands[1:]]
            return _between(min(case.low for case in cases), max(case.high for case in cases))
        if name == "squeeze" and isinstance(operands[0], core.Var):
            return self.vectors.get(operands[0], [None])[0]
        if name in ("argmax", "argmin") and type(size := operands[0].aval.shape[0]) is int:
            return _between(0, size - 1)
        if not operands or not all(map(_is_integer, operands)):
            return None
        left, right = self.of(operands[0]), self.of(operands[-1])
        if name in ("convert_element_type", "copy", "name", "stop_gradient"):
            if isinstance(operands[0], core.Var) and operands[0] in self.if_positive:
                self.if_positive[equation.outvars[0]] = self.if_positive[operands[0]]
            return left
        if name in ("add", "sub", "neg"):
            return left * -1 if name == "neg" else left + right if name == "add" else left - right
        if name == "max" and Sum(0) in (left, right):
            self.if_positive[equation.outvars[0]] = left + right
        if name == "clamp":
            return _extreme("min", _extreme("max", left, self.of(operands[1])), right)
        return _extreme(name, left, right) if name in ("max", "min") else _other(name, left, right)


def _extreme(name: str, left: Sum, right: Sum) -> Sum:
    is_less = _compare("le", left - right)
    if is_less is not None or _compare("ge", left - right):
        return left if bool(is_less) == (name == "min") else right
    pick = max if name == "max" else min
    return _between(pick(left.low, right.low), pick(left.high, right.high))


def _other(name: str, left: Sum, right: Sum) -> Sum | None:
    if name == "mul":
        if not left.terms or not right.terms:
            return left * right.offset if left.terms else right * left.offset
        corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
        return _between(min(corners), max(corners))
    if right.terms or right.offset <= 0:
        return None
    if name == "and":
        return _between(0, right.offset)
    if name == "rem" and left.low >= 0:
        return _between(0, right.offset - 1)
    if name == "div" and left.low >= 0:
        return _between(left.low // right.offset, left.high // right.offset)
    return None


class _Folder:
    """The rule for one jaxpr."""

    def __init__(self, integers: Integers) -> None:
        self.integers = integers

    def __call__(self, builder: Builder, equation: Equation) -> Sequence[Atom] | None:
        name = equation.primitive.name
        if name == "jit" and _is_scalar_helper(equation):
            return self._inline(builder, equation.params["jaxpr"], equation.invars)
        if equation.primitive is loop_p:
            return self._loop(builder, equation)
        if name == "cond" and len(equation.params) == 1:
            return self._branch(builder, equation)
        self.integers.learn(equation)
        if len(equation.outvars) != 1:
            return None
        [result], known = equation.outvars, self._known(equation)
        if known is None:
            return None
        if isinstance(known, int):
            return [literal(known, result.aval)]
        return [known] if known.aval == result.aval else self._converted(builder, equation, known)

    def _converted(self, builder: Builder, equation: Equation, atom: Atom) -> list[Atom]:
        [result] = builder.replace(equation, lambda x: [x], [atom])
        if _is_integer(result):
            self.integers.sums[result] = self.integers.of(atom)
        return [result]

    def _known(self, equation: Equation) -> Atom | int | None:
        """The operand or the number that the result equals."""
        name, operands, [result] = equation.primitive.name, equation.invars, equation.outvars
        values = [value_of(atom) for atom in operands]
        if name == "select_n":
            if values[0] is not None and 0 <= values[0] < len(operands) - 1:
                return operands[1 + int(values[0])]
            return operands[1] if all(_are_equal(operands[1], x) for x in operands[2:]) else None
        if getattr(result.aval, "shape", True):
            return None
        if name in ("lt", "le", "gt", "ge", "eq", "ne") and all(map(_is_integer, operands)):
            return _compare(name, self.integers.of(operands[0]) - self.integers.of(operands[1]))
        if (found := self.integers.sums.get(result)) is not None:
            return None if found.terms else found.offset
        if operands and all(getattr(atom.aval, "dtype", None) == np.bool_ for atom in operands):
            return _logic(name, operands, values, result)
        return None

    def _inline(self, builder: Builder, closed: Jaxpr, operands: Sequence[Atom]) -> list[Atom]:
        copy = Builder()
        outputs = copy.inline(closed.jaxpr, [*constants_of(closed), *operands])
        names: dict[Atom, Atom] = {}
        for equation in copy.equations:
            builder.apply(self, equation, names)
        return renamed(outputs, names)

    def _branch(self, builder: Builder, equation: Equation) -> Sequence[Atom] | None:
        (index, *operands), arms = equation.invars, equation.params["branches"]
        if any(map(jaxprs.is_ref, operands)):
            return None
        if (taken := value_of(index)) is not None:
            arm = arms[min(max(taken, 0), len(arms) - 1)]
            if arm.out_avals == jaxprs.types_of(equation.outvars):
                return self._inline(builder, arm, operands)

        def fold(arm: Jaxpr) -> Jaxpr:
            return rewrite(arm, _Folder(self.integers.inside(arm.invars, operands)))

        folded = jaxprs.with_inner(equation, fold)
        builder.add(folded)
        columns = zip(*(arm.outvars for arm in jaxprs.inner_jaxprs(folded)), strict=True)
        return [
            first if _is_same_literal(var, first, others) else var
            for var, (first, *others) in zip(equation.outvars, columns, strict=True)
        ]

    def _loop(self, builder: Builder, equation: Equation) -> list[Atom]:
        loop = Loop.of(equation.invars, equation.params)
        pairs = zip(loop.constant_inputs, loop.constants, strict=True)
        fixed = {var: x for var, x in pairs if value_of(x) is not None and x.aval == var.aval}
        body = rewrite(loop.body, _Folder(self.integers.in_body(loop)), names=fixed)
        loop = replace(loop, body=body)
        if loop.count is not None and not (count := self.integers.of(loop.count)).terms:
            loop = replace(loop, length=loop.length if loop.rows else max(count.offset, 0))
        builder.add(loop.equation(equation, equation.outvars))
        results = list(equation.outvars)
        ends = zip(loop.carries, loop.carry_inputs, loop.carry_outputs, strict=True)
        for place, (start, before, after) in enumerate(ends):
            is_steady = after is before or (
                value_of(start) is not None and _are_equal(start, after)
            )
            if is_steady and start.aval == results[place].aval:
                results[place] = start
        return results


def _logic(name: str, operands: Sequence[Atom], values: list[bool], result: Atom) -> Atom:
    if name in ("and", "or"):
        deciding = name == "or"
        if deciding in values:
            return deciding
        return operands[1 - values.index(not deciding)] if (not deciding) in values else None
    if None in values or not (_is_integer(result) or result.aval.dtype == np.bool_):
        return None
    if name in ("eq", "ne"):
        return (values[0] == values[1]) == (name == "eq")
    is_copy = name in ("convert_element_type", "name", "copy")
    return not values[0] if name == "not" else values[0] if is_copy else None


def _are_equal(this: Atom, that: Atom) -> bool:
    """Floats are left out, as `0.0 == -0.0`."""
    value = value_of(this)
    return this is that or (isinstance(value, int) and value == value_of(that))


def _is_same_literal(result: Atom, first: Atom, others: Sequence[Atom]) -> bool:
    is_literal = value_of(first) is not None and first.aval == result.aval
    return is_literal and all(_are_equal(first, other) for other in others)


def _is_scalar_helper(equation: Equation) -> bool:
    """Such as `jnp.where` or `jnp.clip` on an index."""
    test, *_ = equation.invars or [None]
    is_decided = test is not None and type(value_of(test)) is bool
    is_scalar = all(not getattr(var.aval, "shape", True) for var in equation.outvars)
    is_short = len(equation.params["jaxpr"].eqns) <= _LONGEST_INLINED
    return is_short and (is_scalar or is_decided) and jaxprs.is_plain_call(equation)


def drop_needless_checks(jaxpr: Jaxpr) -> Jaxpr:
    has_loop = any(e.primitive is loop_p for e in jaxprs.equations(jaxpr))
    return rewrite(jaxpr, _Folder(Integers())) if has_loop else jaxpr
