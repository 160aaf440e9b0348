"""The state of one run of a function on tracers."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from jax import lax
from jax.extend import core

from dy2st.errors import current_site
from dy2st.host.expressions import Aspect, Code
from dy2st.ir import jax_compat
from dy2st.ir.passes import library_effects
from dy2st.ir.primitives.inputs import new_input
from dy2st.ir.sizes.book import SizeBook
from dy2st.ir.sizes.size import Size
from dy2st.staging.exits import NORMAL, Block, Exit, Jump, Raised
from dy2st.staging.key_orders import KeyOrders
from dy2st.staging.raised import Errors
from dy2st.staging.records import Budget, Calls, Hints, Merges, Notes, TraceOptions
from dy2st.staging.serials import Serials
from dy2st.state.journal import Journal, Snapshot
from dy2st.state.lengths import HostSizes
from dy2st.state.shadows import ShadowFunction, Shadows
from dy2st.state.untracked import Untracked
from dy2st.values.operations import active

current: Callable[[], "Trace | None"] = active.get


@dataclass(eq=False)
class Region:
    """The function itself, an arm of a branch or the body of a loop: code with its own jaxpr."""

    parent: "Region | None"
    start: Snapshot
    jax_trace: Any = None
    entered: Callable[[], Any] | None = None
    """Gives the condition on which it runs. Under `vmap` it also runs when that is false."""
    first_run: Any = None
    """In a loop body, false while a derivative replays the loop."""
    position: Any = None
    """In a loop body, the number of the trip."""
    recurrences: object = None
    """In a rolled loop's body, what follows the lists that it fills and reads."""
    exits: list[Exit] = field(default_factory=list)
    alive: Any = None
    """True unless a pending exit is taken. None when there is none."""
    depth: int = 0
    lengths: dict[Size, Any] = field(default_factory=dict)
    """Once it has ended, a tracer of its own for each size that leaves it."""


class Trace:
    """One run of a function on tracers. It keeps track of the paths, and holds all else by job.

    Tracing follows one path at a time. The others that an array may take are *pending* in `region`.
    """

    def __init__(self, shadow_function: ShadowFunction, options: TraceOptions) -> None:
        self.options, self.journal = options, Journal()
        self.root = self.region = Region(None, Snapshot(self.journal.now()))
        self.root.jax_trace = jax_compat.current_jax_trace()
        self.journal.snapshots.append(self.root.start)
        self.sizes = SizeBook()
        self.lengths = HostSizes(self.sizes, self.root.jax_trace, options.lengths)
        self.shadows = Shadows(
            self.journal, self._new_input, shadow_function, options.changing, self.lengths
        )
        self.budget, self.notes, self.merges, self.hints = Budget(), Notes(), Merges(), Hints()
        self.calls, self.errors = Calls(), Errors(self.journal)
        self.untracked = Untracked(self.journal)
        self.key_orders = KeyOrders(self.shadows, options.ordered_keys)
        self.serials = Serials(self.journal, options.serial_length, self._trips_at)
        self.generator_cells: list[CellType] = []
        self.active_cells: list[Iterable[CellType]] = [self.generator_cells]
        """The variables that running code may assign without telling the journal."""

    def _new_input(self, array_type: Any, index: int) -> Any:
        return new_input(self.root.jax_trace, array_type, index)

    def _trips_at(self, time: int) -> list[Any]:
        return [
            r.position for r in self.regions() if r.position is not None and r.start.time < time
        ]

    def note(self, text: str) -> None:
        """Record, for `explain`, what became of the user's current line."""
        if site := current_site():
            self.notes.by_site.setdefault(site, {})[text] = None

    def reached(self, replays: bool = False) -> Any:
        """Whether Python would be here, as a traced boolean, or None if it always would."""
        conditions = [self.alive()]
        for region in self.regions():
            conditions.append(region.entered() if region.entered else None)
            conditions.append(None if replays else region.first_run)
        return all_of(conditions)

    def alive(self) -> Any:
        """Whether no pending exit is taken, or None if there is none."""
        return all_of(region.alive for region in self.regions())

    def is_in_loop(self) -> bool:
        return any(region.first_run is not None for region in self.regions())

    def is_direct(
        self,
        label: str = "the transformations around the call",
        test: Callable[[], bool] = jax_compat.runs_now,
    ) -> bool:
        """The answer of `test` on the transformations around this call. It becomes a guard."""
        with core.set_current_trace(self.root.jax_trace.parent_trace):
            answer = test()
        self.shadows.reads.guard(Code("{}() is {}", test, answer), label, Aspect.VALUE)
        return answer

    def has_values(self, test: Callable[[], bool] = jax_compat.runs_now) -> bool:
        """Whether eager mode has arrays here, and no caller's tracers. A saved model counts too."""
        return self.options.is_for_saving or self.is_direct(test=test)

    def is_open(self, jax_trace: object) -> bool:
        """Whether it is that of a region which has yet to end."""
        return any(region.jax_trace is jax_trace for region in self.regions())

    def regions(self) -> Iterator[Region]:
        """Those that are open, from the inside out."""
        region: Region | None = self.region
        while region:
            yield region
            region = region.parent

    def capture(self, block: Block) -> Exit:
        """Run a block, and describe how the path being traced left it."""
        try:
            jump = block() or Jump(NORMAL)
        except BaseException as error:
            jump = self.errors.as_jump(error)
        return Exit(jump.kind, jump.value, Snapshot(self.journal.now()))

    def resume(self, kind: Hashable, value: Any) -> Jump | None:
        """The reverse of `capture`: go on tracing along an exit."""
        if isinstance(kind, Raised):
            self.errors.tracebacks[id(value)] = value, kind
            raise value
        return None if kind is NORMAL and value is None else Jump(kind, value)

    def park(self, exit: Exit) -> None:
        """Make an exit pending. `taken` must already imply that no earlier one is."""
        self.errors.check_can_wait(exit.kind)
        region = self.region
        self.untracked.look(region.start.time)
        region.exits.append(exit)
        region.alive = all_of([region.alive, lax.bitwise_not(exit.taken)])
        library_effects.mark(region.alive)
        self.journal.snapshots.append(exit.state)
        for cells in self.active_cells:
            for cell in cells:
                if id(cell) not in exit.state.saved:
                    exit.state.saved[id(cell)] = cell, self.journal.read(cell)

    def unpark(self, exits: Collection[Exit]) -> None:
        region = self.region
        self.untracked.look(region.start.time)
        for exit in exits:
            self.untracked.check_unchanged(exit.state.time)
        region.exits = [exit for exit in region.exits if exit not in exits]
        region.alive = all_of([lax.bitwise_not(exit.taken) for exit in region.exits])
        library_effects.mark(region.alive)
        for exit in exits:
            self.journal.snapshots.remove(exit.state)

    def parked_since(self, time: int) -> list[Exit]:
        return [exit for exit in self.region.exits if exit.state.time > time]


def all_of(conditions: Iterable[Any]) -> Any:
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else lax.bitwise_and(result, condition)
    return result
