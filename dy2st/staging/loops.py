"""Staging loops as `while_loop` or `scan`.

A trip is traced from a guess of what the loop carries. The guess is then widened by what the trip
changed, until it holds. Nested loops start from their last answer, so depth is not exponential.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal, current_site
from dy2st.ir.jax_compat import Tracer, cast, select, spec
from dy2st.ir.passes.library_effects import acts
from dy2st.ir.primitives.reversible_while import while_loop
from dy2st.staging.array_types import type_of
from dy2st.staging.branches import branch, deliver, land, main_kind, takes
from dy2st.staging.counters import Counters, Irregular
from dy2st.staging.exits import BREAK, CONTINUE, NORMAL, Exit, Jump, Raised
from dy2st.staging.merge import Merge
from dy2st.staging.plans import Computed, Forced, Plan, Take
from dy2st.staging.regions import Traced, trace_region
from dy2st.staging.rows import Appends, FreeAppends
from dy2st.staging.trace import PYTHON, Trace, all_of
from dy2st.staging.trips import Axis, TripValue, Unroll
from dy2st.state.adapters.callables import VALUE, cell_value
from dy2st.state.journal import SPOILED, Snapshot
from dy2st.state.provenance import describe
from dy2st.state.stand_ins import Deferred, Marker, peek

MAX_PASSES = 10
_PASSES_FOR_FIXED_LISTS = 3  # After these, `items = items + [x]` is taken to grow.
_AGAIN = Marker("AGAIN")
_BOOL = np.dtype(bool)


@dataclass
class Variables:
    """The cells that a loop's body assigns, sorted by the rewriter."""

    cells: Mapping[str, CellType]
    carried: tuple[str, ...]
    scratch: set[int]
    """Dead at the start of a trip."""
    dead: set[int]
    """Dead after the loop."""


class Peel(Exception):
    """The first trip is unlike the others, so it must run before the loop is rolled."""


