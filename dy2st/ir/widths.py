"""64-bit values in a process whose JAX computes in 32 bits.

Python's numbers and NumPy's arrays keep their widths, beside the user's own 32-bit `jax.numpy`
code. So a graph holds both. It is kept plain while dy2st works on it, and is *sealed* before JAX
transforms or lowers it: each run of 64-bit operations is wrapped in an `at_width` call.

    total = widths.compute(lambda: jnp.cumsum(counts))  # int64, under any transformation
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core, linear_util

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import ArrayType, Equation, Jaxpr
from dy2st.ir.primitives.at_width import Width, at_width_p, wrap
from dy2st.ir.primitives.at_width import is_wide_now as is_wide_now
from dy2st.ir.primitives.at_width import user_is_wide as user_is_wide
from dy2st.ir.primitives.fence import fence_p

T = TypeVar("T")

_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))
_BUILT_IN = frozenset(p for p in vars(core.primitives).values() if isinstance(p, core.Primitive))
_LONGEST_GAP = 16
"""How many indifferent operations may lie between two 64-bit ones of one call."""

with jax.core.eval_context():
    _EAGER = core.find_top_trace(())
    # The class of NumPy array in which JAX keeps a constant, and which it never narrows.
    _Typed: Any = type(jax.make_jaxpr(lambda: np.zeros(2, np.int32))().consts[0])


def wide() -> AbstractContextManager[None]:
    """A scope in which JAX has 64 bits. It suits work on types; for arrays, use `compute`."""
    return Width(True)


def as_user() -> AbstractContextManager[None]:
    """A scope in which JAX has the width that the user gave it."""
    return Width(user_is_wide())


def compute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function` with 64 bits, which its operations keep under later transformations.

    It must be made of JAX's operations alone, and return a pytree of arrays.
    """
    if jaxprs.is_recording() or core.find_top_trace(()) is _EAGER or is_wide_now():
        with wide():
            return function(*args, **kwargs)
    trees: list[Any] = []

    def flat() -> list[Any]:
        with wide():
            leaves, tree = jax.tree.flatten(function(*args, **kwargs))
        trees.append(tree)
        return leaves

    jaxpr, constants = jaxprs.record(flat, [], own=True)
    result: T = trees[0].unflatten(run(jaxpr, *constants))
    return result


def compute_as(dtypes: Sequence[Any], function: Callable[..., T], *args: Any) -> T:
    """`compute`, if one of `dtypes` is wide, and otherwise a plain call."""
    return compute(function, *args) if any(map(is_wide, dtypes)) else function(*args)


def is_wide(dtype: Any) -> bool:
    return dtype in _WIDE or (isinstance(dtype, type | str) and np.dtype(dtype) in _WIDE)


def is_narrowed(dtype: Any) -> bool:
    """Whether JAX, as the user has set it, would cut a value of this dtype to 32 bits."""
    return is_wide(dtype) and not user_is_wide()


def type_of(value: Any) -> ArrayType:
    """`jax.typeof`, with NumPy's and Python's own widths."""
    with wide():
        return jax.typeof(value)


def exact(value: Any, array_type: ArrayType = None) -> Any:
    """A NumPy array or scalar or a Python number, in a form that JAX does not narrow.

    It may be an argument of a jitted function or an operand, under any transformation. It shares
    an array's memory. `array_type`, of the value's shape, gives the dtype and the weakness. JAX's
    own arrays pass as they are.
    """
    if type(value) is not np.ndarray and isinstance(value, jax.Array):
        return value
    return _Typed(np.asarray(value, array_type and array_type.dtype), array_type)


def released(constant: Any) -> Any:
    """The same, but not the object that JAX made of a NumPy array when it narrowed it.

    While that lives, JAX gives it for the array again, in eager mode too, and misses any change.
    """
    is_jaxs = type(constant) is _Typed
    return _Typed(np.asarray(constant), jax.typeof(constant)) if is_jaxs else constant


@functools.cache
def has_float64(platform: str | None = None) -> bool:
    """Whether the platform, by default JAX's, has IEEE doubles. A TPU only imitates them."""
    return (platform or jax.default_backend()).lower() in ("cpu", "gpu", "cuda", "rocm")


def _is_on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | int | float | complex)


def _holds_wide(atoms: Sequence[Any]) -> bool:
    return not _WIDE.isdisjoint([getattr(atom.aval, "dtype", None) for atom in atoms])


