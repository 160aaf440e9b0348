"""From a trace's values to the operands of `libraries/numpy`, and writes the other way."""

import operator
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dy2st.errors import Escape, Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer, current_jax_trace
from dy2st.ir.primitives.bounded import length, resize
from dy2st.ir.sizes.cases import Renaming
from dy2st.ir.sizes.examples import example_size, making_a_view
from dy2st.ir.sizes.indices import Masked, Span
from dy2st.ir.sizes.reshapes import checking_reshapes
from dy2st.ir.sizes.size import is_bounded, room
from dy2st.libraries.numpy import evaluation
from dy2st.libraries.numpy.forms import NoForm
from dy2st.libraries.numpy.indexing import InRange, Measured, Part, Window, axes_of
from dy2st.libraries.numpy.operands import Operand, Sized, Traced, example_of, is_constant, leaves
from dy2st.libraries.numpy.views import Selector
from dy2st.runtime.kinds.numpy_parts import note_assignment, read_on_host
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.sizes import dim_of
from dy2st.staging.branches import split
from dy2st.staging.trace import Trace
from dy2st.staging.trips import ExactPerTrip, apply_exactly, int_bounds
from dy2st.state.provenance import describe
from dy2st.values import scalars
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer, NumpyView, example_shape, view_data
from dy2st.values.numpy_subclasses import NumpySubclass
from dy2st.values.operations import Rank
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import Exact, FreeSize, Scalar

_MOST_CHOICES = 4  # Each multiplies the copies of the call.