@dataclass
class Loop:
    """One staged loop. It ends by the exit `NORMAL`, or by `BREAK`, which the caller lands."""

    trace: Trace
    variables: Variables
    trip: Callable[[Any], Jump | None]
    """Runs the body, given the traced number of the trip."""
    test: Callable[[], Any] | None = None
    """For a `while`: evaluates the condition to a Python or traced boolean."""
    count: Any = None
    """For a `for`: the number of trips, a Python or traced integer."""
    enters: Any = True
    axis: Axis | None = None
    """Set if the trip count depends on no array, so that rolling must not be visible."""
    break_is_normal: bool = True
    offset: Any = None
    """Where on `axis` the first trip is, if the bounds follow the index of the loop `outer`."""
    outer: Axis | None = None
    size: Any = None
    """The free size that `count` equals. A `scan` of that length can collect what is appended."""

    counters: Counters | None = field(default=None, init=False)
    appends: Appends | None = field(default=None, init=False)
    lists_grow: bool = field(default=False, init=False)
    jumps: list[Exit] = field(default_factory=list, init=False)
    """The exits by `break` or `return` in the trip traced last."""

    def stage(self) -> Jump | None:
        trace = self.trace
        self.since, self.operations = trace.journal.now(), trace.operations
        if self.axis and not self.outer:
            self.counters = Counters(trace, self.axis)
        self.entry = [Exit(_AGAIN, None, Snapshot(self.since))]
        if isinstance(self.enters, Tracer):
            self.entry.insert(0, Exit(NORMAL, None, Snapshot(self.since), ~self.enters))
        outer = trace.hints, trace.hint_counts, trace.unrolled
        key = current_site(), len(trace.active_cells)
        trace.hint_counts[key] = ordinal = trace.hint_counts.get(key, 0) + 1
        hints = trace.hints.setdefault((key, ordinal), {})
        try:
            trace.hints, trace.unrolled = hints, 1
            head, body, merge = self._settle(hints)
        finally:
            trace.hints, trace.hint_counts, trace.unrolled = outer
        return self._emit(head, body, merge)

    def _settle(self, hints: dict[Hashable, Any]) -> tuple[Plan, Traced, Merge]:
        history = [self.entry[-1], self._seed(hints)]
        head = self._merge(history).plans[_AGAIN]
        for passes in range(MAX_PASSES):
            self.lists_grow = passes >= _PASSES_FOR_FIXED_LISTS
            self.trace.hint_counts = {}
            body = self._trace_trip(head)
            if self.axis and not self._check_rolling(self.axis, body):
                continue
            if self.size is not None:
                self._find_appends(body)
            merge = self._merge([*self.entry[:-1], *history, *body.exits])
            plan = merge.plans[_AGAIN]
            if self.outer and not self.jumps and any(p.inexact for p in merge.plans.values()):
                self.outer.inexact = True
            elif self.axis and plan.inexact and not self.jumps:
                raise Peel(plan.inexact)
            before, after = head.signatures(), plan.signatures()
            if before == after:
                self._remember(plan, merge, hints)
                return head, body, merge
            history += [exit for exit in body.exits if exit.kind is _AGAIN]
            head = plan
        names = {id(cell): f"`{name}`" for name, cell in self.variables.cells.items()}
        obj = next(obj for obj, _ in plan.changes if before.get(id(obj)) != after[id(obj)])
        raise Refusal(Reason.UNSTABLE_LOOP, names.get(id(obj)) or "a part of " + describe(obj))

    def _seed(self, hints: dict[Hashable, Any]) -> Exit:
        """A made-up exit that says which variables will be carried, to save a pass."""
        seed = Exit(_AGAIN, None, Snapshot(self.since))
        for name in self.variables.carried:
            cell = self.variables.cells.get(name)
            value = peek(cell_value(cell)) if cell else None
            guess = hints.get(name)
            if isinstance(value, Tracer) and not guess:
                guess = Forced(type_of(value), self.trace.flavour(value))
            if guess and (found := type_of(value)) is not None and found.shape == guess.type.shape:
                seed.state.saved[id(cell)] = cell, {VALUE: guess}
        return seed

    def _remember(self, plan: Plan, merge: Merge, hints: dict[Hashable, Any]) -> None:
        names = {id(cell): name for name, cell in self.variables.cells.items()}
        for obj, parts in plan.changes:
            if id(obj) in names and isinstance(part := parts.get(VALUE), Take):
                hints[names[id(obj)]] = Forced(merge.slots[part.slot].type, part.flavour)

    def _merge(self, exits: list[Exit]) -> Merge:
        variables, appended = self.variables, set(self.appends.lists if self.appends else ())
        ends_early = self._ends_early(exits)

        def dead(kind: Hashable) -> set[int]:
            names = variables.scratch if kind is _AGAIN else variables.dead
            return names if isinstance(kind, Raised) else names | appended

        def leave_loop(exit: Exit, value: Any) -> Any:
            if not (isinstance(value, TripValue) and self.axis in value.axes and self.axis):
                return value
            if exit.kind is NORMAL and not ends_early:
                return value.at({self.axis: self.axis.size - 1}, {})
            if (array_type := type_of(value)) is None:
                if not isinstance(exit.kind, Raised) or value.provisional:
                    return value.sample if value.provisional else value.concrete()
                # Only the host needs the text of an exception.
                position = Forced(jax.typeof(0), PYTHON, Computed(value.flat_position, ()))
                return Deferred(value.table().__getitem__, [position], type(value.sample))
            return Forced(array_type, getattr(value.sample, "dtype", PYTHON), value)

        self.merge = Merge(
            self.trace, exits, self.since, dead, leave_loop=leave_loop, lists_grow=self.lists_grow
        )
        return self.merge

    def _ends_early(self, exits: list[Exit]) -> bool:
        return isinstance(self.count, Tracer) or any(exit in self.jumps for exit in exits)

    def _trace_trip(self, head: Plan) -> Traced:
        trace, variables = self.trace, self.variables
        unread = variables.scratch & variables.dead
        finish = Marker("FINISH")

        def run(position: Any, going: Any, first_run: Any, *carry: Any) -> Jump | None:
            trace.region.entered = lambda: going
            trace.region.first_run = first_run
            self._move_to(position)
            head.install(trace, dict(zip(head.slots, carry, strict=True)))
            if self.counters:
                self.counters.install()
            if jump := land(trace, lambda: self.trip(position), CONTINUE, unread):
                return jump
            again = self.test() if self.test else self.count is None or position + 1 < self.count
            if isinstance(again, bool):
                return Jump(_AGAIN if again else finish)
            return branch(trace, again, lambda: Jump(_AGAIN), lambda: Jump(finish))

        types = [jax.typeof(0), spec((), _BOOL), spec((), _BOOL)]
        types += [self.merge.slots[key].type for key in head.slots]
        if self.axis:
            self.axis.inexact = False
        body = trace_region(trace, run, *types, dead=unread)
        others = [e for e in body.exits if e.kind not in (_AGAIN, finish)]
        self.jumps = [exit for exit in others if not isinstance(exit.kind, Raised)]
        for exit in body.exits:
            if exit.kind is finish or (exit.kind is BREAK and self.break_is_normal):
                exit.kind = NORMAL
        self.may_raise = len(others) > len(self.jumps)
        self.is_scan = not others and type(self.count) is int
        return body

    def _move_to(self, position: Any) -> None:
        if self.axis:
            self.axis.position = position if self.offset is None else position + self.offset

    def _check_rolling(self, axis: Axis, body: Traced) -> bool:
        """Returns False if the trip must be traced again."""
        again = [exit for exit in body.exits if exit.kind is _AGAIN]
        if not again or (self.jumps and all(exit.axis for exit in self.jumps)):
            raise Unroll(axis, "its index alone decides when it ends")
        if axis.inexact and not self.jumps:
            if self.outer:
                raise Unroll(axis, "a branch on its index changes a Python value or a dtype")
            raise Peel("what a branch on its index assigns")
        if self.operations == self.trace.operations:
            raise Unroll(axis, "it computes only Python values")
        self._find_appends(body)
        try:
            ignored = self.variables.scratch
            return not self.counters or self.counters.settle(again[0], ignored)
        except Irregular:
            self.counters = None  # They become arrays, which is then checked like any other.
            return False

    def _find_appends(self, body: Traced) -> None:
        """Appends need a `scan`. After a raise, it goes through its other trips to no effect."""
        trace, self.appends = self.trace, None
        again = [exit for exit in body.exits if exit.kind is _AGAIN]
        if self.jumps or not again or (type(self.count) is not int and self.size is None):
            return
        appends = (
            Appends(trace, again[0], self.axis)
            if self.axis
            else FreeAppends(trace, again[0], self.count)
        )
        lists = [obj for obj, _ in appends.lists.values()]
        may_be_seen = trace.handlers or not all(map(trace.journal.birth, lists))
        if not lists or (self.may_raise and (may_be_seen or body.graph and acts(body.graph.jaxpr))):
            return
        self.appends, self.is_scan = appends, True
        for exit in body.exits:
            for obj in lists if isinstance(exit.kind, Raised) else []:
                exit.state.saved[id(obj)] = (
                    obj,
                    {SPOILED: Refusal(Reason.UNKNOWN_CONTENTS, "a list")},
                )

    def _emit(self, head: Plan, body: Traced, merge: Merge) -> Jump | None:
        trace, slots = self.trace, merge.slots
        trace.has_loop = True
        kinds = [kind for kind in merge.groups if kind is not _AGAIN] or [NORMAL]
        if NORMAL not in merge.plans and kinds == [NORMAL]:
            raise Refusal(Reason.UNSUPPORTED, "a loop that never ends")
        flagged = [_AGAIN, *(kind for kind in kinds if kind != main_kind(kinds))]
        reached = trace.reached(replays=True)
        appended = list(self.appends.tracers) if self.appends else []

        def step(carry: list[Any], first_run: Any) -> tuple[list[Any], list[Any]]:
            position, flags, values = (
                carry[0],
                carry[1 : len(flagged) + 1],
                carry[len(flagged) + 1 :],
            )
            old = dict(zip(slots, values, strict=True))
            # In a `scan` this is always true, but keeps JAX from hoisting a print out of it.
            going = position >= 0 if self.is_scan and not self.may_raise else flags[0]
            replayed = body.replay(position, going, first_run, *(old[key] for key in head.slots))
            self._move_to(position)
            new = [slot.pick(body.exits, replayed, old[key]) for key, slot in slots.items()]
            new[:0] = [takes(body.exits, kind, replayed) for kind in flagged]
            if self.is_scan and self.may_raise:
                new = [select(going, *pair) for pair in zip(new, carry[1:], strict=True)]
            return [position + 1, *new], [replayed[key] for key in appended]

        start = [cast(0, jax.typeof(0).dtype, weak=True)]
        start += [takes(self.entry, kind, {}) for kind in flagged]
        start += [slot.pick(self.entry, {}) for slot in slots.values()]
        if self.is_scan:
            # `length` cannot be a free size.
            xs, length = (None, self.count) if self.size is None else (jnp.arange(self.size), None)
            end, rows = lax.scan(lambda c, _: step(c, jnp.asarray(True)), start, xs, length)
            if self.appends:
                self.appends.extend(dict(zip(appended, rows, strict=True)))
        else:
            # A loop that Python would not have reached might never end.
            start[1] = all_of([start[1], reached])
            end = while_loop(lambda c: c[1], lambda c, first: step(c, first)[0], start)
        outputs = dict(zip(slots, end[len(flagged) + 1 :], strict=True))
        flags = dict(zip(flagged[1:], end[2:], strict=False))
        return deliver(trace, merge, outputs, flags, dict.fromkeys(kinds))
