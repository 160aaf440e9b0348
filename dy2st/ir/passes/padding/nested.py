"""Padding rules for the primitives that hold graphs: calls, branches and loops."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dy2st.ir.arrays import cast, zeros
from dy2st.ir.jaxprs import ArrayType, Atom
from dy2st.ir.passes.padding import buffers
from dy2st.ir.passes.padding.lengths import Lengths, Padded
from dy2st.ir.passes.padding.step import Rules, Step, shape_of
from dy2st.ir.sizes.size import room, room_for

rules = Rules()


def _run(step: Step, inner: Any, operands: Sequence[Padded], lengths: Lengths) -> list[Padded]:
    """`inner` is a jaxpr, closed or not."""
    constants = [*map(Padded, getattr(inner, "consts", ()))]
    return step.run(getattr(inner, "jaxpr", inner), [*constants, *operands], lengths)


def _run_packed(step: Step, inner: Any, operands: Sequence[Any]) -> list[Any]:
    """For code that gets a trace of its own. The results have exactly the declared types."""
    lengths, outputs = step.lengths.nested(), getattr(inner, "jaxpr", inner).outvars
    results = _run(step, inner, [*map(Padded, operands)], lengths)
    return [
        cast(lengths.arranged(result, shape_of(atom), ()).buffer, *_dtype_and_weakness(atom))
        for result, atom in zip(results, outputs, strict=True)
    ]


def _dtype_and_weakness(atom: Atom) -> tuple[Any, bool]:
    return atom.aval.dtype, atom.aval.weak_type


@rules.add("closed_call dy2st_at_width jit", ordered=None)
def _call(step: Step, *operands: Padded) -> list[Padded]:
    inner = step.params.get("jaxpr") or step.params["call_jaxpr"]
    return _run(step, inner, operands, step.lengths)


@rules.add("custom_linear_solve")
def _linear_solve(step: Step, *operands: Any) -> Any:
    counts, graphs = step.params["const_lengths"], step.params["jaxprs"]
    starts = [0, *itertools.accumulate(counts)]
    given, linear = [*operands[starts[-1] :]], replace(step, lengths=step.lengths.nested())
    linear.lengths.is_linear = True

    def run(part: int, vectors: list[Any]) -> list[Any]:
        constants = operands[starts[part] : starts[part + 1]]
        return _run_packed(linear, graphs[part], [*constants, *vectors])

    def solve(part: int, _: Any, vectors: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(part, vectors)
        return results[: len(given)], results[len(given) :]

    transposed = functools.partial(solve, 3) if graphs.transpose_solve else None
    solution, others = lax.custom_linear_solve(
        functools.partial(run, 0), given, functools.partial(solve, 2), transposed, has_aux=True
    )
    return [*solution, *others]


@rules.add("remat2", seals=False)
def _checkpoint(step: Step, *operands: Any) -> Any:
    prevents_cse = bool(np.any(step.params["prevent_cse"]))
    run = functools.partial(_run_packed, step, step.params["jaxpr"])
    return jax.checkpoint(run, prevent_cse=prevents_cse, policy=step.params["policy"])(operands)


@rules.add("cond", seals=False)
def _cond(step: Step, index: Any, *operands: Any) -> Any:
    arms = [functools.partial(_run_packed, step, arm, operands) for arm in step.params["branches"]]
    if platforms := step.params.get("branches_platforms"):
        named = {p: arm for names, arm in zip(platforms, arms, strict=True) for p in names or ()}
        return lax.platform_dependent(default=None if platforms[-1] else arms[-1], **named)
    return lax.switch(index, arms)


@rules.add("while")
def _while(step: Step, *operands: Any) -> Any:
    params = step.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    shape = shape_of(params["cond_jaxpr"].jaxpr.outvars[0])

    def goes_on(carry: list[Any]) -> Any:
        """Under `vmap`, for each row."""
        [flags] = _run_packed(step, params["cond_jaxpr"], [*operands[:first], *carry])
        return step.lengths.nested().fill(Padded(flags), shape, False, None)

    def trip(carry: list[Any]) -> list[Any]:
        new = _run_packed(step, params["body_jaxpr"], [*operands[first:second], *carry])
        if not shape:
            return new
        spread = functools.partial(lax.broadcast_in_dim, goes_on(carry))
        pairs = zip(new, carry, strict=True)
        return [lax.select(spread(x.shape, range(len(shape))), x, old) for x, old in pairs]

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), trip, [*operands[second:]])


def _scan_counts(step: Step) -> tuple[int, int]:
    """How many operands are constants, and how many are carries."""
    if "ft_in" not in step.params:
        return step.params["num_consts"], step.params["num_carry"]
    constants, carries, _ = step.params["ft_in"].unpack()
    return len(constants), len(carries)


@rules.add("scan")
def _scan(step: Step, *operands: Any) -> Any:
    """It makes a trip for all the room, and skips the body on those past the length."""
    params, (fixed, carried) = step.params, _scan_counts(step)
    trips, length = room(params["length"]), step.length(params["length"])
    rows = zip(operands[fixed + carried :], step.shapes[fixed + carried :], strict=True)
    xs = [step.fill(array, shape, 0, [0]) for array, shape in rows]
    outputs = params["jaxpr"].jaxpr.outvars[carried:]

    def trip(carry: list[Any], given: tuple[Array, list[Any]]) -> tuple[list[Any], list[Any]]:
        def run() -> list[Any]:
            return _run_packed(step, params["jaxpr"], [*operands[:fixed], *carry, *given[1]])

        def skip() -> list[Any]:
            return [*carry, *(zeros(_buffer_type(atom.aval)) for atom in outputs)]

        results = lax.cond(given[0] < length, run, skip) if isinstance(length, Array) else run()
        return results[:carried], results[carried:]

    start, numbers = [*operands[fixed : fixed + carried]], buffers.positions([trips], 0)
    end, ys = lax.scan(trip, start, (numbers, xs), None, params["reverse"], params["unroll"])
    return [*end, *ys]


def _buffer_type(array_type: ArrayType) -> ArrayType:
    return array_type.update(shape=room_for(array_type.shape))