@jaxprs.once_per_jaxpr
def has_wide_values(jaxpr: Jaxpr) -> bool:
    return (
        _holds_wide(jaxprs.inputs_of(jaxpr))
        or _holds_wide(jaxpr.outvars)
        or any(
            _is_wide_equation(e) or any(map(has_wide_values, jaxprs.inner_jaxprs(e)))
            for e in jaxpr.eqns
        )
    )


def as_inputs(jaxpr: Jaxpr, values: Sequence[Any]) -> tuple[Any, ...]:
    """The values, with those from the host marked where the jaxpr takes them at 64 bits."""
    return tuple(
        exact(x, var.aval) if _is_on_host(x) and _holds_wide([var]) else x
        for var, x in zip(jaxpr.invars, values, strict=True)
    )


def run(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    """Replay a jaxpr of mixed widths in the current trace."""
    if user_is_wide() or not (is_wide_now() or has_wide_values(jaxpr)):
        return jaxprs.run(jaxpr, *inputs)
    inputs = as_inputs(jaxpr, inputs)
    if jaxprs.is_recording():
        with Width(False):
            return jaxprs.run(_grouped(jaxpr), *inputs)
    return jaxprs.run((sealed_wide if is_wide_now() else sealed)(jaxpr), *inputs)


@jaxprs.once_per_jaxpr
def sealed(jaxpr: Jaxpr) -> Jaxpr:
    """The same computation, fit for JAX's rules to run on with 32 bits."""
    return _seal(jaxpr, False) if has_wide_values(jaxpr) else jaxpr


@jaxprs.once_per_jaxpr
def sealed_wide(jaxpr: Jaxpr) -> Jaxpr:
    """The same with 64 bits. Then it is the user's derivative rules that need their own width."""
    return _seal(jaxpr, True)


@jaxprs.once_per_jaxpr
def _grouped(jaxpr: Jaxpr) -> Jaxpr:
    """Sealed at the top alone, which is all that a replay looks at."""
    return _wrap_runs(jaxpr, jaxpr.eqns, _widths(jaxpr.eqns, False), False)


def _seal(jaxpr: Jaxpr, around: bool) -> Jaxpr:
    chosen = _widths(jaxpr.eqns, around)
    body = [
        e if e.primitive is at_width_p else jaxprs.with_inner(e, sealed_wide if is_wide else sealed)
        for e, is_wide in zip(jaxpr.eqns, chosen, strict=True)
    ]
    return _wrap_runs(jaxpr, body, chosen, around)


def _wrap_runs(jaxpr: Jaxpr, body: list[Equation], chosen: list[bool], around: bool) -> Jaxpr:
    pairs = zip(chosen, body, strict=True)
    runs = [(w, [e for _, e in run]) for w, run in itertools.groupby(pairs, lambda pair: pair[0])]
    needed, backwards = set(jaxprs.variables(jaxpr.outvars)), list[Equation]()
    for is_wide, run in reversed(runs):
        backwards += reversed(run) if is_wide == around else [wrap(run, needed, is_wide, jaxpr)]
        needed.update(jaxprs.variables([atom for equation in run for atom in equation.invars]))
    return jaxprs.with_equations(jaxpr, backwards[::-1])


def _widths(body: Sequence[Equation], around: bool) -> list[bool]:
    """For each equation, whether its rules are to run with 64 bits."""
    groups = [(w, len([*run])) for w, run in itertools.groupby(_need(e, around) for e in body)]
    chosen: list[bool] = []
    for place, (need, count) in enumerate(groups):
        if need is None:
            is_gap = 0 < place < len(groups) - 1 and count <= _LONGEST_GAP
            need = chosen[-1] if is_gap and chosen[-1] == groups[place + 1][0] else around
        chosen += [need] * count
    return chosen


def _need(equation: Equation, around: bool) -> bool | None:
    """None if either width will do. A call cannot hold a mutable array, so that stays outside."""
    if equation.primitive is at_width_p or any(
        map(jaxprs.is_ref, [*equation.invars, *equation.outvars])
    ):
        return around
    if _is_wide_equation(equation):
        return True
    return False if _has_foreign_rules(equation) else None


def _is_wide_equation(equation: Equation) -> bool:
    return _holds_wide(equation.outvars) or _holds_wide(equation.invars)


def _has_foreign_rules(equation: Equation) -> bool:
    """Whether a rule of it may be the user's or a library's code, written for the user's width."""
    code = (linear_util.WrappedFun, type(lambda: None), functools.partial)
    is_foreign = any(isinstance(value, code) for value in equation.params.values())
    return is_foreign or not (equation.primitive in _BUILT_IN or equation.primitive is fence_p)
