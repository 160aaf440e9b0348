"""Replaying a graph on buffers, with a rule for each operation that involves a `Size`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import cast, cast_to
from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.lengths import Lengths, Padded, Undefined
from dy2st.ir.passes.padding.step import NoRule, Rule, Step, every_size, shape_of
from dy2st.ir.passes.padding.tiers import Tiers, tiers_of
from dy2st.ir.primitives import bounded
from dy2st.ir.primitives.at_width import Width
from dy2st.ir.sizes.polynomials import Unknown
from dy2st.ir.sizes.size import Size, as_dim, is_bounded, limiting_rooms, room_for


def _sizes_in(values: Sequence[Any]) -> list[Size]:
    sizes = []
    for value in values:
        if type(value) is Size:
            sizes.append(value)
        elif isinstance(value, (tuple, list)) and value:
            sizes += _sizes_in(value)
    return sizes


def _unknowns_of(equation: Equation) -> frozenset[Unknown] | None:
    """None if it has nothing to do with sizes."""
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]
    sizes = _sizes_in([*shapes, *equation.params.values()])
    found = [size.polynomial.original.unknowns for size in sizes]
    found += [inner for j in jaxprs.inner_jaxprs(equation) if (inner := unknowns_in(j)) is not None]
    if equation.primitive is bounded.define_p:
        found.append(frozenset([equation.params["unknown"]]))
    return frozenset().union(*found) if found else None


@jaxprs.once_per_jaxpr
def unknowns_in(jaxpr: Jaxpr) -> frozenset[Unknown] | None:
    """None if the jaxpr needs no padding."""
    ends = [getattr(atom.aval, "shape", ()) for atom in jaxprs.inputs_of(jaxpr)]
    found = [size.polynomial.original.unknowns for size in _sizes_in(ends)]
    found += [own for equation in jaxpr.eqns if (own := _unknowns_of(equation)) is not None]
    return frozenset().union(*found) if found else None


def pad_graph(graph: Graph, rules: Mapping[str, Rule], is_root: bool) -> Graph:
    jaxpr = graph.jaxpr
    if (unknowns := unknowns_in(jaxpr)) is None:
        return graph
    outer = sorted(
        () if is_root else unknowns - _defined_in(jaxpr.eqns), key=lambda unknown: unknown.number
    )
    values = {unknown: bounded.length(as_dim(unknown)) for unknown in outer}
    constants = [
        bounded.buffer_of(value) if is_bounded(getattr(var.aval, "shape", ())) else value
        for var, value in zip(jaxpr.invars, graph.constants, strict=False)
    ]

    # The root runs once a call, and on an accelerator a `switch` waits for the host.
    may_tier = not is_root and jax.default_backend() == "cpu"

    def run(*inputs: Any) -> list[Any]:
        lengths = Lengths(dict(values))
        given = [*map(Padded, (*constants, *inputs))]
        results = _Interpreter(rules).run(jaxpr, given, lengths, may_tier)
        packed = []
        for result, atom in zip(results, jaxpr.outvars, strict=True):
            with _width_for([atom]):
                packed.append(lengths.arranged(result, shape_of(atom), ()).buffer)
        return packed

    return Graph.trace(run, *jaxprs.types_of(jaxpr.invars[len(constants) :]))


def _live_equations(jaxpr: Jaxpr) -> list[Equation]:
    """An attempt that a question about sizes cut short leaves dead ones, which may have no rule.

    JAX's own pruning would drop the definitions of sizes, which have no results.
    """
    needed, live = set(jaxprs.variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        is_kept = equation.effects or _defined_in([equation])
        if is_kept or not needed.isdisjoint(equation.outvars):
            needed.update(jaxprs.variables(equation.invars))
            live.append(equation)
    return live[::-1]


def _defined_in(equations: Sequence[Equation]) -> set[Unknown]:
    own = {e.params["unknown"] for e in equations if e.primitive is bounded.define_p}
    inner = (jaxpr for equation in equations for jaxpr in jaxprs.inner_jaxprs(equation))
    return own.union(*(_defined_in(jaxpr.eqns) for jaxpr in inner if unknowns_in(jaxpr)))


def _width_for(atoms: Sequence[Atom]) -> Width:
    is_wide = any(widths.is_wide(getattr(atom.aval, "dtype", None)) for atom in atoms)
    return Width(is_wide or widths.user_is_wide())


def _read(atoms: Sequence[Atom], values: Mapping[Atom, Padded]) -> list[Padded]:
    return [values[atom] if isinstance(atom, core.Var) else Padded(atom.val) for atom in atoms]


class _Interpreter:
    """Evaluates a graph on padded buffers, with one rule for each primitive."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules

    def run(
        self, jaxpr: Jaxpr, inputs: Sequence[Padded], lengths: Lengths, may_tier: bool = False
    ) -> list[Padded]:
        values = dict(zip(jaxprs.inputs_of(jaxpr), inputs, strict=True))
        equations = _live_equations(jaxpr)
        if may_tier and (tiers := tiers_of(equations, [*values], jaxpr.outvars)):
            self._run_each(tiers.before, values, lengths)
            values.update(zip(tiers.results, self._switch(tiers, values, lengths), strict=True))
            equations = tiers.after
        self._run_each(equations, values, lengths)
        return _read(jaxpr.outvars, values)

    def _switch(self, tiers: Tiers, values: dict[Atom, Padded], lengths: Lengths) -> list[Padded]:
        def arm(limit: int | None) -> list[Any]:
            own = dict(values)
            with limiting_rooms(limit):
                self._run_each(tiers.group, own, lengths.for_other_rooms())
            return [cast_to(own[var].buffer, var.aval) for var in tiers.results]

        longest = functools.reduce(lax.max, [buffers.as_length(lengths.of(n)) for n in tiers.sizes])
        index = sum(buffers.as_length(longest > small) for small in tiers.rooms)
        arms = [functools.partial(jaxprs.call_recording, arm, n) for n in (*tiers.rooms, None)]
        with _width_for([atom for e in tiers.group for atom in (*e.invars, *e.outvars)]):
            return [*map(Padded, lax.switch(index, arms))]

    def _run_each(
        self, equations: Sequence[Equation], values: dict[Atom, Padded], lengths: Lengths
    ) -> None:
        for equation in equations:
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with (
                source_info_util.user_context(source.traceback, name_stack=names),
                equation.ctx.manager,
                _width_for([*equation.invars, *equation.outvars]),
            ):
                results = self._apply(equation, _read(equation.invars, values), lengths)
            values.update(zip(equation.outvars, results, strict=True))

    def _apply(self, equation: Equation, operands: list[Padded], lengths: Lengths) -> list[Padded]:
        unknowns = _unknowns_of(equation)
        step = Step(equation, lengths, self.run, unknowns or frozenset())
        if unknowns is None:
            return [*map(Padded, _listed(step, step.bind(*(x.buffer for x in operands))))]
        rule = self.rules.get(equation.primitive.name)
        try:
            if rule is None:
                raise NoRule(equation)
            if rule.ordered is None:
                return _listed(step, rule.apply(step, *operands))
            step.scattered = _staying_scattered(step, rule, operands)
            return _apply_to_buffers(step, rule, operands)
        except Undefined as undefined:
            raise NoRule(equation) from undefined
        except NoRule as error:
            error.equations.append(equation)
            raise


