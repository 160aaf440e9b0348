"""The same call on the host, where operands have sizes that are known only at run time.

The host is sent their buffers and sizes. Trials at several sizes show whether each axis of the
result is fixed or follows an operand's, and each real result is checked against that.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from dy2st.host.memory_order import order_of, zeros_in_order
from dy2st.ir.primitives.bounded import buffer_of, length, resize
from dy2st.ir.sizes.examples import Assignment, assuming, example_size
from dy2st.ir.sizes.size import Dim, Shape, Size, is_bounded, room_for
from dy2st.libraries.numpy import operands
from dy2st.libraries.numpy.forms import Call, Function, require
from dy2st.libraries.numpy.host import HostCall, Run, UnknownShape, arrays_in, distinct, outline
from dy2st.libraries.numpy.operands import Array, Operand, Sized, Traced

COMPARES_FORMS = True  # See `Size`.


@dataclass
class BoundedHostCall:
    """`first` is the plan for the first of the made-up sizes. `shapes` are the result's."""

    first: HostCall
    traced: list[Traced]
    shapes: list[Shape]

    @classmethod
    def plan(
        cls,
        function: Function,
        args: Operand,
        kwargs: dict[str, Operand],
        name: str,
        assignments: Sequence[Assignment],
    ) -> "BoundedHostCall":
        traced = [leaf for leaf in distinct(args, kwargs) if isinstance(leaf, Traced)]
        dims = [dim for leaf in traced for dim in (*leaf.data.shape, getattr(leaf, "size", 0))]
        sizes = [dim for dim in dims if type(dim) is Size]
        plans, values = [], []
        for assignment in assignments:
            with assuming(assignment):
                fixed = {id(leaf): _fixed(leaf) for leaf in traced}
                values.append([*map(example_size, sizes)])
            given = operands.map_leaves(lambda v, own=fixed: own.get(id(v), v), (args, kwargs))  # type: ignore[misc]
            plans.append(plan := HostCall.plan(function, given[0], given[1], name))
            require(not plan.written and all(operand is None for operand in plan.returned))
        results = [arrays_in(plan.trial.result) for plan in plans]
        require(len({tuple(map(np.ndim, arrays)) for arrays in results}) == 1)
        known = list(zip(sizes, np.transpose(values), strict=True))
        seen = [np.array([*map(np.shape, arrays)]).T for arrays in zip(*results, strict=True)]
        return cls(plans[0], traced, [tuple(_dim(n, known) for n in axes) for axes in seen])

    def stage(self, call: Call, is_reached: Array | bool) -> list[Array]:
        run = _BoundedRun(self.first, [room_for(shape) for shape in self.shapes])
        shapes = [*(leaf.data.shape for leaf in self.traced), *self.shapes]
        sizes = jnp.stack([length(dim) for shape in (*shapes, [0]) for dim in shape])
        inputs = [is_reached, *(buffer_of(leaf.data) for leaf in self.traced), sizes]
        return list(map(resize, self.first.stage_run(call, run, inputs), self.shapes))


def _fixed(leaf: Traced) -> Traced:
    """With an example of the sizes that are being assumed."""
    shape, example = tuple(map(example_size, leaf.data.shape)), leaf.example
    if is_bounded(leaf.data.shape):
        require(type(example) is np.ndarray)
        example = zeros_in_order(shape, example.dtype, order_of(example))
    data: Any = jax.ShapeDtypeStruct(shape, leaf.data.dtype)
    if isinstance(leaf, Sized):
        return Sized(data, example_size(leaf.size), leaf.size)
    return Traced(data, example)


def _dim(seen: NDArray[Any], known: list[tuple[Size, NDArray[Any]]]) -> Dim:
    """What an axis of the result is, given its length in each trial and those of the sizes."""
    for size, values in [(0, np.zeros_like(seen)), *known]:
        if len(offsets := set((seen - values).tolist())) == 1:
            return jax.core.max_dim(size + offsets.pop(), 0)
    raise UnknownShape


class _BoundedRun(Run):
    """Cuts the operands out of their buffers, and pads the results."""

    def __init__(self, plan: HostCall, rooms: list[Shape]) -> None:
        super().__init__(plan)
        pairs = zip(rooms, self.types, strict=True)
        self.types = [jax.ShapeDtypeStruct(room, kind.dtype) for room, kind in pairs]
        self.example = plan.trial.result

    def results(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        *buffers, sizes = arrays
        rest = iter(sizes.tolist())
        cut = [np.asarray(b[tuple(slice(next(rest)) for _ in b.shape)]) for b in buffers]
        exact = copy.copy(self)
        exact.outline = outline(self.example, rest)
        padded = [np.zeros(kind.shape, kind.dtype) for kind in self.types]
        for buffer, result in zip(padded, Run.results(exact, cut), strict=True):
            buffer[tuple(map(slice, result.shape))] = result
        return padded
