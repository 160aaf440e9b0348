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

Shape = tuple[int, ...]
Fill = Callable[[Shape, np.random.Generator], NDArray[Any]]


def _well_posed(shape: Shape, _: np.random.Generator) -> NDArray[Any]:
    """Positive definite if it is square, and otherwise rising."""
    if len(shape) > 1 and shape[-1] == shape[-2]:
        return np.eye(shape[-1]) * 2
    return np.arange(1, shape[-1] + 1) if shape else np.array(2)


def _from_zero(shape: Shape, _: np.random.Generator) -> NDArray[Any]:
    return np.linspace(0, 0.9, math.prod(shape)).reshape(shape)


_FILLS: tuple[Fill, ...] = (
    lambda shape, _: np.ones(shape),
    _well_posed,
    lambda shape, rng: rng.uniform(0.1, 0.9, shape),
    lambda shape, rng: rng.uniform(-3.9, 3.9, shape),
)
Fills = Sequence[Fill | None]
"""None stands for the operands' own examples, which hold zeros."""
QUICK: Fills = (None, *_FILLS)
VARIED: Fills = (_from_zero, *_FILLS)
"""Without arrays that are all zero, about which LAPACK may complain on the terminal."""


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
    for fill in fills:
        given: dict[int, Any] = {}
        rng = fill and np.random.default_rng(0)
        for leaf in operands.leaves((args, kwargs)):
            if isinstance(leaf, np.ndarray) and may_write:
                given[id(leaf)] = private_copy(leaf)
            elif isinstance(leaf, Traced):
                given[id(leaf)] = leaf.example
                if (
                    fill
                    and rng
                    and not isinstance(leaf.example, slice)
                    and not isinstance(leaf, Sized)
                ):
                    values = fill(np.shape(leaf.example), rng)
                    if _may_be_pivots(function, args, leaf):
                        values = np.zeros_like(values)
                    elif leaf.data.dtype.kind in "iu" and not np.trunc(values).any():
                        values = values.round()
                    given[id(leaf)] = _holding(leaf.example, values)
        yield _attempt(function, args, kwargs, given)


def _may_be_pivots(function: Function, args: Operand, leaf: Traced) -> bool:
    """SciPy hands those to LAPACK unchecked, which writes out of bounds for any but zeros."""
    is_scipys = (getattr(function, "__module__", None) or "").startswith("scipy")
    is_first = bool(args) and leaf is args[0]
    return is_scipys and not is_first and leaf.data.ndim > 0 and leaf.data.dtype.kind in "iu"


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


def _holding(example: Any, values: NDArray[Any]) -> Any:
    with np.errstate(all="ignore"):
        data = np.broadcast_to(values, np.shape(example)).astype(operands.dtype_of(example))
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
    """The error that NumPy raises whatever the data, as far as these trials show.

    That no example was a valid matrix shows nothing.
    """
    errors = {(type(trial.error), str(trial.error)) for trial in tried}
    is_steady = len(errors) == 1 and not isinstance(tried[0].error, np.linalg.LinAlgError)
    return tried[0].error if is_steady else None
