"""Dropping the checks that the loops' bounds prove needless.

In `for j in range(i + 1, n)`, `x[j]` asks whether `j` is negative, and a NumPy array whether it is
too large. A comparison that `ir/integers.py` decides becomes a constant, and so does what follows
from it: a select, a branch, a flag that a loop carries, and the loop's own need to stop.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dy2st.ir import jaxprs
from dy2st.ir.integers import Integers, compare, is_integer
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, constants_of, literal, renamed, rewrite, value_of

_LONGEST_INLINED = 12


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
        if is_integer(result) and value_of(result) is None:  # On a mesh it may stay a literal.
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
        if name in ("lt", "le", "gt", "ge", "eq", "ne") and all(map(is_integer, operands)):
            return compare(name, self.integers.of(operands[0]) - self.integers.of(operands[1]))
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
            folder = _Folder(self.integers.inside(arm.invars, operands))
            return rewrite(arm, folder, names=_literals(arm.invars, operands))

        folded = jaxprs.with_inner(equation, fold)
        builder.add(folded)
        given = [
            renamed(arm.outvars, dict(zip(arm.invars, operands, strict=True)))
            for arm in jaxprs.inner_jaxprs(folded)
        ]
        columns, outside = zip(*given, strict=True), set(jaxprs.variables(operands))
        return [
            first if _is_shared(var, first, others, outside) else var
            for var, (first, *others) in zip(equation.outvars, columns, strict=True)
        ]

    def _loop(self, builder: Builder, equation: Equation) -> list[Atom]:
        loop = Loop.of(equation.invars, equation.params)
        fixed = _literals(loop.constant_inputs, loop.constants)
        loop = self._with_folded_body(loop, fixed)
        while found := {var: x for var, x in _steady(loop).items() if _is_new(var, x, fixed)}:
            fixed |= found
            loop = self._with_folded_body(loop, fixed)
        if loop.count is not None and not (count := self.integers.of(loop.count)).terms:
            loop = replace(loop, length=loop.length if loop.rows else max(count.offset, 0))
        builder.add(loop.equation(equation, equation.outvars))
        results, steady = list(equation.outvars), _steady(loop)
        results[: len(loop.carries)] = map(steady.get, loop.carry_inputs, results)
        return results

    def _with_folded_body(self, loop: Loop, fixed: dict[Atom, Atom]) -> Loop:
        folder = _Folder(self.integers.in_body(loop))
        return replace(loop, body=rewrite(loop.body, folder, names=fixed))


def _literals(inputs: Sequence[Atom], operands: Sequence[Atom]) -> dict[Atom, Atom]:
    pairs = zip(inputs, operands, strict=True)
    return {var: x for var, x in pairs if value_of(x) is not None and x.aval == var.aval}


def _steady(loop: Loop) -> dict[Atom, Atom]:
    """The carries that no trip changes, each with its first value."""
    ends = zip(loop.carries, loop.carry_inputs, loop.carry_outputs, strict=True)
    return {
        before: start
        for start, before, after in ends
        if start.aval == before.aval
        and (after is before or (value_of(start) is not None and _are_equal(start, after)))
    }


def _is_new(var: Atom, start: Atom, fixed: dict[Atom, Atom]) -> bool:
    """Such as the flag of an error that cannot happen, which the loops inside have yet to learn."""
    return var not in fixed and type(value_of(start)) is bool


def _logic(name: str, operands: Sequence[Atom], values: list[bool], result: Atom) -> Atom:
    if name in ("and", "or"):
        deciding = name == "or"
        if deciding in values:
            return deciding
        return operands[1 - values.index(not deciding)] if (not deciding) in values else None
    if None in values or not (is_integer(result) or result.aval.dtype == np.bool_):
        return None
    if name in ("eq", "ne"):
        return (values[0] == values[1]) == (name == "eq")
    is_copy = name in ("convert_element_type", "name", "copy")
    return not values[0] if name == "not" else values[0] if is_copy else None


def _are_equal(this: Atom, that: Atom) -> bool:
    """Floats are left out, as `0.0 == -0.0`."""
    value = value_of(this)
    return this is that or (isinstance(value, int) and value == value_of(that))


def _is_shared(result: Atom, first: Atom, others: Sequence[Atom], outside: set[Atom]) -> bool:
    """Whether all arms give one literal, or hand back one operand."""
    is_known = value_of(first) is not None or not outside.isdisjoint(jaxprs.variables([first]))
    return is_known and first.aval == result.aval and all(_are_equal(first, x) for x in others)


def _is_scalar_helper(equation: Equation) -> bool:
    """Such as `jnp.where` or `jnp.clip` on an index, or the taking of a row."""
    test, *_ = equation.invars or [None]
    is_decided = test is not None and type(value_of(test)) is bool
    is_scalar = all(not getattr(var.aval, "shape", True) for var in equation.outvars)
    is_short = len(equation.params["jaxpr"].eqns) <= _LONGEST_INLINED
    has_index = any(is_integer(var) for var in jaxprs.variables(equation.invars))
    return is_short and (is_scalar or is_decided or has_index) and jaxprs.is_plain_call(equation)


def drop_needless_checks(jaxpr: Jaxpr) -> Jaxpr:
    has_loop = any(e.primitive is loop_p for e in jaxprs.equations(jaxpr))
    return rewrite(jaxpr, _Folder(Integers())) if has_loop else jaxpr
