"""Asking NumPy itself: a call is run on made-up data of the operands' types, shapes and strides.

That gives the type, dtype, shape and memory order of its result, whether that is a view, and the
errors that do not depend on the data.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Function
from dy2st.libraries.numpy.operands import Operand, Sized, Traced

Fill = Callable[[tuple[int, ...]], NDArray[Any]]


def _well_posed(shape: tuple[int, ...]) -> NDArray[Any]:
    """Positive definite if it is square, and otherwise rising."""
    if len(shape) > 1 and shape[-1] == shape[-2]:
        return np.eye(shape[-1]) * 2 + 1
    return np.arange(1, shape[-1] + 1) if shape else np.array(2)


def _random(low: float, high: float) -> Fill:
    return lambda shape: np.random.default_rng(0).uniform(low, high, shape)


def _from_zero(shape: tuple[int, ...]) -> NDArray[Any]:
    return np.linspace(0, 0.9, math.prod(shape)).reshape(shape)


_FILLS: tuple[Fill, ...] = (np.ones, _well_posed, _random(0.1, 0.9), _random(-3.9, 3.9))
Fills = Sequence[Fill | None]
"""None stands for the operands' own examples, which hold zeros."""
QUICK: Fills = (None, *_FILLS)
VARIED: Fills = (_from_zero, *_FILLS)
"""Without floats that are all zero, about which LAPACK may complain on the terminal."""


@dataclass(frozen=True)
class Trial:
    """One run on made-up data."""

    given: dict[int, Any]
    """What stood for each array and each traced value, by the operand's identity."""
    result: Any = None
    error: Exception | None = None

    def example(self, operand: Operand) -> Any:
        return self.given.get(id(operand), operand)


def trials(
    function: Function, args: Operand, kwargs: dict[str, Operand], may_write: bool, fills: Fills
) -> Iterator[Trial]:
    """Runs on one kind of data after another. If it `may_write`, constant arrays are copied."""
    is_checked = not (getattr(function, "__module__", None) or "").startswith("scipy")
    for fill in fills:
        given: dict[int, Any] = {}
        for leaf in operands.leaves((args, kwargs)):
            if isinstance(leaf, Traced):
                # SciPy hands integers such as pivots to LAPACK, which would write out of bounds.
                is_risky = not is_checked and leaf.data.ndim and leaf.data.dtype.kind in "iu"
                chosen = None if isinstance(leaf, Sized) else np.zeros if is_risky else fill
                given[id(leaf)] = filled(leaf.example, chosen) if chosen else leaf.example
            elif isinstance(leaf, np.ndarray) and may_write:
                given[id(leaf)] = private_copy(leaf)
        yield _attempt(function, args, kwargs, given)


def _attempt(function: Function, args: Operand, kwargs: Operand, given: dict[int, Any]) -> Trial:
    args, kwargs = operands.map_leaves(lambda leaf: given.get(id(leaf), leaf), (args, kwargs))
    try:
        with jax.core.eval_context(), np.errstate(all="ignore"):
            with warnings.catch_warnings(action="ignore"):
                return Trial(given, function(*args, **kwargs))
    except Exception as error:
        return Trial(given, error=error)


def private_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = array.copy("K")
    copy.flags.writeable = array.flags.writeable
    return copy


def filled(example: Any, fill: Fill) -> Any:
    if isinstance(example, slice):
        return example
    with np.errstate(all="ignore"):
        data = np.broadcast_to(fill(np.shape(example)), np.shape(example))
        data = data.astype(operands.dtype_of(example))
    if isinstance(example, np.ndarray):
        array = np.empty_like(example)
        array[...] = data
        array.flags.writeable = example.flags.writeable
        return array
    if isinstance(example, jax.Array):
        with jax.core.eval_context():
            return jax.device_put(data)
    return type(example)(data[()])


def steady_error(tried: Sequence[Trial]) -> Exception | None:
    """The error that each of the trials raised, if it is the same."""
    errors = {(type(trial.error), str(trial.error)) for trial in tried}
    return tried[0].error if len(errors) == 1 else None
