"""One NumPy or SciPy call on operands of which some are traced.

NumPy is asked first, on examples (`oracle.py`). Then the values come from the function's staged
form (`forms.py`), or failing that from a call on the host (`host.py`).
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.ir import widths
from dy2st.ir.jax_compat import usual_promotion
from dy2st.ir.sizes.examples import Assignment
from dy2st.ir.sizes.size import acting_on_sizes, is_bounded
from dy2st.libraries.numpy import (  # noqa: F401 (each adds its forms to the table)
    arranging,
    elementwise,
    indexing,
    linalg,
    operands,
    oracle,
    ordering,
    products,
    reductions,
    scipy_forms,
    selections,
    statistics,
    ufuncs,
)
from dy2st.libraries.numpy.bounded_host import BoundedHostCall
from dy2st.libraries.numpy.forms import Call, Check, Form, Function, NoForm, form_for, require
from dy2st.libraries.numpy.host import HostCall
from dy2st.libraries.numpy.operands import Array, Operand
from dy2st.libraries.numpy.oracle import Trial


class LeftToJax(NoForm):
    """NumPy hands this call to a JAX array among its operands, as it does `np.sum(jax_array)`."""


@dataclass
class Outcome:
    """What a call does."""

    trial: Trial
    """Its `result` is like the real one in all but values."""
    arrays: list[Array]
    """One for each array or number in the result."""
    checks: list[Check]
    writes: list[tuple[Operand, Array]]
    uses_host: bool


def by_form(function: Function, args: Operand, kwargs: dict[str, Operand]) -> Outcome:
    """Raises `NoForm`, or NumPy's error if it is the same whatever the data."""
    entry = form_for(function)
    if entry is None:
        raise NoForm
    inputs, options, target = _without_out(function, args, kwargs)
    where = options.pop("where", None) if target is not None and _is_ufunc(function) else None
    entry.bind(inputs, options)
    require(all(map(operands.is_constant, operands.with_sizes(_slices(args)))))
    trial = _trial(function, args, kwargs, entry.writes or target is not None)
    if target is None:
        return _outcome(trial, lambda call: _results(call, entry, inputs, options))
    plain = _trial(function, inputs, options, False).result
    require(_is_ufunc(function) or operands.dtype_of(plain) == operands.dtype_of(target))

    def into_target(call: Call) -> list[Array]:
        call.expected = plain
        (result,) = _results(call, entry, inputs, options)
        old = call.array(target)
        new = jnp.broadcast_to(operands.cast(result, old.dtype), old.shape)
        call.writes.append(
            (target, new if where is None else jnp.where(call.array(where), new, old))
        )
        return [call.writes[-1][1]]

    return _outcome(trial, into_target)


def only_reads(function: Function, args: Operand, kwargs: dict[str, Operand]) -> bool:
    """Whether the call is known to change no operand."""
    entry = form_for(function)
    if not entry or entry.writes or args[getattr(function, "nin", len(args)) :]:
        return False
    try:
        entry.bind(args, kwargs)
    except NoForm:
        return False
    return True


def on_host(
    function: Function,
    args: Operand,
    kwargs: dict[str, Operand],
    name: str,
    is_reached: Any,
    sizes: Sequence[Assignment] = (),
) -> Outcome:
    """Raises `NoForm`. The function is called only where `is_reached` is true.

    Bounded operands need made-up `sizes`, of which their examples have the first.
    """
    if sizes:
        bounded = BoundedHostCall.plan(function, args, kwargs, name, sizes)
        return _outcome(bounded.first.trial, lambda call: bounded.stage(call, is_reached))
    plan = HostCall.plan(function, args, kwargs, name)
    return _outcome(plan.trial, lambda call: plan.stage(call, is_reached))


def _slices(args: Operand) -> list[slice]:
    """No example tells what a slice with traced bounds does."""
    parts = [part for arg in args for part in (arg if isinstance(arg, tuple) else (arg,))]
    return [part for part in parts if isinstance(part, slice)]


def _is_ufunc(function: Function) -> bool:
    return isinstance(function, np.ufunc)


def _without_out(
    function: Function, args: Operand, kwargs: dict[str, Operand]
) -> tuple[Operand, dict[str, Operand], Operand]:
    options = dict(kwargs)
    target = options.pop("out", None)
    if isinstance(function, np.ufunc) and args[function.nin :]:
        args, target = args[: function.nin], args[function.nin :]
    if isinstance(target, tuple):
        require(len(target) == 1)
        (target,) = target
    return args, options, target


def _trial(function: Function, args: Operand, kwargs: Operand, may_write: bool) -> Trial:
    tried, empty = [], None
    for trial in oracle.trials(function, args, kwargs, may_write, oracle.QUICK):
        if trial.error is None:
            if any(isinstance(part, jax.Array) for part in operands.leaves(trial.result)):
                raise LeftToJax
            if not _hides_its_order(trial):
                return trial
            if empty:
                break
            empty = trial
        tried.append(trial)
    if empty:
        return empty
    raise oracle.steady_error(tried) or NoForm


def _hides_its_order(trial: Trial) -> bool:
    """As `np.argwhere` of zeros does: an empty array is in every order."""
    return isinstance(trial.result, np.ndarray) and trial.result.ndim > 1 and not trial.result.size


def _results(call: Call, entry: Form, args: Operand, kwargs: Operand) -> list[Array]:
    expected = [part for part in operands.leaves(call.expected) if part is not None]
    dtypes = [operands.dtype_of(part) for part in expected]
    require(all(map(operands.is_stageable, dtypes)))
    try:
        with acting_on_sizes(), usual_promotion():
            results = jax.tree.leaves(entry(call, *args, **kwargs))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise NoForm from error  # NumPy takes more spellings of an argument than JAX does.
    is_fixed = all(isinstance(size, int) for size in _sizes(args, kwargs))
    is_fixed &= not any(is_bounded(result.shape) for result in results)
    require(len(results) == len(expected))
    require(not is_fixed or [r.shape for r in results] == [np.shape(e) for e in expected])
    return list(map(operands.cast, results, dtypes))


def _sizes(args: Operand, kwargs: Operand) -> list[Any]:
    leaves = [*operands.leaves((args, kwargs))]
    shapes = [leaf.data.shape for leaf in leaves if isinstance(leaf, operands.Traced)]
    return [size for shape in shapes for size in shape]


def _outcome(trial: Trial, compute: Function) -> Outcome:
    call = Call(trial.result)

    def in_arrays() -> Any:
        arrays = compute(call)
        return arrays, [(c.failed, c.values) for c in call.checks], [new for _, new in call.writes]

    arrays, tests, contents = widths.compute(in_arrays)
    checks = [
        dataclasses.replace(check, failed=failed, values=values)
        for check, (failed, values) in zip(call.checks, tests, strict=True)
    ]
    writes = [(target, new) for (target, _), new in zip(call.writes, contents, strict=True)]
    return Outcome(trial, arrays, checks, writes, call.uses_host)
