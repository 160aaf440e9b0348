"""Stacking values, of which many may be the rows of an array that a loop has just made."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.arrays import cast_to
from dy2st.ir.jaxprs import ArrayType, Atom, Equation
from dy2st.ir.rewriting import Builder, literal


def stack_type(row: ArrayType, count: int) -> ArrayType:
    return core.unmapped_aval(count, 0, row)


def row_at(stack: Any, index: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)]


def _part(places: range, stack: Any) -> list[Any]:
    part = lax.slice_in_dim(stack, min(places), max(places) + 1)
    return [part if places.step > 0 else lax.rev(part, [0])]


def _as_a_stack(row: Any) -> list[Any]:
    return [lax.expand_dims(row, [0])]


def _joined(array_type: ArrayType, *parts: Any) -> list[Any]:
    return [cast_to(lax.concatenate(parts, 0), array_type)]


def _first_row(stack: Any) -> list[Any]:
    return [lax.squeeze(lax.slice_in_dim(stack, 0, 1), [0])]


class Rows:
    """Remembers which row of which stack each value is that it has cut out."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._places: dict[Atom, tuple[Atom, int]] = {}

    def _emit(self, function: Any, *inputs: Atom) -> Atom:
        dtypes = [atom.aval.dtype for atom in inputs]
        return self._builder.emit(functools.partial(widths.compute_as, dtypes, function), inputs)[0]

    def cut(self, stack: Atom, indices: Sequence[int]) -> list[Atom]:
        """Most are dead code, so their equations are copies and not traced."""
        builder, rows = self._builder, []
        self._emit(_first_row, stack)
        *_, window, squeeze = builder.equations
        rest, origin = stack.aval.shape[1:], (0,) * (stack.aval.ndim - 1)
        for index in indices:
            bounds = {"start_indices": (index, *origin), "limit_indices": (index + 1, *rest)}
            part, row = core.Var(window.outvars[0].aval), core.Var(squeeze.outvars[0].aval)
            builder.add(window.replace([stack], [part], params=window.params | bounds))
            builder.add(squeeze.replace([part], [row]))
            self._places[row] = stack, index
            rows.append(row)
        return rows

    def _place(self, atom: Atom) -> tuple[Atom, int] | None:
        return self._places.get(atom) if isinstance(atom, core.Var) else None

    def count_others(self, atoms: Sequence[Atom]) -> int:
        return sum(self._place(atom) is None for atom in atoms)

    def stacked(self, atoms: Sequence[Atom]) -> Atom:
        """They have one type."""
        array_type = stack_type(atoms[0].aval, len(atoms))
        are_known = all(isinstance(atom, core.Literal) for atom in atoms)
        if are_known and isinstance(array_type.dtype, np.dtype):
            return literal(np.array([atom.val for atom in atoms], array_type.dtype), array_type)
        parts, start = [], 0
        while start < len(atoms):
            if first := self._place(atoms[start]):
                places = self._run(first, atoms[start + 1 :])
                parts.append(self._emit(functools.partial(_part, places), first[0]))
            else:
                parts += self._builder.emit_pure(_as_a_stack, atoms[start])
            start += parts[-1].aval.shape[0]
        return self._emit(functools.partial(_joined, array_type), *parts)

    def _run(self, first: tuple[Atom, int], others: Sequence[Atom]) -> range:
        stack, start = first
        step = -1 if others and self._place(others[0]) == (stack, start - 1) else 1
        count = 1
        while count <= len(others) and self._place(others[count - 1]) == (
            stack,
            start + count * step,
        ):
            count += 1
        return range(start, start + count * step, step)

    def join(self, builder: Builder, equation: Equation) -> list[Atom] | None:
        """The rule for a `stack` or a `concatenate` of such rows."""
        operands, name = equation.invars, equation.primitive.name
        if name not in ("stack", "concatenate") or 2 * self.count_others(operands) > len(operands):
            return None
        if len({atom.aval for atom in operands}) > 1:
            return None
        axis = equation.params["axis" if name == "stack" else "dimension"]
        shape = equation.outvars[0].aval.shape

        def arranged(stack: Any) -> list[Any]:
            order = [*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)]
            return [lax.reshape(lax.transpose(stack, order), shape)]

        return builder.replace(equation, arranged, [self.stacked(operands)])