def _listed(step: Step, result: Any) -> list[Any]:
    return list(result) if step.equation.primitive.multiple_results else [result]


def _staying_scattered(step: Step, rule: Rule, operands: list[Padded]) -> frozenset[Size]:
    if not step.lengths.masks or not rule.ordered:
        return frozenset()
    sizes = {dim for dim in every_size(step) if type(dim) is Size}
    kept = sizes.intersection(step.lengths.masks).difference(rule.ordered(step))
    for operand, shape in zip(operands, step.shapes, strict=True):
        kept -= set(shape) - operand.scattered
    return frozenset(kept)


def _apply_to_buffers(step: Step, rule: Rule, operands: list[Padded]) -> list[Padded]:
    given = [
        step.lengths.arranged(operand, shape, step.scattered).buffer
        for operand, shape in zip(operands, step.shapes, strict=True)
    ]
    results, made = _listed(step, rule.apply(step, *given)), []
    for result, var, shape in zip(results, step.equation.outvars, step.result_shapes, strict=True):
        result = buffers.fit(result, room_for(shape))
        result = step.seal(result, shape) if rule.seals else result
        if jax.typeof(result).weak_type != var.aval.weak_type:
            result = cast(result, var.aval.dtype, var.aval.weak_type)
        made.append(Padded(result, step.scattered.intersection(shape)))
    return made
