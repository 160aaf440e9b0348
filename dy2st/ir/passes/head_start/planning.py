"""Finding an inner loop whose start can be told, for any outer trip, before that trip is made."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.arrays import has_kind
from dy2st.ir.integers import Integers
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.head_start.costs import fits_lanes, gains_from_lanes, reached_from
from dy2st.ir.passes.selects import if_chosen, select_all_arms
from dy2st.ir.passes.updates import updates_behind
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, constants_of, literal, without_calls

Path = list[tuple[Equation, int]]
"""The branches around an inner loop, each with the number of its arm, and then the loop."""
_FEWEST_STEPS, _MOST_IN_ARMS, _MOST_TRIED = 8, 96, 4
_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type dynamic_slice gather reduce_precision
    reshape select_n slice squeeze""".split()
)


@dataclass
class Plan:
    """One head start: the two loops, and how a lane begins."""

    outer: Loop
    path: Path
    inner: Loop
    """As the lanes run it: with no branch, and without what is the same on all its trips."""
    start: Jaxpr
    """From the outer body's inputs to the operands of `inner`, and then the `guessed` ones."""
    vary: Loop
    """For each operand of `inner`, whether it differs between the lanes."""
    guessed: list[int]
    """The places of the loop's own operands that a trip may find to be other than its lane's. They
    follow from what the outer loop carries, or from floats, which may round otherwise."""


def plan_of(outer: Loop) -> Plan | None:
    paths = [*itertools.islice(_paths(outer.body), _MOST_TRIED)]
    atoms = (atom for equation in jaxprs.equations(outer.body) for atom in equation.invars)
    if outer.count is None or not paths or any(map(jaxprs.is_ref, atoms)):
        return None
    return next(filter(None, (_plan(outer, path) for path in paths)), None)


def _paths(jaxpr: Jaxpr) -> Iterator[Path]:
    for equation in jaxpr.eqns:
        if equation.primitive is loop_p and _may_be_begun(equation):
            yield [(equation, 0)]
        elif equation.primitive is core.primitives.cond_p and len(equation.params) == 1:
            for number, arm in enumerate(equation.params["branches"]):
                yield from ([(equation, number), *rest] for rest in _paths(arm.jaxpr))


def _may_be_begun(equation: Equation) -> bool:
    """Every lane would compute both arms of its branches, so those must be small."""
    loop = Loop.of(equation.invars, equation.params)
    if equation.effects or loop.rows or (type(loop.length) is int and loop.length < _FEWEST_STEPS):
        return False
    branches = (e for e in loop.body.eqns if e.primitive is core.primitives.cond_p)
    arms = (arm for branch in branches for arm in jaxprs.inner_jaxprs(branch))
    is_small = sum(1 for arm in arms for _ in jaxprs.equations(arm)) <= _MOST_IN_ARMS
    return is_small and all(e.primitive is not loop_p for e in jaxprs.equations(loop.body))


def _plan(outer: Loop, path: Path) -> Plan | None:
    builder, split = Builder(), len(outer.constants)
    operands = _operands(builder, outer.body, outer.body.invars, path)
    loop = Loop.of(operands, path[-1][0].params)
    if min(loop.index.aval.dtype.itemsize, outer.index.aval.dtype.itemsize) < 4:
        return None
    inner = _without_steady_part(builder, replace(loop, body=_flat(loop.body)))
    outputs = [*inner.operands, *operands]
    body = _leading_to(outputs, builder.equations)
    read = set(jaxprs.variables([*(atom for e in body for atom in e.invars), *outputs]))
    carried = [place for place, var in enumerate(outer.carry_inputs) if var in read]
    if any(e.effects for e in body) or not all(_can_be_guessed(outer, i) for i in carried):
        return None
    start = _flat(jaxprs.build(outer.body.invars, outputs, body, outer.body))
    index, size = start.invars[split], len(inner.operands)
    vary = Loop.of(jaxprs.depends_on(start, [index])[:size], inner.params)
    doubtful = _doubtful(start, index, start.invars[split + 3 :])
    guessed = [i for i, x in enumerate(start.outvars[size:]) if i and _is_in(x, doubtful)]
    varying = [index, *jaxprs.variables([start.outvars[size + place] for place in guessed])]
    if not (any(vary.operands) and fits_lanes(start, varying)):
        return None
    kept = [*start.outvars[:size], *(start.outvars[size + place] for place in guessed)]
    start = jaxprs.build(start.invars, kept, start.eqns, start)
    is_gain = gains_from_lanes(inner, vary.constants)
    return Plan(outer, path, inner, start, vary, guessed) if is_gain else None


