"""Keeping a value that the result does not use from putting NaN into a gradient.

    n = norm(x)         # At zero its slope is NaN, and Python never gets to use it.
    if n > 1:
        x = x / n

A *fork* is an operation that may drop a value: a staged branch, choice or loop. `_Plan` finds the
operations whose results a fork may drop, and puts as few gates as will do before them. `_Threader`
then gives each value the token that the gates need: see `primitives/gates.py`.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs, paths
from dy2st.ir.arrays import spec
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.primitives.gates import finish_p, gate_p
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, everywhere, literal, renamed
from dy2st.ir.sizes.size import is_bounded

_TOKEN = spec((), np.float32)
_NO_TOKEN = literal(0, _TOKEN)
_BOUNDED = frozenset(
    """abs add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice gather max min name neg pad reduce_precision reduce_sum reshape rev
    select_n slice split squeeze stack sub transpose""".split()
)
"""Their slopes are finite, whatever their operands."""


def _has_slope(atom: Atom) -> bool:
    return isinstance(atom, core.Var) and _is_inexact(atom)


def _is_inexact(atom: Atom) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _is_steep(equation: Equation) -> bool:
    if equation.primitive.name == "jit":
        return any(_is_steep(e) for e in equation.params["jaxpr"].eqns)
    return equation.primitive.name not in _BOUNDED and any(map(_is_inexact, equation.outvars))


class _Plan:
    """Which operands of a jaxpr's equations need a gate.

    Each use by a fork, and each output, is a bit. A value's bits are the uses that it leads to, so
    two values with the same bits are used or dropped together, and need no gate between them.
    """

    def __init__(self, jaxpr: Jaxpr, may_be_dropped: Sequence[bool]) -> None:
        self.makers = {var: e for e in jaxpr.eqns for var in e.outvars}
        self.uses: dict[Atom, int] = defaultdict(int)
        self.gated: set[tuple[Equation, Atom]] = set()
        self._count = self._doubtful = 0
        for atom, is_doubtful in zip(jaxpr.outvars, may_be_dropped, strict=True):
            self._use(atom, is_doubtful)
        for equation in reversed(jaxpr.eqns):
            if uses := self.uses_of(equation):
                for var in filter(_has_slope, equation.invars):
                    if self.is_fork(equation):
                        self._use(var, True)
                    else:
                        self.uses[var] |= uses
        self._place_gates(jaxpr)

    def _use(self, atom: Atom, is_doubtful: bool) -> None:
        if _has_slope(atom):
            self.uses[atom] |= 1 << self._count
            self._doubtful |= is_doubtful << self._count
            self._count += 1

    def uses_of(self, equation: Equation) -> int:
        if equation.primitive.name == "stop_gradient":
            return 0
        return functools.reduce(operator.or_, (self.uses[var] for var in equation.outvars), 0)

    def may_be_dropped(self, var: Atom) -> bool:
        return bool(self.uses[var] & self._doubtful)

    def is_fork(self, equation: Equation) -> bool:
        is_own = equation.primitive is loop_p or paths.is_staged_choice(equation, self.makers)
        return is_own or self.takes_rows(equation)

    def takes_rows(self, equation: Equation) -> bool:
        """Whether it cuts rows out of what a loop stacked, which are separate values in Python."""
        maker = self.makers.get(equation.invars[0]) if equation.primitive.name == "slice" else None
        if maker is None or maker.primitive is not loop_p:
            return False
        carries = Loop.of(maker.invars, maker.params).carries
        return equation.invars[0] in maker.outvars[len(carries) :]

    def _place_gates(self, jaxpr: Jaxpr) -> None:
        spoiled: set[Atom] = set()  # Their cotangents may be NaN when they are dropped.
        for equation in reversed(jaxpr.eqns):
            uses = self.uses_of(equation)
            if not uses & self._doubtful or self.is_fork(equation):
                continue
            if _is_steep(equation) or not spoiled.isdisjoint(equation.outvars):
                for var in filter(_has_slope, equation.invars):
                    maker = self.makers.get(var)
                    is_simple = maker and len(maker.outvars) == 1 and not self.is_fork(maker)
                    if is_simple and self.uses[var] == uses:
                        spoiled.add(var)
                    else:
                        self.gated.add((equation, var))


class _Threader(Builder):
    """Copies a jaxpr, adding its gates and a token for each value that comes after one."""

    def __init__(self, jaxpr: Jaxpr, may_be_dropped: Sequence[bool], chain: Atom) -> None:
        super().__init__()
        self.jaxpr, self.plan, self.chain = jaxpr, _Plan(jaxpr, may_be_dropped), chain
        self.tokens: dict[Atom, Atom] = {}
        self.extra_inputs: list[Atom] = []
        self.has_gates = bool(self.plan.gated)
        self._gates: dict[tuple[Atom, int], Atom] = {}

    def token(self, atom: Atom) -> Atom:
        return self.tokens.get(atom, _NO_TOKEN) if isinstance(atom, core.Var) else _NO_TOKEN

    def copy(self) -> None:
        for equation in self.jaxpr.eqns:
            if not self.plan.uses_of(equation):
                self.add(equation)
            elif equation.primitive is loop_p:
                self._loop(equation)
            elif not self.plan.is_fork(equation):
                self._plain(equation)
            elif equation.primitive is core.primitives.cond_p:
                self._branch(equation)
            else:
                self._choice(equation)

    def _bind(self, primitive: Any, inputs: list[Atom], types: Any, **params: Any) -> list[Atom]:
        outputs = [core.Var(array_type) for array_type in types]
        self.add(core.new_jaxpr_eqn(inputs, outputs, primitive, params, core.no_effects))
        return outputs

    def _gate(self, var: Atom, uses: int) -> Atom:
        if (var, uses) not in self._gates:
            inputs = [var, self.whole_token(var), self.chain]
            gated, token, self.chain = self._bind(gate_p, inputs, jaxprs.types_of(inputs))
            self._gates[var, uses], self.tokens[gated] = gated, token
        return self._gates[var, uses]

    def whole_token(self, atom: Atom) -> Atom:
        """Stacked rows have a token each."""
        token = self.token(atom)
        return self.emit(lambda rows: [rows.sum()], [token])[0] if token.aval.shape else token

    def _plain(self, equation: Equation) -> None:
        uses, read = self.plan.uses_of(equation), jaxprs.variables(equation.invars)
        names = {var: self._gate(var, uses) for var in read if (equation, var) in self.plan.gated}
        inputs = renamed(equation.invars, names)
        self.add(equation.replace(invars=inputs) if names else equation)
        if tokens := jaxprs.variables([self.whole_token(atom) for atom in inputs]):
            token = functools.reduce(
                lambda *pair: self._bind(lax.add_p, list(pair), [_TOKEN])[0], tokens
            )
            self.tokens.update(dict.fromkeys(filter(_has_slope, equation.outvars), token))

    def _choice(self, equation: Equation) -> None:
        self.add(equation)
        [result], (first, *cases) = equation.outvars, equation.invars
        if not jaxprs.variables([self.token(atom) for atom in equation.invars]):
            return
        if equation.primitive is lax.select_n_p:
            inputs = [first, *map(self.whole_token, cases)]
            [self.tokens[result]] = self._bind(lax.select_n_p, inputs, [_TOKEN])
        else:
            names = "start_indices", "limit_indices", "strides"
            bounds = [equation.params[name] and equation.params[name][:1] for name in names]
            [self.tokens[result]] = self.emit(
                lambda rows: [lax.slice(rows, *bounds).sum()], [self.token(first)]
            )

    def _inner(self, jaxpr: Jaxpr, inputs: Sequence[Atom], dropped: list[bool]) -> "_Threader":
        """Thread a nested jaxpr, in which `inputs` get tokens from outside."""
        inner = _Threader(jaxpr, dropped, core.Var(_TOKEN))
        inner.tokens = {var: core.Var(_TOKEN) for var in inputs}
        inner.extra_inputs = [*inner.tokens.values(), inner.chain]
        inner.copy()
        self.has_gates |= inner.has_gates
        return inner

    def _branch(self, equation: Equation) -> None:
        operands, arms = equation.invars[1:], equation.params["branches"]
        fed = [i for i, atom in enumerate(operands) if self.token(atom) is not _NO_TOKEN]
        given = [i for i, var in enumerate(equation.outvars) if self.plan.uses[var]]
        dropped = [self.plan.may_be_dropped(var) for var in equation.outvars]
        inners = [self._inner(a.jaxpr, [a.jaxpr.invars[i] for i in fed], dropped) for a in arms]
        if not fed and not any(inner.has_gates for inner in inners):
            return self.add(equation)
        branches = []
        for arm, inner in zip(arms, inners, strict=True):
            old = arm.jaxpr
            outputs = [*old.outvars, *(inner.whole_token(old.outvars[i]) for i in given)]
            inputs = [*old.invars, *inner.extra_inputs]
            jaxpr = jaxprs.build(inputs, [*outputs, inner.chain], inner.equations, old)
            branches.append(core.ClosedJaxpr(jaxpr, []))
        inputs = [*equation.invars, *(self.whole_token(operands[i]) for i in fed), self.chain]
        *tokens, self.chain = extra = [core.Var(_TOKEN) for _ in range(len(given) + 1)]
        self.tokens.update(zip([equation.outvars[i] for i in given], tokens, strict=True))
        params = equation.params | {"branches": tuple(branches)}
        self.add(equation.replace(inputs, [*equation.outvars, *extra], params=params))

    def _loop(self, equation: Equation) -> None:
        loop = Loop.of(equation.invars, equation.params)
        old, split = loop.body, len(loop.carries)
        fed = [i for i, atom in enumerate(loop.constants) if self.token(atom) is not _NO_TOKEN]
        carried = [i for i, var in enumerate(loop.carry_inputs) if _is_inexact(var)]
        rows = [i for i, atom in enumerate(loop.rows) if _is_inexact(atom)]
        inputs = [loop.constant_inputs[i] for i in fed] + [loop.carry_inputs[i] for i in carried]
        inner = self._inner(old, inputs, [True] * len(old.outvars))
        if not inner.has_gates and not jaxprs.variables([*map(self.token, equation.invars)]):
            return self.add(equation)
        fixed, moving = inner.extra_inputs[: len(fed)], inner.extra_inputs[len(fed) :]
        inputs = [*loop.constant_inputs, *fixed, *loop.trip_inputs, *loop.carry_inputs, *moving]
        outputs = [*old.outvars[: 1 + split]]
        outputs += [*(inner.whole_token(loop.carry_outputs[i]) for i in carried), inner.chain]
        outputs += [*loop.rows, *(inner.whole_token(loop.rows[i]) for i in rows)]
        starts = [*(self.whole_token(loop.carries[i]) for i in carried), self.chain]
        threaded = replace(
            loop,
            body=jaxprs.build(inputs, outputs, inner.equations, old),
            constants=[*loop.constants, *(self.whole_token(loop.constants[i]) for i in fed)],
            carries=[*loop.carries, *starts],
        )
        *ends, self.chain = extra = [core.Var(_TOKEN) for _ in starts]
        stacked = [core.Var(spec((loop.length,), _TOKEN.dtype)) for _ in rows]
        results = equation.outvars
        self.tokens.update(zip([results[i] for i in carried], ends, strict=True))
        self.tokens.update(zip([results[split + i] for i in rows], stacked, strict=True))
        outputs = [*results[:split], *extra, *results[split:], *stacked]
        self.add(threaded.equation(equation, outputs))

    def finish(self) -> Jaxpr:
        results = jaxprs.variables([atom for atom in self.jaxpr.outvars if _has_slope(atom)])
        inputs = [*results, *map(self.whole_token, results), self.chain]
        finished = self._bind(finish_p, inputs, jaxprs.types_of(results))
        outputs = renamed(self.jaxpr.outvars, dict(zip(results, finished, strict=True)))
        return self.jaxpr.replace(eqns=self.equations, outvars=outputs)


def gate_unused_slopes(jaxpr: Jaxpr) -> Jaxpr:
    has_forks = any(e.primitive is loop_p or paths.is_mark(e) for e in jaxpr.eqns)
    is_unpadded = any(is_bounded(getattr(var.aval, "shape", ())) for var in jaxpr.invars)
    if not has_forks or is_unpadded or not _tokens_can_follow(jaxpr):
        return jaxpr
    threader = _Threader(jaxpr, [False] * len(jaxpr.outvars), _NO_TOKEN)
    threader.copy()
    return threader.finish() if threader.has_gates else jaxpr


def _without_gate(_: Builder, equation: Equation) -> list[Atom] | None:
    is_identity = equation.primitive in (gate_p, finish_p)
    return list(equation.invars[: len(equation.outvars)]) if is_identity else None


drop_gates = everywhere(_without_gate)
"""For the gates of a graph that was finished under the user's own `jit` or `vmap`."""


def _tokens_can_follow(jaxpr: Jaxpr) -> bool:
    """Not through a mutable array, nor under `shard_map`, where types say which values vary."""
    atoms = (atom for e in jaxprs.equations(jaxpr) for atom in (*e.invars, *e.outvars))
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    return not is_manual and all(type(atom.aval) is jax.core.ShapedArray for atom in atoms)
