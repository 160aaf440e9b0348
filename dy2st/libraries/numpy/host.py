"""Calling NumPy or SciPy itself from the running program, for a pure function that has no form.

The program needs the result's shapes beforehand. They are taken from trials on different data,
which must all agree, and each real result is checked against them.
"""

import functools
import operator
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dy2st.ir.primitives.host_function import compute_on_host
from dy2st.libraries.numpy import operands, oracle
from dy2st.libraries.numpy.forms import Call, Check, Function, NoForm, form_for, require
from dy2st.libraries.numpy.operands import Array, Operand, Traced
from dy2st.libraries.numpy.oracle import Trial

_NUMBERS = (bool, int, float, complex)
_INERT = (*_NUMBERS, str, bytes, range, type(None), type(...), np.generic, np.dtype, np.ufunc)
_CODE = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type(np.sum), type)
_ABOUT_MEMORY = (np.shares_memory, np.may_share_memory, np.lib.array_utils.byte_bounds)
_KEPT_MESSAGES = 1024
_messages: dict[int, str] = {}
"""The latest errors' texts, by their checksums, which the program carries in their place."""


class UnknownShape(NoForm):
    """The shape or type of the result depends on the data."""


def outline(result: Any, sizes: Iterator[int] | None = None) -> Any:
    """All that a program must know of a result beforehand. Raises `NoForm` for other objects.

    With `sizes`, its axes take their lengths from there, in order.
    """
    is_record = isinstance(result, tuple) and not getattr(result, "__dict__", None)
    if is_record or type(result) is list:
        return type(result), [outline(part, sizes) for part in result]
    if result is None:
        return None
    is_data = type(result) in (*_NUMBERS, np.ndarray) or isinstance(result, np.generic)
    if not is_data or not operands.is_stageable(operands.dtype_of(result)):
        raise NoForm
    shape = tuple(size if sizes is None else next(sizes) for size in np.shape(result))
    return type(result), shape, operands.dtype_of(result)


@dataclass
class HostCall:
    """`function(*args, **kwargs)`, ready to be staged."""

    function: Function
    args: Operand
    kwargs: dict[str, Operand]
    name: str
    trial: Trial
    written: list[Operand]
    """The arrays among the operands that it changes."""
    returned: list[Operand]
    """For each array of the result, the operand that it is, or None."""

    @classmethod
    def plan(
        cls, function: Function, args: Operand, kwargs: dict[str, Operand], name: str
    ) -> "HostCall":
        leaves = distinct(args, kwargs)
        if function in _ABOUT_MEMORY or not all(map(_can_be_sent, leaves)):
            raise NoForm
        changed: set[int] = set()
        watched = functools.wraps(function, updated=())(
            functools.partial(_noting_changes, function, changed)
        )
        tried = list(oracle.trials(watched, args, kwargs, True, oracle.VARIED))
        good = [trial for trial in tried if trial.error is None]
        if not good and isinstance(error := oracle.steady_error(tried), TypeError):
            raise error  # Another kind of error may only mean that no example was valid.
        if function.__name__ == "lstsq":  # Only a matrix of full rank has residuals.
            good = good[-1:]
        if not good:
            raise NoForm
        if any(outline(trial.result) != outline(good[0].result) for trial in good):
            raise UnknownShape
        written = [v for v in leaves if any(id(t.example(v)) in changed for t in good)]
        returned = _operands_among(good[0], leaves)
        for trial in good:
            require(all(map(operator.is_, _operands_among(trial, leaves), returned)))
            pairs = zip(arrays_in(trial.result), returned, strict=True)
            new = [part for part, operand in pairs if operand is None]
            require(not any(_overlap(part, trial.example(v)) for part in new for v in leaves))
        return cls(function, args, kwargs, name, good[-1], written, returned)

    def stage(self, call: Call, is_reached: Array | bool) -> list[Array]:
        """The arrays of the result. Errors and writes are reported to `call`."""
        return self.stage_run(call, Run(self), [is_reached, *(v.data for v in self.traced())])

    def traced(self) -> list[Traced]:
        return [leaf for leaf in distinct(self.args, self.kwargs) if isinstance(leaf, Traced)]

    def stage_run(self, call: Call, run: "Run", inputs: list[Any]) -> list[Array]:
        types = [jax.ShapeDtypeStruct((), np.dtype(np.uint32))] * 2 + run.types
        outcome, text, *arrays = compute_on_host(run, types, inputs, self.name)
        call.give_up_if(outcome == 1, f"gets an unforeseen error or shape from {self.name}")
        for code, error in enumerate(run.errors, 2):
            call.checks.append(Check(outcome == code, error, _message, (text,)))
        call.uses_host = True
        count = len(arrays) - len(self.written)
        call.writes += zip(self.written, arrays[count:], strict=True)
        return arrays[:count]


@dataclass(frozen=True)
class _Input:
    """The place of a traced operand among the arrays that the program sends."""

    position: int
    kind: type
    dtype: operands.DType
    axes: tuple[int, ...]
    """From the slowest in memory to the fastest."""

    def value(self, arrays: Sequence[NDArray[Any]]) -> Any:
        array = arrays[self.position]
        if self.kind is not np.ndarray:
            return self.kind(array[()])
        if self.axes == tuple(range(array.ndim)):
            return np.array(array, self.dtype)
        copy = np.array(array.transpose(self.axes), self.dtype, order="C")
        return copy.transpose(np.argsort(self.axes))


