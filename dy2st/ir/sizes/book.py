"""The sizes of one trace, kept so that the same number or the same mask gives the same size."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from dy2st.ir import widths
from dy2st.ir.jax_compat import JaxTrace, Tracer, below_autodiff, current_jax_trace, owner_of
from dy2st.ir.primitives import bounded
from dy2st.ir.sizes import origins
from dy2st.ir.sizes.polynomials import Bound, Unknown
from dy2st.ir.sizes.size import Dim, Size, as_dim, new_size, original

COMPARES_FORMS = True  # See `Size`.
FAR = 2**28
"""An integer is taken to be no further from 0, so that sums of a few fit in 32 bits."""

_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "convert_element_type": lambda size: size,
    "optimization_barrier": lambda size: size,
}
_DEPTH = 12


class SizeBook:
    """Makes sizes, and knows in which graph each one gets its value."""

    def __init__(self) -> None:
        self._homes: dict[Unknown, JaxTrace] = {}
        self._sizes: dict[Hashable, tuple[Dim, Any]] = {}
        self.indices: set[Unknown] = set()
        """Those that follow the index of a rolled loop, and no array."""

    @property
    def is_used(self) -> bool:
        return bool(self._homes)

    def following_an_index(self, size: Dim) -> Dim:
        self.indices |= size.polynomial.unknowns if type(size) is Size else set()
        return size

    def define(self, size: Dim, value: Array) -> Dim:
        """Give a new size its value, in the current graph."""
        if type(size) is Size:
            [unknown] = size.polynomial.unknowns
            self._homes[unknown] = below_autodiff(current_jax_trace())
        return bounded.define(size, value)

    def is_visible(self, dim: Dim) -> bool:
        """Whether the graphs that define it are the current one, or are around it."""
        unknowns = dim.polynomial.original.unknowns if type(dim) is Size else ()
        missing = {self._homes[unknown] for unknown in unknowns if unknown in self._homes}
        around = current_jax_trace()
        while missing and around is not None:
            missing.discard(around)
            around = getattr(around, "parent_trace", None)
        return not missing

    def is_callers(self, dim: Dim) -> bool:
        """Whether it came with an argument, as when JAX calls a derivative rule."""
        return type(dim) is Size and self._homes.keys().isdisjoint(dim.polynomial.original.unknowns)

    def remembered(self, key: Hashable, make: Callable[[], Dim], held: Any = None) -> Dim:
        """`held` keeps alive whatever `key` knows by its `id`."""
        if key not in self._sizes or not self.is_visible(self._sizes[key][0]):
            self._sizes[key] = make(), held
        return self._sizes[key][0]

    def count_of(self, mask: Array) -> Dim:
        """The number of true items of a mask."""

        def make() -> Dim:
            with _at_home(mask):
                return self.define(new_size(mask.size), jnp.sum(mask, dtype=bounded.LENGTH))

        return (
            self.remembered(("count", origins.fingerprint(mask)), make, mask)
            if mask.shape != (0,)
            else 0
        )

    def size_of(self, number: Any, bounds: tuple[Bound, Bound] | None = None) -> Dim:
        """A traced integer as a size, which may be negative. `bounds` is what the caller knows."""
        if bounds:
            return self._unknown_for(number, bounds)
        constant = origins.constant_value(number)
        return self._taken_apart(number, _DEPTH) if constant is None else int(constant)

    def _taken_apart(self, number: Any, depth: int) -> Dim:
        if not isinstance(number, Tracer):
            return int(number)
        origin = origins.origin_of(number)
        if origin and origin.name == "dy2st_size_value":
            return original(origin.equation.params["size"])
        if (mask := origins.counted_mask(number)) is not None:
            return self.count_of(mask)
        is_known = ("number", origins.fingerprint(number)) in self._sizes
        if origin and depth and origin.name in _ARITHMETIC and not is_known:
            if all(map(_is_index, [number, *origin.operands])):
                parts = [self._taken_apart(operand, depth - 1) for operand in origin.operands]
                size = _ARITHMETIC[origin.name](*parts)
                if (
                    type(size) is not Size
                    or max(-size.polynomial.low, size.polynomial.high) < 4 * FAR
                ):
                    return size
        return self._unknown_for(number, origins.value_range(number))

    def _unknown_for(self, number: Any, bounds: tuple[Bound, Bound]) -> Dim:
        def make() -> Dim:
            low, high = (min(max(end, -FAR), FAR) for end in bounds)
            with _at_home(number):
                return self.define(as_dim(Unknown(low, high)), _narrowed(number, bounds))

        return self.remembered(("number", origins.fingerprint(number)), make, number)


def _is_index(value: Any) -> bool:
    kind = widths.type_of(value)
    return bool(not kind.shape and kind.dtype in (np.int32, np.int64))


def _narrowed(number: Any, bounds: tuple[Bound, Bound]) -> Array:
    def narrow() -> Array:
        value = lax.min(number, np.asarray(FAR, number.dtype)) if bounds[1] > FAR else number
        value = lax.max(value, np.asarray(-FAR, number.dtype)) if bounds[0] < -FAR else value
        return lax.convert_element_type(value, bounded.LENGTH)

    return widths.compute_as([number.dtype], narrow)


@contextlib.contextmanager
def _at_home(value: Any) -> Iterator[None]:
    """Trace into the graph that made `value`, so that a size is visible wherever that is."""
    is_in_graph = isinstance(value, Tracer) and hasattr(value, "parent")
    with core.set_current_trace(owner_of(value) if is_in_graph else current_jax_trace()):
        yield