def _can_be_guessed(outer: Loop, place: int) -> bool:
    """A flag, such as "nothing has raised", or an array of which each trip has its own part."""
    carry, body = outer.carry_inputs[place], outer.body
    if not carry.aval.shape:
        return bool(carry.aval.dtype == bool)
    makers = {var: equation for equation in body.eqns for var in equation.outvars}
    writes, base = updates_behind(outer.carry_outputs[place], makers)
    reads = [e for e in body.eqns if carry in jaxprs.variables(e.invars) and e not in writes]
    if base is not carry or any(e.primitive is not lax.dynamic_slice_p for e in reads):
        return False
    integers = Integers().in_body(outer)
    for equation in body.eqns:
        integers.learn(equation)
    [index] = integers.of(outer.index).terms
    corners = [[*map(integers.of, e.invars[1 + (e in writes) :])] for e in (*reads, *writes)]
    is_moving = any(index in start.terms for start in corners[0])
    return is_moving and all(corner == corners[0] for corner in corners)


def _flat(jaxpr: Jaxpr) -> Jaxpr:
    return select_all_arms(without_calls(jaxpr))


def _is_in(atom: Atom, variables: set[Atom]) -> bool:
    return isinstance(atom, core.Var) and atom in variables


def _doubtful(start: Jaxpr, index: Atom, carries: Sequence[Atom]) -> set[Atom]:
    """What may come out otherwise when it is computed early, and for many lanes at once."""
    computed = (var for e in start.eqns if e.primitive.name not in _MOVES for var in e.outvars)
    varying = reached_from([index], start.eqns)
    rounded = [var for var in computed if var in varying and not has_kind(var.aval, "biu?")]
    return reached_from([*carries, *rounded], start.eqns)


def _operands(builder: Builder, jaxpr: Jaxpr, inputs: Sequence[Atom], path: Path) -> list[Atom]:
    """Add what gives the inner loop its operands. It is entered only if its arms are taken."""
    (equation, number), *rest = path
    before = [*itertools.takewhile(lambda other: other is not equation, jaxpr.eqns)]
    start = jaxprs.build(jaxprs.inputs_of(jaxpr), equation.invars, before, jaxpr)
    first, *operands = builder.inline(start, inputs)
    if not rest:
        return [first, *operands]
    arm = equation.params["branches"][number]
    enters, *operands = _operands(builder, arm.jaxpr, [*constants_of(arm), *operands], rest)
    return [*builder.emit_pure(if_chosen, enters, first, literal(number, first.aval)), *operands]


def _without_steady_part(builder: Builder, loop: Loop) -> Loop:
    """That is added before the loop. Mostly it is a read by the outer index, such as `x[i]`."""
    body, split = loop.body, len(loop.constants)
    changing = reached_from(body.invars[split:], body.eqns)
    inside = [e for e in body.eqns if not changing.isdisjoint(e.outvars)]
    read = jaxprs.variables([*(atom for e in inside for atom in e.invars), *body.outvars])
    steady = [var for var in read if var not in changing]
    before = jaxprs.build(loop.constant_inputs, steady, _leading_to(steady, body.eqns), body)
    body = jaxprs.build([*steady, *body.invars[split:]], body.outvars, inside, body)
    return replace(loop, body=body, constants=builder.inline(before, loop.constants))


def _leading_to(outputs: Sequence[Atom], body: Sequence[Equation]) -> list[Equation]:
    """Unlike JAX's pruning, it drops effects too."""
    needed, backwards = set(jaxprs.variables(outputs)), []
    for equation in reversed(body):
        if not needed.isdisjoint(equation.outvars):
            backwards.append(equation)
            needed.update(jaxprs.variables(equation.invars))
    return backwards[::-1]
