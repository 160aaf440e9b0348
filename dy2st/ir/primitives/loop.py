"""A loop as one node of the graph, which keeps its index, bounds and carries for the passes.

    index, going = 0, enters
    while going and index < count:
        going, *carries, *rows = body(*constants, index, going, first_run, *carries)
        index += 1
    return *carries, *stacked rows

The body's `going` is false only where a trip that Python would not make is computed anyway, as
under `vmap`. `first_run` is false while a derivative replays a trip. Both are masks for effects.
The node has no rules of JAX's: a pass turns it into `scan` or the reversible `while`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import ArrayType, Atom, Equation, Jaxpr
from dy2st.ir.rewriting import value_of

loop_p = core.Primitive("dy2st_loop")
loop_p.multiple_results = True


@dataclass(frozen=True)
class Loop:
    """The parts of a loop node. The operands are atoms in an equation, and arrays when bound."""

    body: Jaxpr
    enters: Any
    """A boolean: whether there is a first trip."""
    count: Any
    """An integer of the index's type, the most trips that it makes; or None."""
    constants: Sequence[Any]
    carries: Sequence[Any]
    length: Any = None
    """`count` as a Python integer or a free size, if it is one. Rows need it. Those of trips
    that were not made hold any values."""

    @classmethod
    def of(cls, operands: Sequence[Any], params: dict[str, Any]) -> "Loop":
        """From an equation's `invars` and `params`, or what a rule is given."""
        enters, *rest = operands
        count = rest.pop(0) if params["is_counted"] else None
        split = params["num_constants"]
        return cls(params["body"], enters, count, rest[:split], rest[split:], params["length"])

    @property
    def operands(self) -> list[Any]:
        bounds = [self.enters] if self.count is None else [self.enters, self.count]
        return [*bounds, *self.constants, *self.carries]

    @property
    def params(self) -> dict[str, Any]:
        return {
            "body": self.body,
            "length": self.length,
            "is_counted": self.count is not None,
            "num_constants": len(self.constants),
        }

    def bind(self) -> list[Any]:
        return list(loop_p.bind(*self.operands, **self.params))

    def equation(self, like: Equation, outputs: Sequence[Atom]) -> Equation:
        effects = self.body.effects
        return like.replace(self.operands, list(outputs), params=self.params, effects=effects)

    @property
    def constant_inputs(self) -> list[Atom]:
        return list(self.body.invars[: len(self.constants)])

    @property
    def index(self) -> Atom:
        return self.body.invars[len(self.constants)]

    @property
    def trip_inputs(self) -> list[Atom]:
        """The body's `index`, `going` and `first_run`."""
        return list(self.body.invars[len(self.constants) :][:3])

    @property
    def carry_inputs(self) -> list[Atom]:
        return list(self.body.invars[len(self.constants) + 3 :])

    @property
    def carry_outputs(self) -> list[Atom]:
        return list(self.body.outvars[1 : 1 + len(self.carries)])

    @property
    def rows(self) -> list[Atom]:
        return list(self.body.outvars[1 + len(self.carries) :])

    @property
    def may_stop(self) -> bool:
        """Whether a trip can end the loop before its count."""
        return value_of(self.body.outvars[0]) is not True

    @property
    def result_types(self) -> list[ArrayType]:
        rows = [core.unmapped_aval(self.length, 0, row.aval) for row in self.rows]
        return [*jaxprs.types_of(self.carry_inputs), *rows]


def _abstract_evaluate(*types: ArrayType, **params: Any) -> tuple[list[ArrayType], Any]:
    loop = Loop.of(types, params)
    return loop.result_types, loop.body.effects


def _prune(used_outputs: list[bool], *rest: Any) -> tuple[list[bool], Equation | None]:
    """Drop the carries that no result, effect or exit needs on any later trip."""
    equation = rest[-1]  # From JAX 0.12 the live mutable arrays come before it.
    loop = Loop.of(equation.invars, equation.params)
    if not any(used_outputs) and not equation.effects:
        return [False] * len(equation.invars), None
    split, first = len(loop.constants), len(loop.constants) + 3
    kept, rows = list(used_outputs[: len(loop.carries)]), used_outputs[len(loop.carries) :]
    while True:
        forced = [False] * split + [True] * 3 + kept
        body, used = partial_eval.dce_jaxpr(loop.body, [True, *kept, *rows], forced)
        if list(used[first:]) == kept:
            break
        kept = list(used[first:])
    constants = list(itertools.compress(loop.constants, used[:split]))
    carries = list(itertools.compress(loop.carries, kept))
    outputs = list(itertools.compress(equation.outvars, [*kept, *rows]))
    pruned = replace(loop, body=body, constants=constants, carries=carries)
    bounds = [True] * (1 + (loop.count is not None))
    return [*bounds, *used[:split], *kept], pruned.equation(equation, outputs)


loop_p.def_effectful_abstract_eval(_abstract_evaluate)
partial_eval.dce_rules[loop_p] = _prune