class Run:
    """What the host does each time that the program gets here. It keeps nothing of the trace."""

    def __init__(self, plan: HostCall) -> None:
        inputs = {id(leaf): _input(position, leaf) for position, leaf in enumerate(plan.traced())}
        self.arguments, self.written, self.returned = operands.map_leaves(
            lambda leaf: inputs.get(id(leaf), leaf),
            ((plan.args, plan.kwargs), plan.written, plan.returned),
        )
        self.arrays = [v for v in distinct(*self.arguments) if isinstance(v, _Input | np.ndarray)]
        examples = arrays_in([plan.trial.result, [*map(plan.trial.example, plan.written)]])
        self.types = [jax.ShapeDtypeStruct(np.shape(e), operands.dtype_of(e)) for e in examples]
        self.function = plan.function
        self.outline, self.settings = outline(plan.trial.result), np.geterr()
        is_algebra = "linalg" in (getattr(plan.function, "__module__", None) or "")
        self.errors = (ValueError, np.linalg.LinAlgError if is_algebra else IndexError)

    def __call__(self, is_reached: NDArray[Any], *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        code = checksum = 0
        try:
            if is_reached:
                return [np.zeros((), np.uint32)] * 2 + self.results(arrays)
        except Exception as error:
            code = 2 + self.errors.index(type(error)) if type(error) in self.errors else 1
            checksum = _remembered(str(error))
        blanks = [np.zeros(result.shape, result.dtype) for result in self.types]
        return [np.array(code, np.uint32), np.array(checksum, np.uint32), *blanks]

    def results(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        given = {
            id(leaf): leaf.value(arrays) if isinstance(leaf, _Input) else leaf.copy("K")
            for leaf in self.arrays
        }
        args, kwargs = operands.map_leaves(lambda leaf: given.get(id(leaf), leaf), self.arguments)
        changed: set[int] = set()
        with np.errstate(**self.settings):
            result = _noting_changes(self.function, changed, *args, **kwargs)
        written = [given[id(leaf)] for leaf in self.written]
        if outline(result) != self.outline or changed - set(map(id, written)):
            raise UnknownShape
        parts = zip(arrays_in(result), self.returned, strict=True)
        if any(leaf is not None and part is not given[id(leaf)] for part, leaf in parts):
            raise UnknownShape
        pairs = zip(arrays_in([result, written]), self.types, strict=True)
        return [np.asarray(part, kind.dtype) for part, kind in pairs]


def _input(position: int, leaf: Traced) -> _Input:
    example = leaf.example
    if not isinstance(example, np.ndarray | jax.Array):
        return _Input(position, type(example), leaf.data.dtype, ())
    strides = getattr(example, "strides", (0,) * example.ndim)
    axes = sorted(range(example.ndim), key=lambda axis: -abs(strides[axis]))
    return _Input(position, np.ndarray, example.dtype, tuple(axes))


def _noting_changes(function: Function, changed: set[int], /, *args: Any, **kwargs: Any) -> Any:
    arrays = [leaf for leaf in operands.leaves((args, kwargs)) if isinstance(leaf, np.ndarray)]
    before = [array.tobytes() for array in arrays]
    result = function(*args, **kwargs)
    changed.update(id(a) for a, old in zip(arrays, before, strict=True) if a.tobytes() != old)
    # What is there to be written counts, even if this time it stayed the same.
    targets = [kwargs.get("out"), args[getattr(function, "nin", len(args)) :]]
    entry = form_for(function)
    targets += arrays[:1] if result is None or (entry and entry.writes) else []
    changed.update(id(v) for v in operands.leaves(targets) if isinstance(v, np.ndarray))
    return result


def distinct(args: Operand, kwargs: dict[str, Operand]) -> list[Any]:
    return list({id(leaf): leaf for leaf in operands.leaves((args, kwargs))}.values())


def _can_be_sent(leaf: Any) -> bool:
    if isinstance(leaf, Traced):
        is_plain = not isinstance(leaf.example, slice) and operands.is_stageable(leaf.data.dtype)
        return is_plain and all(isinstance(size, int) for size in leaf.data.shape)
    if isinstance(leaf, type):
        return leaf in _NUMBERS or issubclass(leaf, np.generic)
    is_array = type(leaf) is np.ndarray and leaf.dtype != object
    return is_array or isinstance(leaf, _INERT) or is_distribution(leaf)


def is_distribution(value: object) -> bool:
    """Whether it is `scipy.stats.norm` or its like, whose only state serves random draws."""
    if not type(value).__module__.startswith("scipy.stats"):
        return False
    return any(value is known for known in vars(sys.modules["scipy.stats"]).values())


def is_plain_function(function: object) -> bool:
    """Whether it holds no state and no callback, as a `poly1d` and a `vectorize` do."""
    if isinstance(function, np.ufunc):
        return not all("O" in loop for loop in function.types)
    return isinstance(function, _CODE) and "<locals>" not in getattr(function, "__qualname__", "")


def arrays_in(result: Any) -> list[Any]:
    return [leaf for leaf in operands.leaves(result) if leaf is not None]


def _operands_among(trial: Trial, leaves: list[Any]) -> list[Operand]:
    arrays = {id(e): leaf for leaf in leaves if isinstance(e := trial.example(leaf), np.ndarray)}
    return [arrays.get(id(part)) for part in arrays_in(trial.result)]


def _overlap(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


def _remembered(text: str) -> int:
    checksum = zlib.crc32(text.encode(errors="replace"))
    _messages[checksum] = text
    for old in list(_messages)[:-_KEPT_MESSAGES]:
        _messages.pop(old, None)
    return checksum


def _message(checksum: Any) -> str:
    return _messages.get(int(checksum), "")