class _Undecided(Escape):
    """An operand holds a `Choice`, as an item of a list or as the base of a view."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice


def with_operands(
    trace: Trace, use: Callable[["Operands"], Any], chosen: dict[int, object] | None = None
) -> Any:
    """Run `use`, once for each option of any `Choice` that its operands turn out to hold."""
    try:
        return use(Operands(trace, chosen or {}))
    except _Undecided as undecided:
        choice = undecided.choice
    if len(chosen or ()) >= _MOST_CHOICES:
        choice.concrete()
    return split(
        trace, choice, lambda one: with_operands(trace, use, {**(chosen or {}), id(choice): one})
    )


class Operands:
    """Converts the arguments of one call, and remembers what each operand stands for."""

    def __init__(self, trace: Trace, chosen: dict[int, object]) -> None:
        self.trace, self._chosen, self.renaming = trace, chosen, Renaming()
        self.arrays: dict[int, tuple[NumpyArray, Operand]] = {}
        """Each NumPy array that was met, by its identity, with its operand."""
        self.exact: list[Exact] = []
        self.instances: list[NumpySubclass] = []

    def of(self, value: Any) -> Operand:
        if type(value := self._settled(value)) in PLAIN:
            return value
        if isinstance(value, NumpySubclass):
            self.trace.journal.check(value)
            self.instances.append(value)
            return self.of(value.array)
        if isinstance(value, NumpyArray):
            if id(value) not in self.arrays:
                self.arrays[id(value)] = value, self._array(value)
            return self.arrays[id(value)][1]
        if isinstance(value, StandIn):
            return self._number(value)
        if isinstance(value, Tracer):
            return Traced(self.renaming.array(value), probes.example(self.trace, value, 0))
        if isinstance(value, slice):
            return slice(*map(self._bound, (value.start, value.stop, value.step)))
        if isinstance(value, tuple) or type(value) in (list, deque):
            items = [self.of(item) for item in tracking.opened(self.trace, value)]
            return tuple(items) if isinstance(value, tuple) else items
        return value

    def index(self, array: Operand, index: Any) -> Operand:
        """The same for a subscript, where a slice that follows a loop's index may be a window."""
        if not isinstance(index := self._settled(index), tuple) or type(index) in (Span, Masked):
            return self.index(array, (index,))
        shape = array.data.shape if isinstance(array, Traced) else np.shape(array)
        parts = [self._part(self._settled(part), shape) for part in index]
        return tuple(
            (axis < len(shape) and window_of(part, shape[axis])) or self.of(part)
            if isinstance(part, slice)
            else part
            for part, axis in zip(parts, axes_of(parts, len(shape)), strict=True)
        )

    def array_behind(self, operand: Operand) -> NumpyArray | None:
        return next((array for array, own in self.arrays.values() if own is operand), None)

    def _settled(self, value: Any) -> Any:
        if not isinstance(value := force(value), Choice):
            return value
        if id(value) not in self._chosen:
            raise _Undecided(value)
        return force(self._chosen[id(value)])

    def _bound(self, value: Any) -> Operand:
        return (
            value.concrete() if isinstance(value := self._settled(value), Exact) else self.of(value)
        )

    def _part(self, part: Any, shape: tuple[Any, ...]) -> Operand:
        if type(part) not in (Span, Masked):
            return part if isinstance(part, slice) else self.of(part)
        if isinstance(part.size, Scalar):  # A merge has made a number of it.
            most = max(map(room, shape))
            size = dim_of(self.trace, part.size)
            part = part._replace(size=jax.core.min_dim(jax.core.max_dim(size, 0), most))
        return self._measured(part)

    def _measured(self, part: Span | Masked) -> Measured:
        size = self.renaming.size(dim_of(self.trace, part.size))
        if isinstance(part, Span):
            part = Span(dim_of(self.trace, part.start), size, part.step)
            return Measured(
                length(part.start), Span(0, example_size(size), part.step).example(), part
            )
        mask = self.renaming.array(part.mask)
        example = Masked(np.empty(example_shape(mask), bool), example_size(size), None).example()
        return Measured(mask, example, Masked(mask, size, part.unknown))

    def _number(self, value: StandIn) -> Operand:
        if isinstance(value, Scalar):
            return Traced(value.array, value.eager_type(0))
        if isinstance(value, FreeSize):
            size = self.renaming.size(value.size)
            return Sized(scalars.staged(value), probes.example(self.trace, value), size)
        if not (isinstance(value, Exact) and isinstance(value.sample, (*NUMBERS, np.number))):
            return value.concrete()
        self.exact.append(value)
        if not isinstance(data := value.staged(), jax.Array):
            return data
        bounds = int_bounds(value) if isinstance(value, ExactPerTrip) else None
        return InRange(data, 0, *bounds) if bounds else Traced(data, value.eager_type(0))

    def _array(self, array: NumpyArray) -> Operand:
        self.trace.journal.check(array)
        if isinstance(array, NumpyBuffer):
            if isinstance(array.data, Tracer):
                return Traced(self.renaming.array(array.data), array.blank())
            return array.data if array.dtype.isnative else array.blank(array.data)
        assert isinstance(array, NumpyView)
        base = self.of(array.base)
        indices = tuple(self.index(base, index) for index in array.indices)
        if is_constant((base, indices)):
            return array.select(base, *indices)
        with making_a_view():
            example = array.select(self._blank(array.base), *example_of(indices))
        data = read_on_host(self.trace, array.base, *array.indices) if indices else None
        data = self._read(array, base, indices) if data is None else data
        if indices and isinstance(base, Traced):
            return Part(data, example, base, indices[0])
        return Traced(data, example)

    def _blank(self, array: NumpyArray) -> NDArray[Any]:
        """An example that may be written to, which a constant itself may not."""
        operand = self.of(array)
        blank: NDArray[Any] = (
            operand.example
            if isinstance(operand, Traced)
            else probes.example(self.trace, self._settled(array))
        )
        return blank

    def _read(self, view: NumpyView, base: Operand, indices: tuple[Operand, ...]) -> Any:
        source, jax_trace = base.data if isinstance(base, Traced) else base, current_jax_trace()
        is_special = self._chosen or self.renaming.cases
        if is_special or view.last_read[0] is not source or view.last_read[1] is not jax_trace:
            select = view.select
            try:
                if isinstance(select, Selector):
                    arguments = select.arguments(base, [self.of(FreeSize(n)) for n in select.sizes])
                    with checking_reshapes() if self.renaming.sizes else nullcontext():
                        outcome = evaluation.by_form(select.function, *arguments)
                    data = outcome.arrays[select.part or 0]
                else:  # Its indices were checked when it was made.
                    (data,) = evaluation.by_form(select, (base, *indices), {}).arrays
            except NoForm:
                raise _unsupported(view) from None
            view.last_read = None if is_special else source, jax_trace, data
        return view.last_read[2]

    def note_read(self, view: NumpyArray, data: Any) -> None:
        """Spare a view that has just been made from being read a second time."""
        is_special = self._chosen or self.renaming.cases
        if isinstance(view, NumpyView) and id(view) not in self.arrays and not is_special:
            if isinstance(base := self.of(view.base), Traced) and isinstance(data, Tracer):
                view.last_read = base.data, current_jax_trace(), data

    def write(self, target: Operand, data: jax.Array) -> None:
        """Give the array behind an operand new contents, and for a view, that part of its base."""
        array = self.array_behind(target)
        if not isinstance(array, NumpyView):
            if array is None:
                raise Refusal(Reason.OPAQUE_OBJECT, "the array that is written to")
            return store(self.trace, array, data)
        base = self.of(array.base)
        try:
            if isinstance(array.select, Selector):
                return self.write(base, widths.compute(array.select.written, base, data))
            index, value = self.index(base, array.indices[0]), Traced(data, self._blank(array))
            assignment = base, index, value
            self.assign(assignment, *evaluation.by_form(operator.setitem, assignment, {}).writes[0])
        except NoForm:
            raise _unsupported(array) from None

    def assign(self, assignment: tuple[Operand, ...], target: Operand, data: jax.Array) -> None:
        """The same for the write that `array[index] = value` comes to."""
        self.write(target, data)
        array, index, value = assignment
        if target is array and isinstance(array, Traced):
            note_assignment(self.trace, self.array_behind(array), array.data, index, value)


