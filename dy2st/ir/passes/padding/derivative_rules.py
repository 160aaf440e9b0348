"""The padding rule for calls that have a `custom_jvp` or a `custom_vjp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir import jaxprs, widths
from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import Atom
from dy2st.ir.passes.padding.lengths import Lengths, Padded
from dy2st.ir.passes.padding.step import Rules, Step, shape_of
from dy2st.ir.primitives.at_width import Width
from dy2st.ir.sizes.size import Size

rules = Rules()


class _CustomRule:
    """A call with a derivative rule of its own, which is padded only if it comes to be used.

    By then the trace is over, so the lengths are arguments rather than closed over.
    """

    def __init__(self, step: Step, operands: Sequence[Padded]) -> None:
        known = step.lengths
        self.equation, self.run = step.equation, step.run
        self.shapes, self.result_shapes = step.shapes, step.result_shapes
        self.unknowns = [unknown for unknown in known.values if unknown in step.unknowns]
        self.selections = [
            size for size in known.masks if size.polynomial.unknowns <= step.unknowns
        ]
        self.scattered = [operand.scattered for operand in operands]
        self.is_linear = known.is_linear
        self.moving = [i for i, atom in enumerate(self.equation.invars) if _is_inexact(atom)]
        self.moved = [i for i, atom in enumerate(self.equation.outvars) if _is_inexact(atom)]
        self.result_layouts: list[frozenset[Size]] | None = None

    def lengths_of(self, known: Lengths) -> list[Any]:
        return [*map(known.values.get, self.unknowns), *map(known.masks.get, self.selections)]

    def _lengths(self, arrays: Sequence[Any], is_linear: bool) -> Lengths:
        values = dict(zip(self.unknowns, arrays, strict=False))
        masks = dict(zip(self.selections, arrays[len(values) :], strict=True))
        return Lengths(values, masks, is_linear)

    def primal(self, known: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        inner, lengths = self.equation.params["call_jaxpr"], self._lengths(known, self.is_linear)
        inputs = [*map(Padded, inner.consts), *map(Padded, operands, self.scattered)]
        results = self.run(inner.jaxpr, inputs, lengths)
        if self.result_layouts is None:
            self.result_layouts = [r.scattered.intersection(self.selections) for r in results]
        arranged = map(lengths.arranged, results, self.result_shapes, self.result_layouts)
        return [result.buffer for result in arranged]

    def _call(self, operands: Sequence[Any], moving: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The original call, with other values for its inexact operands."""
        given = dict(enumerate(operands)) | dict(zip(self.moving, moving, strict=True))
        primitive = self.equation.primitive
        results = primitive.bind(*given.values(), **primitive.get_bind_params(self.equation.params))
        return [results[i] for i in self.moved], results

    def _derivative(
        self,
        function: Callable[[Sequence[Any], Sequence[Any]], list[Any]],
        known: Sequence[Any],
        operands: Sequence[Any],
        extra: Sequence[tuple[Any, Atom, frozenset[Size]]],
        layouts: Sequence[frozenset[Size]],
    ) -> list[Any]:
        """Pad `function(operands, extra)`. Each of `extra` has its buffer, type and layout."""
        count = len(operands)
        types = [*jaxprs.types_of(self.equation.invars), *(atom.aval for _, atom, _ in extra)]
        is_wide = any(widths.is_wide(array_type.dtype) for array_type in types)

        def padded() -> list[Any]:
            jaxpr, constants = jaxprs.record(lambda *x: function(x[:count], x[count:]), types)
            lengths = self._lengths(known, is_linear=True)
            inputs = [*map(Padded, constants), *map(Padded, operands, self.scattered)]
            inputs += [Padded(buffer, layout) for buffer, _, layout in extra]
            results, shapes = self.run(jaxpr, inputs, lengths), map(shape_of, jaxpr.outvars)
            return [result.buffer for result in map(lengths.arranged, results, shapes, layouts)]

        with Width(is_wide or widths.user_is_wide()):
            graph = Graph.trace(padded)
        return graph()

    def jvp(self, primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        def push(operands: Sequence[Any], given: Sequence[Any]) -> list[Any]:
            call, moving = functools.partial(self._call, operands), self._moving(operands)
            _, pushed, results = jax.jvp(call, (moving,), (list(given),), has_aux=True)
            return [*results, *pushed]

        assert self.result_layouts is not None
        invars, count = self.equation.invars, len(self.result_layouts)
        extra = [(tangents[1][i], invars[i], self.scattered[i]) for i in self.moving]
        layouts = [*self.result_layouts, *(self.result_layouts[i] for i in self.moved)]
        results = self._derivative(push, *primals, extra, layouts)
        pushed = dict(zip(self.moved, results[count:], strict=True))
        nothing = (np.zeros(np.shape(result), jax.dtypes.float0) for result in results[:count])
        return results[:count], [pushed.get(i, zero) for i, zero in enumerate(nothing)]

    def backward(self, primals: tuple[Any, Any], cotangents: Sequence[Any]) -> tuple[None, Any]:
        def pull(operands: Sequence[Any], given: Sequence[Any]) -> list[Any]:
            call = functools.partial(self._call, operands)
            _, pullback, _ = jax.vjp(call, self._moving(operands), has_aux=True)
            return list(pullback(list(given))[0])

        assert self.result_layouts is not None
        outvars = self.equation.outvars
        extra = [(cotangents[i], outvars[i], self.result_layouts[i]) for i in self.moved]
        pulled = self._derivative(pull, *primals, extra, self._moving(self.scattered))
        by_place = dict(zip(self.moving, pulled, strict=True))
        return None, [by_place.get(i) for i in range(len(self.scattered))]

    def _moving(self, items: Sequence[Any]) -> list[Any]:
        return [items[i] for i in self.moving]


def _is_inexact(atom: Atom) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


@rules.add("custom_jvp_call custom_vjp_call", ordered=None)
def _custom_call(step: Step, *operands: Padded) -> list[Padded]:
    rule = _CustomRule(step, operands)
    function: Any
    if step.equation.primitive.name == "custom_jvp_call":
        function = jax.custom_jvp(rule.primal)
        function.defjvp(rule.jvp)
    else:
        function = jax.custom_vjp(rule.primal)
        function.defvjp(lambda *given: (rule.primal(*given), given), rule.backward)
    results = function(rule.lengths_of(step.lengths), [operand.buffer for operand in operands])
    return [*map(Padded, results, rule.result_layouts or ())]
