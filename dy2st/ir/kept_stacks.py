"""Joining a model's many small arrays once, and not on each call.

A rolled loop over layers starts by concatenating their small arrays, and to dispatch an array costs
more than to copy it. So a direct call makes those stacks on the host, and keeps them for as long as
it is given the very same arrays. If those keep changing, the graph is compiled as it was.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from dy2st.ir import jaxprs, widths
from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import ArrayType, Equation

Program = Callable[..., list[Any]]
_FEWEST_JOINED, _FEWEST_IN_ALL = 16, 64
_MOST_ELEMENTS = 2**21
"""Of one stack, which stays in memory beside its parts."""
_CALLS_TO_REPAY = 10
"""About how many calls with kept stacks save the time that it takes to make them."""
_MOST_DEBT = 16 * _CALLS_TO_REPAY


def _joins_of(graph: Graph) -> list[Equation]:
    """The concatenations of inputs that nothing else reads, if there are enough."""
    jaxpr = graph.jaxpr
    inputs = set(jaxpr.invars[len(graph.constants) :])
    if len(inputs) < _FEWEST_IN_ALL or jax.device_count() > 1 or any(map(jaxprs.is_ref, inputs)):
        return []
    readers = [jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns)]
    uses = Counter(var for atoms in readers for var in jaxprs.variables(atoms))
    joins = [
        e
        for e in jaxpr.eqns
        if e.primitive is lax.concatenate_p
        and len(jaxprs.variables(e.invars)) == len(e.invars) >= _FEWEST_JOINED
        and jaxprs.size_of(e.outvars[0]) <= _MOST_ELEMENTS
        and _is_plain(e.outvars[0].aval)
        and all(var in inputs and uses[var] == 1 for var in e.invars)
    ]
    return joins if sum(len(e.invars) for e in joins) >= _FEWEST_IN_ALL else []


def _is_plain(kind: ArrayType) -> bool:
    """Whether it comes back from NumPy as it is."""
    is_narrow = isinstance(kind.dtype, np.dtype) and not widths.is_wide(kind.dtype)
    return is_narrow and not kind.weak_type


def with_kept_stacks(compile_graph: Callable[[Graph], Program], graph: Graph) -> Program:
    joins = _joins_of(graph)
    return _Stacking(graph, joins, compile_graph) if joins else compile_graph(graph)


class _Stacking:
    """A program of the graph's own inputs and outputs."""

    def __init__(
        self, graph: Graph, joins: list[Equation], compile_graph: Callable[[Graph], Program]
    ) -> None:
        jaxpr, count = graph.jaxpr, len(graph.constants)
        places = {var: place for place, var in enumerate(jaxpr.invars[count:])}
        parts = [var for join in joins for var in join.invars]
        self._parts_of = operator.itemgetter(*map(places.pop, parts))
        self._others = list(places.values())
        invars = [*jaxpr.invars[:count], *places, *(join.outvars[0] for join in joins)]
        body = [e for e in jaxpr.eqns if all(e is not join for join in joins)]
        rest = jaxprs.build(invars, jaxpr.outvars, body, jaxpr)
        self._rest = compile_graph(Graph(rest, graph.constants))
        self._whole = functools.cache(lambda: compile_graph(graph))
        self._joins, self._debt = joins, 0
        self._kept: tuple[Sequence[Any], list[Any]] = [None], []

    def __call__(self, *inputs: Any) -> list[Any]:
        if self._debt > _MOST_DEBT:
            return self._whole()(*inputs)
        parts, (before, stacks) = self._parts_of(inputs), self._kept
        if all(map(operator.is_, parts, before)) and not any(map(type(parts[0]).is_deleted, parts)):
            self._debt = max(self._debt - 1, 0)
        elif stacks := _stacks_of(self._joins, parts):
            self._debt += _CALLS_TO_REPAY
            self._kept = (parts, stacks) if self._debt <= _MOST_DEBT else ([None], [])
        else:
            return self._whole()(*inputs)
        return self._rest(*[inputs[place] for place in self._others], *stacks)


def _stacks_of(joins: list[Equation], parts: Sequence[Any]) -> list[Any]:
    """Empty unless they are JAX's own arrays, of the types that were traced."""
    if not all(isinstance(part, jax.Array) for part in parts):
        return []
    if [*map(jax.typeof, parts)] != [var.aval for join in joins for var in join.invars]:
        return []
    given, device = iter(parts), next((part.sharding for part in parts if part.committed), None)
    with jax.transfer_guard("allow"):  # NumPy joins them, as XLA would have to compile that.
        stacks = [
            np.concatenate([next(given) for _ in join.invars], join.params["dimension"])
            for join in joins
        ]
        return [jax.device_put(stack, device) for stack in stacks]
