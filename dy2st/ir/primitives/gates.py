"""Identities that stop the gradient of a value which the result turned out not to use.

Eager JAX never differentiates such a value. A graph gives it a cotangent of zero instead, and zero
times an infinite slope is NaN. So each value has a *token*, a scalar that goes wherever the value
goes. `finish` gives the token of each differentiated result a cotangent of one. A token's cotangent
is then nonzero just if its value was used, and `gate` reads it in the backward pass.

A derivative takes `finish` out of the primal computation, but may leave some gates in it. One more
token, the *chain*, passes through them all, and a gate acts only if its chain reaches a `finish`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from dy2st.ir import widths
from dy2st.ir.arrays import zeros
from dy2st.ir.jaxprs import Equation

gate_p = Primitive("dy2st_gate")
"""From a value, its token and the chain, to the same three."""
finish_p = Primitive("dy2st_finish")
"""From the results, their tokens and the chain, to the results."""


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _zero(token: Any) -> Any:
    return lax.full_like(token, 0)


def _wanted(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    pairs = zip(operands, cotangents, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _gate_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    if _is_zero(tangents[0]):
        return primals, tangents
    return primals, gate_p.bind(*map(ad.instantiate_zeros, tangents))


def _gate_transpose(cotangents: Sequence[Any], *operands: Any) -> list[Any]:
    value, token, chain = cotangents
    if not _is_zero(value) and not _is_zero(chain):
        is_used = (ad.instantiate_zeros(token) != 0) | (chain == 0).all()
        value = widths.compute_as([value.dtype], _only_where, is_used, value)
    return _wanted(operands, [value, token, chain])


def _only_where(is_used: Any, value: Any) -> Any:
    """Under `vmap` the mask has the value's first axes."""
    if is_used.ndim:
        is_used = lax.broadcast_in_dim(is_used, value.shape, range(is_used.ndim))
    return lax.select(is_used, value, lax.full_like(value, 0))


def _gate_batch(operands: Sequence[Any], dims: Sequence[int | None]) -> Any:
    pairs = list(zip(operands[:2], dims[:2], strict=True))
    sizes = [x.shape[dim] for x, dim in pairs if dim is not None]
    if not sizes:  # A value that the rows share is used if any of them uses it.
        return gate_p.bind(*operands), dims
    rows = [batching.bdim_at_front(x, dim, sizes[0]) for x, dim in pairs]
    return gate_p.bind(*rows, operands[2]), [0, 0, dims[2]]


def _prune_gate(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Equation | None]:
    """One whose tokens lead nowhere cannot act, so a replayed loop need not keep them for it."""
    gate = rest[-1]  # From JAX 0.12 the live mutable arrays come before it.
    if any(used[1:]):
        return [True] * 3, gate
    value = gate.replace(gate.invars[:1], gate.outvars[:1], lax.copy_p, {})
    return [used[0], False, False], value if used[0] else None


def _results(*operands: Any) -> Any:
    return operands[: len(operands) // 2]


def _finish_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    count, results = len(primals) // 2, list(_results(*tangents))
    moving = [i for i in range(count) if not _is_zero(tangents[i])]
    if moving and not _is_zero(tangents[-1]):
        tokens = [ad.instantiate_zeros(tangents[count + i]) for i in moving]
        finished = finish_p.bind(*(tangents[i] for i in moving), *tokens, tangents[-1])
        for place, tangent in zip(moving, finished, strict=True):
            results[place] = tangent
    return _results(*primals), results


def _finish_transpose(cotangents: Sequence[Any], *operands: Any) -> list[Any]:
    def one(token: Any) -> Any:
        return zeros(token.aval if ad.is_undefined_primal(token) else jax.typeof(token)) + 1

    tokens = zip(cotangents, operands[len(cotangents) :], strict=False)
    ones = [None if _is_zero(cotangent) else one(token) for cotangent, token in tokens]
    return _wanted(operands, [*cotangents, *ones, one(operands[-1])])


for _primitive, _function in (gate_p, lambda *operands: operands), (finish_p, _results):
    _primitive.multiple_results = True
    _primitive.def_impl(_function)
    _primitive.def_abstract_eval(_function)
# Tokens are zero. Saying so lets XLA drop them from the loops that carry them.
mlir.register_lowering(gate_p, mlir.lower_fun(lambda x, *tokens: [x, *map(_zero, tokens)]))
mlir.register_lowering(finish_p, lambda _, *operands: _results(*operands))
ad.primitive_jvps.update({gate_p: _gate_jvp, finish_p: _finish_jvp})
ad.primitive_transposes.update({gate_p: _gate_transpose, finish_p: _finish_transpose})
batching.primitive_batchers[gate_p] = _gate_batch
partial_eval.dce_rules[gate_p] = _prune_gate
batching.primitive_batchers[finish_p] = lambda xs, dims: (finish_p.bind(*xs), _results(*dims))
