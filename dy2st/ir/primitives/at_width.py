"""A call whose rules all run with `jax_enable_x64` set one way, whatever the caller has set.

A jaxpr does not remember that setting. Its batching, derivative and lowering rules run later, under
the caller's, and many make new arrays, which are then cut to 32 bits. Each rule here sets the
width, applies JAX's own rule to the body, and wraps what comes out in the same primitive again.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Equation, Jaxpr

_is_borrowed = ContextVar("dy2st_x64_is_borrowed", default=False)


def is_wide_now() -> bool:
    return bool(jax.enable_x64.value)


def user_is_wide() -> bool:
    """Whether the user has turned `jax_enable_x64` on, rather than `Width`."""
    return is_wide_now() and not _is_borrowed.get()


class Width:
    """A scope in which `jax_enable_x64` is set on dy2st's behalf. Warm calls enter it."""

    def __init__(self, is_wide: bool) -> None:
        self._setting = jax.enable_x64(is_wide)

    def __enter__(self) -> None:
        self._reset = _is_borrowed.set(not user_is_wide())
        self._setting.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._setting.__exit__(*error)
        _is_borrowed.reset(self._reset)


class _AtWidth(core.Primitive):
    """It dissolves in a graph of dy2st's own, so that the passes see plain operations."""

    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        if jaxprs.is_recording():
            return _evaluate(*operands, **params)
        return core.Primitive.bind(self, *operands, **params)

    def is_high(self, *_: Any, **params: Any) -> bool:
        """Whether JAX must first expand an operation in it, as 0.12 does `searchsorted`."""
        body = params["jaxpr"].eqns if params["jaxpr"].is_high else ()
        return any(e.primitive.is_high(*jaxprs.types_of(e.invars), **e.params) for e in body)

    def to_lojax(self, *operands: Any, **params: Any) -> Any:
        return _evaluate(*operands, **params)


at_width_p: core.Primitive = _AtWidth("dy2st_at_width")


def wrap(body: Sequence[Equation], needed: Any, is_wide: bool, like: Jaxpr) -> Equation:
    """One equation that stands for `body`, and gives those of its results that are `needed`."""
    made = [var for equation in body for var in equation.outvars]
    is_made = set(made)
    read = jaxprs.variables([atom for equation in body for atom in equation.invars])
    inputs, outputs = [v for v in read if v not in is_made], [v for v in made if v in needed]
    jaxpr = jaxprs.build(inputs, outputs, body, like)
    params = {"jaxpr": jaxpr, "is_wide": is_wide}
    return core.new_jaxpr_eqn(inputs, outputs, at_width_p, params, jaxpr.effects)


def _call(jaxpr: Jaxpr, is_wide: bool, *operands: Any) -> list[Any]:
    """Inputs that are handed back go around the call, or a `scan` would store them on each trip."""
    needed = set(jaxprs.variables(jaxpr.outvars))
    body = [wrap(jaxpr.eqns, needed, is_wide, jaxpr)] if jaxpr.eqns else []
    return jaxprs.run(jaxprs.with_equations(jaxpr, body), *operands)


