"""`heapq` on keys that depend on arrays. Each item ends up where Python's own heap has it."""

import heapq
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.ir import widths
from dy2st.runtime.builtin_functions.registry import handles
from dy2st.runtime.kinds.ordering import Keys, depends_on_arrays, keys_of, reorder
from dy2st.runtime.objects.logic import both, choose
from dy2st.staging.branches import raise_if
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.operations import DECLINED

State = tuple[jax.Array, jax.Array]
"""The position that each item came from, and whether a comparison has met a tie."""


class _Sifting:
    """The moves of a binary heap, made on the positions of its items."""

    def __init__(self, vectors: list[jax.Array]) -> None:
        self.vectors = vectors

    def _compare(self, state: State, a: jax.Array, b: jax.Array) -> tuple[Any, Any]:
        """Whether the item at `a` is less than that at `b`, and whether they are equal."""
        is_less, is_equal = jnp.asarray(False), jnp.asarray(True)
        for vector in self.vectors:
            x, y = vector[state[0][a]], vector[state[0][b]]
            is_less, is_equal = is_less | is_equal & (x < y), is_equal & (x == y)
        return is_less, is_equal

    def swapped(self, state: State, a: Any, b: Any) -> State:
        order, places = state[0], jnp.arange(len(state[0]))
        return jnp.where(places == a, order[b], jnp.where(places == b, order[a], order)), state[1]

    def towards_root(self, state: State, root: Any, place: Any) -> State:
        def step(carry: Any) -> Any:
            state, place = carry
            parent = (place - 1) // 2
            is_less, is_tie = self._compare(state, place, parent)
            order, met_tie = self.swapped(state, place, jnp.where(is_less, parent, place))
            return (order, met_tie | is_tie), jnp.where(is_less, parent, root)

        return lax.while_loop(lambda c: c[1] > root, step, (state, place))[0]

    def into_place(self, state: State, root: Any, size: Any) -> State:
        """Down along the lesser children to a leaf, and then up as far as it belongs."""

        def step(carry: Any) -> Any:
            state, place = carry
            left = 2 * place + 1
            is_less, is_tie = self._compare(state, left, left + 1)
            child = left + ((left + 1 < size) & ~is_less)
            order, met_tie = self.swapped(state, place, child)
            return (order, met_tie | is_tie & (left + 1 < size)), child

        state, leaf = lax.while_loop(lambda c: 2 * c[1] + 1 < size, step, (state, root))
        return self.towards_root(state, root, leaf)


_ROOT = np.int32(0)
Move = Callable[[_Sifting, State, jax.Array], State]


def _move(trace: Trace, heap: list[Any], move: Move) -> None:
    keys, trace.notes.imitates_python = Keys(trace, keys_of(heap, None)), True
    start = jnp.arange(len(keys.is_item), dtype=np.int32), jnp.asarray(False)
    order, met_tie = widths.compute(move, _Sifting(keys.vectors), start, keys.length)
    keys.give_up_on(met_tie)
    reorder(trace, heap, order)


def _is_staged(heap: object, *items: object) -> bool:
    return type(heap) is list and depends_on_arrays((heap, items))


def _check_not_empty(trace: Trace, heap: list[Any]) -> None:
    if (has_items := operations.truth(heap)) is False:
        heapq.heappop([])
    if has_items is not True:
        raise_if(trace, ~has_items, lambda: heapq.heappop([]))


@handles(heapq.heappush)
def _push(trace: Trace, heap: Any, item: object, /) -> Any:
    if not _is_staged(heap, item):
        return DECLINED
    operations.call(list.append, (heap, item), {})
    return _move(trace, heap, lambda sift, state, size: sift.towards_root(state, _ROOT, size - 1))


@handles(heapq.heappop)
def _pop(trace: Trace, heap: Any, /) -> Any:
    def root_to_the_end(sift: _Sifting, state: State, size: jax.Array) -> State:
        return sift.into_place(sift.swapped(state, _ROOT, size - 1), _ROOT, size - 1)

    if not _is_staged(heap):
        return DECLINED
    _check_not_empty(trace, heap)
    _move(trace, heap, root_to_the_end)
    return operations.call(list.pop, (heap,), {})


@handles(heapq.heapreplace)
def _replace(trace: Trace, heap: Any, item: object, /) -> Any:
    if not _is_staged(heap, item):
        return DECLINED
    _check_not_empty(trace, heap)
    least = operations.get_item(heap, 0)
    operations.set_item(heap, 0, item)
    _move(trace, heap, lambda sift, state, size: sift.into_place(state, _ROOT, size))
    return least


@handles(heapq.heappushpop)
def _push_and_pop(trace: Trace, heap: Any, item: object, /) -> Any:
    if not _is_staged(heap, item):
        return DECLINED
    enters = both(lambda: heap, lambda: operations.binary("<", operations.get_item(heap, 0), item))
    return choose(enters, lambda: _replace(trace, heap, item), lambda: item)


@handles(heapq.heapify)
def _heapify(trace: Trace, heap: Any, /) -> Any:
    def all_parents(sift: _Sifting, state: State, size: jax.Array) -> State:
        def step(done: jax.Array, state: State) -> State:
            return sift.into_place(state, size // 2 - 1 - done, size)

        return lax.fori_loop(_ROOT, size // 2, step, state)  # type: ignore[no-any-return]

    return _move(trace, heap, all_parents) if _is_staged(heap) else DECLINED


@operations.call.rule(type(heapq.nsmallest), operations.Rank.USERS + 1)
def _best_few(trace: Trace, function: Any, args: Any, kwargs: Any) -> Any:
    if function not in (heapq.nsmallest, heapq.nlargest) or len(args) != 2 or {*kwargs} - {"key"}:
        return DECLINED
    items = operations.call(sorted, args[1:], {**kwargs, "reverse": function is heapq.nlargest})
    return operations.get_item(items, slice(operations.call(max, (args[0], 0), {})))
