"""A graph that takes many small values as one array, and gives many as one.

JAX spends some microseconds on each value that crosses between the host and a program, which for a
filter's twenty little matrices is longer than the program runs. `host/bundles.py` has the other
half. The inputs are 32-bit words, which `jit` never narrows. Each output item takes 64 bits.
"""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs, widths
from dy2st.ir.arrays import cast, has_kind, spec
from dy2st.ir.graph import Graph
from dy2st.ir.jaxprs import ArrayType, size_of
from dy2st.ir.rewriting import Builder, renamed

WORD, SLOT = np.dtype(np.uint32), np.dtype(np.uint64)
_MOST_ITEMS = 2**11
"""Larger arrays gain less than their further copies cost."""


def fits_a_bundle(atom: jaxprs.Atom, is_input: bool) -> bool:
    array_type = atom.aval
    if jaxprs.is_ref(atom) or not has_kind(array_type, "biuf") or sys.byteorder != "little":
        return False
    is_plain = array_type.sharding.mesh.empty and 0 < size_of(atom) <= _MOST_ITEMS
    return is_plain and (array_type.dtype.itemsize >= WORD.itemsize or not is_input)


def _unbundled(types: Sequence[ArrayType], words: Any) -> list[Any]:
    """Those of 64 bits come first."""
    wide = sum(t.size for t in types if t.dtype.itemsize == SLOT.itemsize)
    pairs = lax.slice_in_dim(words, 0, 2 * wide).reshape(wide, 2)
    low, high = (lax.index_in_dim(pairs, half, 1, False).astype(SLOT) for half in (0, 1))
    slots = lax.bitwise_or(low, lax.shift_left(high, SLOT.type(32)))

    def part(array_type: ArrayType, start: int) -> Any:
        is_wide = array_type.dtype.itemsize == SLOT.itemsize
        source, start = (slots, start) if is_wide else (words, start + wide)
        bits = lax.slice_in_dim(source, start, start + array_type.size)
        items = lax.bitcast_convert_type(lax.reshape(bits, array_type.shape), array_type.dtype)
        return cast(items, array_type.dtype, array_type.weak_type)

    return list(map(part, types, starts_of(types)))


def _bundled(*arrays: Any) -> list[Any]:
    def slots(array: Any) -> Any:
        if has_kind(array, "f"):
            array = lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
        return lax.reshape(lax.convert_element_type(array, SLOT), (array.size,))

    return [lax.concatenate(list(map(slots, arrays)), 0)]


def starts_of(types: Sequence[ArrayType]) -> list[int]:
    return [0, *itertools.accumulate(math.prod(t.shape) for t in types[:-1])]


def with_bundles(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """Each bundle takes the last place. `inputs` and `outputs` say what goes in them, in order."""
    jaxpr, builder = graph.jaxpr, Builder()
    taken = [jaxpr.invars[len(graph.constants) + place] for place in inputs]
    invars, names = [var for var in jaxpr.invars if var not in taken], {}
    if taken:
        types = jaxprs.types_of(taken)
        count = sum(t.size * t.dtype.itemsize for t in types) // WORD.itemsize
        invars.append(core.Var(spec((count,), WORD)))
        unbundle = functools.partial(widths.compute, _unbundled, types)
        names = dict(zip(taken, builder.emit(unbundle, invars[-1:]), strict=True))
    for equation in jaxpr.eqns:
        builder.apply(lambda *_: None, equation, names)
    results = renamed(jaxpr.outvars, names)
    outvars = [atom for place, atom in enumerate(results) if place not in outputs]
    if outputs:
        given = [results[place] for place in outputs]
        outvars += builder.emit(functools.partial(widths.compute, _bundled), given)
    return Graph(jaxprs.build(invars, outvars, builder.equations, jaxpr), graph.constants)