def _traced(
    function: Callable[..., Sequence[Any]], is_wide: bool, operands: Sequence[Any]
) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of `function`, and all the values that it is to be called on."""
    with Width(is_wide):
        jaxpr, constants = jaxprs.record(function, [jax.typeof(x) for x in operands])
    return jaxpr, [*constants, *operands]


def _call_linear(
    function: Callable[..., Sequence[Any]], is_wide: bool, fixed: list[Any], linear: list[Any]
) -> list[Any]:
    """Call `function(*fixed, *linear)`. The zeros that JAX makes out of nothing become None."""
    jaxpr, operands = _traced(function, is_wide, [*fixed, *linear])
    is_nonzero = jaxprs.depends_on(jaxpr, jaxpr.invars[len(operands) - len(linear) :])
    jaxpr, is_used = jaxprs.pruned(jaxpr, is_nonzero)
    results = iter(_call(jaxpr, is_wide, *itertools.compress(operands, is_used)))
    return [next(results) if nonzero else None for nonzero in is_nonzero]


def _evaluate(*operands: Any, jaxpr: Jaxpr, is_wide: bool) -> list[Any]:
    with Width(is_wide):
        return jaxprs.run(jaxpr, *operands)


def _replaced(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, values, strict=True))
    return [new.get(place, item) for place, item in enumerate(items)]


def _is_inexact(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, is_wide: bool) -> Any:
    """Two calls, of which the second is linear. So no rule for partial evaluation is needed."""
    pairs = enumerate(zip(jaxpr.invars, tangents, strict=True))
    moving = [i for i, (var, t) in pairs if _is_inexact(var) and type(t) is not ad.Zero]
    inexact = [i for i, atom in enumerate(jaxpr.outvars) if _is_inexact(atom)]
    count, trees = len(jaxpr.outvars), list[Any]()

    def forward(*inputs: Any) -> list[Any]:
        def function(*moved: Any) -> tuple[list[Any], list[Any]]:
            outputs = jaxprs.run(jaxpr, *_replaced(inputs, moving, moved))
            return [outputs[i] for i in inexact], outputs

        _, push, outputs = jax.linearize(function, *(inputs[i] for i in moving), has_aux=True)
        residuals, tree = jax.tree.flatten(push)
        trees.append(tree)
        return [*outputs, *residuals]

    def push(*inputs: Any) -> Any:
        [tree] = trees
        return tree.unflatten(inputs[: tree.num_leaves])(*inputs[tree.num_leaves :])

    first, operands = _traced(forward, is_wide, primals)
    results = _call(first, is_wide, *operands)
    pushed = _call_linear(push, is_wide, results[count:], [tangents[i] for i in moving])
    return results[:count], [
        ad.Zero(atom.aval.to_tangent_aval()) if tangent is None else tangent
        for atom, tangent in zip(
            jaxpr.outvars, _replaced([None] * count, inexact, pushed), strict=True
        )
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr, is_wide: bool) -> list[Any]:
    is_given = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    fixed = [i for i in range(len(operands)) if i not in linear]

    def pull(*inputs: Any) -> Any:
        known = _replaced(operands, fixed, inputs[: len(fixed)])

        def function(*unknown: Any) -> list[Any]:
            outputs = jaxprs.run(jaxpr, *_replaced(known, linear, unknown))
            return list(itertools.compress(outputs, is_given))

        transposed = jax.linear_transpose(function, *(operands[i].aval for i in linear))
        return transposed(list(inputs[len(fixed) :]))

    given = list(itertools.compress(cotangents, is_given))
    pulled = _call_linear(pull, is_wide, [operands[i] for i in fixed], given)
    return _replaced([None] * len(operands), linear, pulled)


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, jaxpr: Jaxpr, is_wide: bool
) -> tuple[list[Any], list[int | None]]:
    if all(dim is None for dim in dims) and not jaxpr.effects:
        outputs = at_width_p.bind(*operands, jaxpr=jaxpr, is_wide=is_wide)
        return outputs, [None] * len(outputs)
    shared: dict[int, Any] = {}
    places: list[int] = []

    def one_row(*inputs: Any) -> tuple[list[Any], dict[int, Any]]:
        # What is the same in all rows stays unbatched, so that a `cond` on it stays a `cond`.
        outputs = jaxprs.run(jaxpr, *inputs)
        shared.update({i: x for i, x in enumerate(outputs) if not _is_batched(x)})
        places.extend(i for i in range(len(outputs)) if i not in shared)
        return [outputs[i] for i in places], dict(shared)

    def all_rows(*inputs: Any) -> list[Any]:
        options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        rows, same = jax.vmap(one_row, tuple(dims), (0, None), **options)(*inputs)
        return _replaced([same.get(i) for i in range(len(jaxpr.outvars))], places, rows)

    batched, operands = _traced(all_rows, is_wide, operands)
    outputs = _call(batched, is_wide, *operands)
    return outputs, [None if i in shared else 0 for i in range(len(outputs))]


def _is_batched(value: Any) -> bool:
    return getattr(value, "batch_dim", None) is not None


def _prune(used_outputs: list[bool], *rest: Any) -> tuple[list[bool], Equation | None]:
    equation = rest[-1]  # From JAX 0.12 the live mutable arrays come before it.
    jaxpr, used_inputs = jaxprs.pruned(equation.params["jaxpr"], used_outputs)
    if not jaxpr.eqns and not jaxpr.outvars:
        return used_inputs, None
    return used_inputs, equation.replace(
        invars=list(itertools.compress(equation.invars, used_inputs)),
        outvars=list(itertools.compress(equation.outvars, used_outputs)),
        params=equation.params | {"jaxpr": jaxpr},
        effects=jaxpr.effects,
    )


def _lower(context: Any, *operands: Any, jaxpr: Jaxpr, is_wide: bool) -> Any:
    lower = mlir.lower_fun(lambda *inputs: jaxprs.run(jaxpr, *inputs), multiple_results=True)
    inner = _with_sizes_at(is_wide, context) if context.dim_var_values else context.replace()
    with Width(is_wide):
        results = lower(inner, *operands)
    if inner.tokens_out is not None:
        context.set_tokens_out(inner.tokens_out)
    return results


def _with_sizes_at(is_wide: bool, context: Any) -> Any:
    """JAX takes a saved model's free sizes to be integers of the current width.

    They are arguments of each operation that it has lowered and cached, so the caches start empty.
    """
    size_type = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64 if is_wide else 32))
    sizes = [stablehlo.convert(size_type, size) for size in context.dim_var_values]
    module = context.module_context
    names = [n for n in ("lowering_cache", "cached_primitive_lowerings") if hasattr(module, n)]
    module = module.replace(**{name: {} for name in names})
    return context.replace(dim_var_values=sizes, module_context=module)


at_width_p.def_impl(_evaluate)
at_width_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, is_wide: (jaxprs.types_of(jaxpr.outvars), jaxpr.effects)
)
mlir.register_lowering(at_width_p, _lower)
ad.primitive_jvps[at_width_p] = _jvp
ad.primitive_transposes[at_width_p] = _transpose
batching.fancy_primitive_batchers[at_width_p] = _batch
partial_eval.dce_rules[at_width_p] = _prune