def _unsupported(view: NumpyView) -> Refusal:
    maker = describe(view.select.function) if isinstance(view.select, Selector) else "this slice"
    return Refusal(Reason.UNSUPPORTED, f"the view that {maker} makes")


def window_of(part: slice, size: Any) -> Window | None:
    """`array[i : i + width]`, if that is in range on every trip."""
    start, stop = force(part.start), force(part.stop)
    if not (isinstance(start, ExactPerTrip) and part.step is None and isinstance(size, int)):
        return None
    starts, stops = int_bounds(start), int_bounds(stop)
    if not (starts and stops and starts[0] >= 0 and stops[1] <= size):
        return None
    width = apply_exactly(lambda start, stop: stop - start, [start, stop])
    return Window(start.staged(), slice(0, width)) if type(width) is int and width >= 0 else None


def store(trace: Trace, buffer: NumpyArray, data: Any) -> None:
    trace.journal.before_write(buffer)
    if is_bounded(buffer.data.shape):  # A case may have renamed its sizes.
        data = resize(data, buffer.data.shape)
    buffer.data = data if isinstance(data, Tracer | np.ndarray) else np.array(data)


def others_among(operands: Operand) -> list[Any]:
    """The leaves that are neither numbers nor arrays nor text."""
    known = (Traced, np.ndarray, np.generic, np.dtype, np.ufunc, type)
    return [v for v in leaves(operands) if type(v) not in PLAIN and not isinstance(v, known)]


@view_data.rule(NumpyView, Rank.NUMPY)
def _view_data(trace: Trace, view: NumpyView) -> Any:
    def read(operands: Operands) -> Any:
        operand = operands.of(view)
        return operand.data if isinstance(operand, Traced) else operand

    return with_operands(trace, read)
