"""Writing a loop's body once for all its trips, as a plan says.

A value that differs gets a first axis for the trips. An index that grows steadily keeps only its
first value, so that a window which it moves is still a slice. What is serial stays in a loop.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import spec
from dy2st.ir.jaxprs import ArrayType, Atom, Equation, Jaxpr
from dy2st.ir.passes.vectorizing.dependence import Plan
from dy2st.ir.passes.vectorizing.ragged import add_ragged, with_constant
from dy2st.ir.passes.vectorizing.windows import moved
from dy2st.ir.precision import with_full_products
from dy2st.ir.primitives.loop import Loop, loop_p
from dy2st.ir.rewriting import Builder, literal, renamed

_FLAG = spec((), np.dtype(bool))


class _Lockstep:
    """Writes the new form of one body. `names` has what stands for each of its values."""

    def __init__(
        self,
        builder: Builder,
        like: Equation,
        body: Jaxpr,
        plan: Plan,
        inputs: Sequence[Atom],
        going: Atom = None,
    ) -> None:
        self.builder, self.like, self.body, self.plan = builder, like, body, plan
        self.going = going
        """Inside a ragged loop, the trips for which that has not ended."""
        self.trips: int = like.params["length"]
        self.names = dict(zip(body.invars, inputs, strict=True))
        self.waiting: list[Equation] = []
        """Operations on batched values, which go through one `vmap` when a result is needed."""
        for equation in body.eqns:
            if not any(map(plan.is_serial, equation.outvars)):
                self._add(equation)

    def of(self, atom: Atom) -> Atom:
        if isinstance(atom, core.Var) and atom not in self.names:
            self._map_the_waiting()
        return renamed([atom], self.names)[0]

    def for_all(self, atom: Atom) -> Atom:
        """With an axis for the trips, whether it needs one or not."""
        if self.plan.is_batched(atom):
            return self.of(atom)
        step = self.plan.steps[atom] if self.plan.varies(atom) else 0
        spread = functools.partial(_spread, self.trips, step)
        return self.emit(spread, [self.of(atom)], _batched(self.trips, atom.aval))[0]

    def emit(
        self, function: Callable[..., Sequence[Any]], inputs: list[Atom], *types: ArrayType
    ) -> list[Atom]:
        return self.builder.replace(self.like.replace(inputs, [*map(core.Var, types)]), function)

    def _type(self, var: Atom) -> ArrayType:
        return _batched(self.trips, var.aval) if self.plan.is_batched(var) else var.aval

    def _add(self, equation: Equation) -> None:
        plan, operands, result = self.plan, equation.invars, equation.outvars[0]
        writes = equation.primitive is lax.dynamic_update_slice_p
        is_window = writes or equation.primitive is lax.dynamic_slice_p
        if equation.primitive is loop_p:
            results = self._loop(equation, plan.inner[result])
        elif sweep := plan.sweeps.get(result):
            inputs = [*map(self.of, operands)]
            inputs[1 : 1 + writes] = map(self.for_all, operands[1 : 1 + writes])
            results = self.emit(sweep.write if writes else sweep.read, inputs, self._type(result))
        elif not plan.is_batched(result):
            results = [core.Var(var.aval) for var in equation.outvars]
            self.builder.add(equation.replace([*map(self.of, operands)], results))
        elif is_window and not any(map(plan.varies, operands[1 + writes :])):
            # `vmap` would make a gather or a scatter of it.
            arrays, starts = operands[: 1 + writes], operands[1 + writes :]
            inputs = [*map(self.for_all, arrays), *map(self.of, starts)]
            window = _update_each if writes else functools.partial(_slice_each, result.aval.shape)
            results = self.emit(window, inputs, self._type(result))
        else:
            self.waiting.append(equation)
            return
        self.names.update(zip(equation.outvars, results, strict=True))

    def _map_the_waiting(self) -> None:
        body, self.waiting = self.waiting, []
        made = dict.fromkeys(var for equation in body for var in equation.outvars)
        read = jaxprs.variables([atom for equation in body for atom in equation.invars])
        inputs = [var for var in read if var not in made]
        one_trip = with_full_products(jaxprs.build(inputs, [*made], body, self.body))
        run = functools.partial(widths.run, one_trip)
        mapped = jax.vmap(run, tuple(0 if self.plan.varies(var) else None for var in inputs))
        operands = [self.for_all(var) if self.plan.varies(var) else self.of(var) for var in inputs]
        results = self.emit(mapped, operands, *map(self._type, made))
        self.names.update(zip(made, results, strict=True))

    def _loop(self, equation: Equation, plan: Plan) -> list[Atom]:
        loop, builder = Loop.of(equation.invars, equation.params), Builder()
        types = [
            _batched(self.trips, var.aval) if plan.is_batched(var) else var.aval
            for var in loop.body.invars
        ]
        inputs = [*map(core.Var, types)]
        has_mask = plan.is_ragged or self.going is not None
        going = core.Var(_batched(self.trips, _FLAG)) if has_mask else None
        inner = _Lockstep(builder, self.like, loop.body, plan, inputs, going)

        def carried(owner: _Lockstep, atoms: Sequence[Atom]) -> list[Atom]:
            pairs = zip(loop.carry_inputs, atoms, strict=True)
            return [owner.for_all(x) if plan.is_batched(var) else owner.of(x) for var, x in pairs]

        rows = [inner.for_all(row) if plan.varies(row) else inner.of(row) for row in loop.rows]
        again = (inner.for_all if plan.is_ragged else inner.of)(loop.body.outvars[0])
        outputs = [again, *carried(inner, loop.carry_outputs), *rows]
        pairs = zip(loop.constant_inputs, loop.constants, strict=True)
        constants = [self.for_all(x) if plan.is_batched(var) else self.of(x) for var, x in pairs]
        body = jaxprs.build(inputs, outputs, builder.equations, loop.body)
        new = replace(loop, body=body, constants=constants, carries=carried(self, loop.carries))
        bound = self.for_all if plan.is_ragged else self.of
        enters, count = bound(loop.enters), loop.count
        if count is not None:
            count = (bound if self.plan.varies(count) else self.of)(count)
        new = replace(new, enters=enters, count=count)
        if plan.is_ragged:
            results = add_ragged(self.builder, equation, new, going, self.going)
        else:
            new = new if going is None else with_constant(new, going, self.going)
            results = [*map(core.Var, new.result_types)]
            self.builder.add(new.equation(equation, results))
        for place, row in enumerate(loop.rows, len(loop.carries)):
            if plan.varies(row):
                wanted = self._type(equation.outvars[place])
                [results[place]] = self.emit(lambda x: [moved(x, 1, 0)], [results[place]], wanted)
        return results


def in_lockstep(builder: Builder, equation: Equation, plan: Plan) -> list[Atom]:
    """Add what replaces the loop, and give its results."""
    loop = Loop.of(equation.invars, equation.params)
    first = map(literal, (0, True, True), jaxprs.types_of(loop.trip_inputs))
    trips = _Lockstep(builder, equation, loop.body, plan, [*loop.constants, *first, *loop.carries])
    rest = _serial_rest(trips, equation, loop)
    results = []
    for place, atom in enumerate(loop.body.outvars[1:]):
        if place in rest:
            results.append(rest[place])
        elif place >= len(loop.carries):
            results.append(trips.for_all(atom))
        elif plan.varies(atom):
            results += trips.emit(_last, [trips.for_all(atom)], atom.aval)
        else:
            results.append(trips.of(atom))
    return results


def _serial_rest(trips: _Lockstep, equation: Equation, loop: Loop) -> dict[int, Atom]:
    """Add a loop of what is serial, which reads the rest. Give its results, by their places."""
    plan, given = trips.plan, loop.body.outvars[1:]
    if not plan.serial:
        return {}
    pairs = enumerate(zip(loop.carry_inputs, loop.carry_outputs, strict=True))
    carried = [place for place, ends in pairs if any(map(plan.is_serial, ends))]
    rows = [i for i in range(len(loop.carries), len(given)) if plan.is_serial(given[i])]
    outputs = [loop.body.outvars[0], *(given[place] for place in carried + rows)]
    body = [e for e in loop.body.eqns if plan.is_serial(e.outvars[0]) or e.outvars[0] in plan.steps]
    own = [*loop.trip_inputs, *(loop.carry_inputs[place] for place in carried)]
    inside = {*own, *(var for e in body for var in e.outvars)}
    read = jaxprs.variables([*(atom for e in body for atom in e.invars), *outputs])
    outside = [var for var in read if var not in inside]
    constants = [*map(trips.of, outside)]
    builder, inputs = Builder(), [core.Var(atom.aval) for atom in (*constants, *own)]
    values, index = list(inputs), inputs[len(outside)]
    for place, var in enumerate(outside):
        if plan.is_batched(var):
            like = equation.replace([inputs[place], index], [var])
            [values[place]] = builder.replace(like, _item)
    outputs = builder.inline(jaxprs.build([*outside, *own], outputs, body, loop.body), values)
    rest = replace(
        loop,
        body=jaxprs.build(inputs, outputs, builder.equations, loop.body),
        constants=constants,
        carries=[loop.carries[place] for place in carried],
    )
    results = [*map(core.Var, rest.result_types)]
    trips.builder.add(rest.equation(equation, results))
    return dict(zip(carried + rows, results, strict=True))


def _batched(trips: int, array_type: ArrayType) -> ArrayType:
    return core.unmapped_aval(trips, 0, array_type)


def _spread(trips: int, step: int, first: Any) -> list[Any]:
    firsts = lax.broadcast(first, (trips,))
    if not step:
        return [firsts]
    # The step may not fit a narrow type, though each value does. Wrapping around then agrees.
    stride = np.int64(step).astype(first.dtype)
    return [lax.add(firsts, lax.mul(lax.iota(first.dtype, trips), stride))]


def _from_first_trip(starts: Sequence[Any]) -> list[Any]:
    return [lax.full_like(starts[0], 0) if starts else np.int32(0), *starts]


def _slice_each(shape: tuple[int, ...], arrays: Any, *starts: Any) -> list[Any]:
    first, sizes = _from_first_trip(starts), (len(arrays), *shape)
    return [lax.dynamic_slice(arrays, first, sizes, allow_negative_indices=False)]


def _update_each(arrays: Any, updates: Any, *starts: Any) -> list[Any]:
    first = _from_first_trip(starts)
    return [lax.dynamic_update_slice(arrays, updates, first, allow_negative_indices=False)]


def _last(items: Any) -> list[Any]:
    return [lax.index_in_dim(items, -1, keepdims=False)]


def _item(items: Any, index: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(items, index, keepdims=False, allow_negative_indices=False)]
