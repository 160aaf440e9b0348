"""Passing an array that only some kinds of exit change through its slot on the others too.

After `if skip: continue`, the rest of the trip is a `cond` that gives the new array. Its other arm
would give zeros, and where the paths meet a select would copy the whole array on each trip.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from types import CellType
from typing import Any

from dy2st.ir.jax_compat import Tracer
from dy2st.ir.jaxprs import size_of
from dy2st.staging.array_types import scalar_type_of, type_of
from dy2st.staging.exits import RETURN, Exit, Raised
from dy2st.staging.plans import Copy, Keep, Merged, Plan, Slot, Take, slot_key
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.values.lazy import peek
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.protocol import Contents
from dy2st.values.scalars import Scalar

_LARGE = 1024
"""Elements. A smaller part of an object is left to the select, and its object stays unwritten."""


def share_slots(
    trace: Trace,
    groups: Mapping[Hashable, list[Exit]],
    plans: Mapping[Hashable, Plan],
    slots: Mapping[Hashable, Slot],
    dead: Callable[[Hashable], Collection[int]],
) -> None:
    kinds = [kind for kind in groups if not isinstance(kind, Raised)]
    for kind in kinds:
        sharing = _Sharing(trace, slots, groups[kind], may_rebuild=RETURN not in groups)
        own = {*dead(kind), *(id(obj) for obj, _ in plans[kind].changes)}
        for holder, parts in [change for other in kinds for change in plans[other].changes]:
            is_variable = type(holder) in (CellType, NumpyBuffer)
            if id(holder) in own or not (is_variable or sharing.may_rebuild):
                continue
            now = trace.journal.read(holder)
            if shared := sharing.of_parts(now, parts, (id(holder),), is_variable):
                plans[kind].changes.append((holder, shared))
                own.add(id(holder))


@dataclass
class _Sharing:
    """For the `exits` of one kind."""

    trace: Trace
    slots: Mapping[Hashable, Slot]
    exits: list[Exit]
    may_rebuild: bool
    """Whether the paths are sure to meet, where objects and tuples are merged in any case."""

    def of_parts(
        self, now: Contents, parts: Mapping[Any, Merged], path: tuple[Any, ...], of_any_size: bool
    ) -> dict[Any, Merged] | None:
        """`parts` is another kind's plan for an object. None if nothing of it can be shared."""
        shared = {
            key: merged
            for key in parts
            if key in now
            if (merged := self._of(peek(now[key]), parts[key], (*path, key), of_any_size))
        }
        return {k: shared.get(k, Keep(peek(v))) for k, v in now.items()} if shared else None

    def _of(
        self, value: Any, part: Merged, path: tuple[Any, ...], of_any_size: bool
    ) -> Merged | None:
        if isinstance(part, Copy) and self.may_rebuild and not part.adapter.mutable:
            adapter = adapter_for(value)
            if adapter is not part.adapter or adapter.layout(value) != part.layout:
                return None
            parts = self.of_parts(self.trace.journal.read(value), part.parts, path, False)
            return Copy(adapter, part.layout, [value], [], {}, path, parts) if parts else None
        if not isinstance(part, Take) or not isinstance(value, Tracer | Scalar):
            return None
        if part.shape is not None or part.slot != slot_key(path, type_of(value)):
            return None
        if not of_any_size and not (isinstance(value, Tracer) and size_of(value) >= _LARGE):
            return None
        self.slots[part.slot].values.update(dict.fromkeys(self.exits, value))
        return Take(part.slot, scalar_type_of(value), None, self.trace.merges.former_types(value))
