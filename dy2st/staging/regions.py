"""Tracing a block once into its own jaxpr, and then undoing what it changed."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import Tracer, current_jax_trace, owner_of
from dy2st.ir.jaxprs import ArrayType
from dy2st.ir.primitives.bounded import length
from dy2st.ir.sizes.size import Size, original
from dy2st.staging.exits import Exit, Jump, Raised
from dy2st.staging.padding import padded
from dy2st.staging.scan_rows import FEW_ROWS, ScanRow, is_stackable
from dy2st.staging.slow_calls import note_region
from dy2st.staging.trace import Region, Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import has_default
from dy2st.state.journal import Journal, Snapshot
from dy2st.state.provenance import describe
from dy2st.state.shadows import Unread
from dy2st.state.walk import reachable
from dy2st.values.lazy import Lazy, force, peek
from dy2st.values.protocol import Contents
from dy2st.values.scalars import FreeSize

MAX_NESTING = 200
_TELLING_SHARE, _MARGIN = 1 / 8, 1.25
"""Of the limit: what a loop must have used, and what the trace must be heading for."""


@dataclass
class Traced:
    """A region after its trace. The last exit is the one taken when no other is."""

    exits: list[Exit]
    graph: Graph | None = None
    outputs: tuple[Any, ...] = ()
    leaving: Sequence[object] = ()
    """All that its exits lead to, but for plain values and the parts of older objects."""

    @property
    def computes(self) -> bool:
        return bool(self.graph and self.graph.jaxpr.eqns)

    def replay(self, *inputs: Any) -> dict[int, Any]:
        """Add it to the graph being made. Maps the id of each of its tracers to the new value."""
        values = self.graph.splice(*inputs) if self.graph else []
        return dict(zip(map(id, self.outputs), values, strict=True))


@contextmanager
def entering(trace: Trace, entered: Callable[[], Any] | None = None) -> Iterator[Region]:
    parent, journal = trace.region, trace.journal
    if parent.depth >= MAX_NESTING:
        raise RecursionError
    _count_region(trace)
    trace.untracked.look(parent.start.time)
    region = Region(parent, Snapshot(journal.now()), current_jax_trace(), entered)
    region.depth = parent.depth + 1
    outer_snapshots = journal.snapshots
    trace.region, journal.snapshots = region, [*outer_snapshots, region.start]
    for cell in trace.generator_cells:
        journal.protect(cell)
    try:
        yield region
    except BaseException:
        trace.untracked.look(region.start.time, may_refuse=False)
        raise
    else:
        trace.untracked.look(region.start.time)
    finally:
        trace.region, journal.snapshots = parent, outer_snapshots


def _count_region(trace: Trace) -> None:
    options = trace.options
    trace.budget.regions += 1
    note_region()
    most = options.most_regions
    if options.too_many_regions or (most is not None and trace.budget.regions > most):
        raise _too_many_regions(trace)


def foresee_regions(trace: Trace, so_far: int, trips: int, left: int) -> None:
    """Give up early on an unrolled loop whose `trips` have had `so_far` regions, and go on so."""
    most, in_the_end = trace.options.most_regions, trace.budget.regions + so_far / trips * left
    if most and trips > 1 and so_far > most * _TELLING_SHARE and in_the_end > most * _MARGIN:
        raise _too_many_regions(trace)


def _too_many_regions(trace: Trace) -> Refusal:
    options, subject = trace.options, "the number of branches and loops that are traced"
    options.too_many_regions = options.too_many_regions or Refusal(Reason.TOO_LARGE, subject)
    return options.too_many_regions


def trace_region(
    trace: Trace,
    run: Callable[..., Jump | None],
    *types: ArrayType,
    entered: Callable[[], Any] | None = None,
    dead: Collection[int] = (),
) -> Traced:
    """`dead` holds the ids of cells whose values need not leave the region."""
    result, journal = Traced([]), trace.journal

    def traced(*inputs: Any) -> list[Any]:
        with entering(trace, entered) as region:
            try:
                last = trace.capture(lambda: run(*inputs))
                result.exits = [*region.exits, last]
                for key, (obj, _) in region.start.saved.items():
                    contents = journal.read(obj)
                    for exit in result.exits:
                        exit.state.saved.setdefault(key, (obj, contents))
                for exit in result.exits:
                    exit.region = region
                result.leaving = _leaving(trace, region, result.exits, dead)
                own = _own_tracers(region, result.leaving)
                result.outputs = (*own.values(), *region.lengths.values())
            finally:
                for obj, contents in region.start.saved.values():
                    journal.restore(obj, contents)
        return list(result.outputs)

    result.graph = padded(Graph.trace(traced, *types), is_root=False)
    return result


def _leaving(trace: Trace, region: Region, exits: list[Exit], dead: Collection[int]) -> list[Any]:
    """The rows in a long list leave as their array, unless the region appended them to it."""
    journal, found, uncut = trace.journal, list[Any](), list[ScanRow]()

    def parts(state: Snapshot, obj: object) -> Contents:
        contents = journal.read(obj, state)
        if type(obj) is list and len(contents) >= FEW_ROWS:
            if len(region.start.saved.get(id(obj), (obj, contents))[1]) == len(contents):
                rows = {key: row for key, row in contents.items() if _is_own_row(region, row)}
                uncut.extend(rows.values())
                return {**contents, **{key: row.stacked for key, row in rows.items()}}
        if isinstance(obj, dict | set) and _has_new_identity(journal, contents, region.start.time):
            subject = f"{describe(obj)} whose keys are objects from a branch or loop"
            raise Refusal(Reason.UNKNOWN_CONTENTS, subject)
        return contents

    def read(state: Snapshot, value: object) -> Contents | None:
        if isinstance(value, ScanRow) and value.home is region.jax_trace:
            return {0: force(value), 1: value.stacked}
        if isinstance(value, Lazy):
            return None if isinstance(value, Unread) else {0: force(value)}
        adapter = None if isinstance(value, Tracer) else adapter_for(value)
        if (owner := journal.owner(value)) is not None:
            if max(journal.birth(owner), journal.birth(value)) > region.start.time:
                subject = f"the __dict__ of {describe(owner)} from a branch or loop"
                raise Refusal(Reason.UNCERTAIN_ALIAS, subject)
        is_dated = adapter and (adapter.mutable or journal.behind(value))
        if not adapter or (is_dated and journal.birth(value) <= region.start.time):
            return None
        tags = [table.get(id(value)) for table in (trace.merges.identities, trace.key_orders.tags)]
        tags.append(trace.serials.fix(value) if adapter.mutable else None)
        return parts(state, value) | {(region, n): tag for n, tag in enumerate(tags)}

    for exit in exits:
        roots = [exit.taken, exit.value]
        for key, (obj, _) in region.start.saved.items():
            if key not in dead:
                roots += parts(exit.state, obj).values()
        found += reachable(roots, functools.partial(read, exit.state))
    for row in (row for row in uncut if peek(row) is row):
        row.value = row.still_to_cut()
    return found


def _is_own_row(region: Region, item: Any) -> bool:
    if not is_stackable(item) or peek(item) is not item:
        return False
    return item.home is region.jax_trace is owner_of(item.stacked)


def _has_new_identity(journal: Journal, keys: Iterable[object], since: int) -> bool:
    """A merge copies what a region made, but keeps keys as they are."""
    return any(
        _has_new_identity(journal, key, since)
        if isinstance(key, tuple | frozenset)
        else journal.birth(key) > since and has_default(type(key), "__hash__")
        for key in keys
    )


def _own_tracers(region: Region, leaving: Sequence[Any]) -> dict[int, jax.Array]:
    """Those that were made in `region`, which gets a length for each size among them."""
    found = dict[int, jax.Array]()
    for value in leaving:
        if isinstance(value, Tracer) and owner_of(value) is region.jax_trace:
            found[id(value)] = value
        is_own = id(value) in found
        for size in value.shape if is_own else [value.size] if type(value) is FreeSize else ():
            if type(size := original(size)) is Size and size not in region.lengths:
                region.lengths[size] = length(size)
    return found


def is_on_every_path(trace: Trace, obj: object) -> bool:
    """Whether each path that has `obj` comes to this point, so that a change need not be undone."""
    exits = trace.region.exits
    starts = [e.state.time for e in exits if trace.errors.handlers or type(e.kind) is not Raised]
    starts += [trace.region.start.time] if trace.region.depth else []
    return trace.journal.birth(obj) >= max(starts, default=0)


def advance(trace: Trace, iterator: Any, subject: str) -> None:
    """Call before moving an iterator on, which cannot be undone."""
    trace.journal.check(iterator)
    birth = trace.journal.birth(iterator)
    if id(iterator) in trace.shadows.atoms:
        raise Refusal(Reason.IMPURE_CALL, f"advancing {subject} made outside the function")
    since = trace.region.start.time
    if trace.calls.owner and trace.calls.owner.region is trace.region:
        since, trace.calls.owner.advanced[id(iterator)] = trace.calls.owner.since, iterator
    if birth < since:
        raise Refusal(Reason.ITERATOR, subject)
    for exit in trace.region.exits:
        if birth < exit.state.time:
            exit.advanced[id(iterator)] = iterator
