"""The state of one run of a function on tracers."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.errors import Reason, Refusal, Site, current_site, stack_sites, traceback_sites
from dy2st.ir import jax_compat
from dy2st.ir.passes import library_effects
from dy2st.ir.primitives.host_call import Order
from dy2st.ir.primitives.inputs import new_input
from dy2st.staging.exits import NORMAL, Block, Exit, Jump, Raised
from dy2st.state.adapters import adapter_for, linen
from dy2st.state.journal import Journal, Snapshot
from dy2st.state.shadows import Shadows
from dy2st.state.stand_ins import Marker, StandIn

PYTHON = Marker("PYTHON")
"""The flavour of a tracer that would be a Python number in eager mode. That of a NumPy scalar is
its dtype, and a JAX array has none."""

FIRST_CAPACITY = 64
"""How many items a list that grows in a loop has room for, until it has overflowed."""

active: ContextVar["Trace | None"] = ContextVar("dy2st_trace", default=None)
current = active.get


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
    exits: list[Exit] = field(default_factory=list)
    alive: Any = None
    """True unless a pending exit is taken. None when there is none."""
    depth: int = 0


@dataclass(eq=False)
class Owner:
    """An unrolled loop that is getting its next item."""

    since: int
    """The start of the region that the loop itself is in."""
    region: Region | None = None
    advanced: dict[int, Any] = field(default_factory=dict)


class Trace:
    def __init__(self, shadow_function: Any, changing: Collection[str]) -> None:
        self.journal = Journal()
        self.root = self.region = Region(None, Snapshot(self.journal.now()))
        self.root.jax_trace = jax_compat.current_jax_trace()
        self.journal.snapshots.append(self.root.start)
        self.shadows = Shadows(self.journal, self._new_input, shadow_function, changing)
        self.active_cells: list[Iterable[CellType]] = []
        """The variables that running code may assign without telling the journal."""
        self.generator_cells: list[CellType] = []
        self.active_cells.append(self.generator_cells)
        self.handover: Any = None
        """Set while library code runs, until it calls back into the user's."""
        self.frames: list[Any] = []
        self.owner: Owner | None = None
        self.handlers = 0
        """How many `try` and `with` statements might catch an exception raised now."""
        self.speculating = 0
        """How many handlers and cleanups are being traced for paths that may not be taken."""
        self.unrolled = 1
        """How many times the code now running is repeated by the unrolled loops around it."""
        self.capacity = FIRST_CAPACITY
        self.is_piece = False
        """Whether Python goes on from its results, which must then be of the eager types."""
        self.has_loop = False
        self.operations = 0
        self.python_trips = 0
        self.hints: dict[Hashable, Any] = {}
        self.hint_counts: dict[Hashable, int] = {}
        self.notes: dict[Site, dict[str, None]] = {}
        self.order = Order.ONE_DEVICE
        self.dropped_effects: list[Site | None] | None = None
        """If a list, prints are left out of the graph and their places are collected here."""
        self.taps: dict[str, CellType] | None = None
        """If a dict, each `tap` stores its value in a cell, which is merged like any other."""
        self.raises_by_callback = False
        self.host_sources: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.patched: dict[type, dict[str, Any]] = {}
        self.tracebacks: dict[int, tuple[BaseException, Raised]] = {}
        self.exact_values: dict[int, tuple[Any, Any]] = {}
        """How the host gets all digits of a number that 32 bits only come near, as `round`'s."""
        self.merged: dict[int, Any] = {}
        """The arrays that came out of a branch or loop, and in eager mode would be earlier ones."""
        self.outside_numbers: dict[int, int] = {}
        """A number, from 1, for each outside object that was merged with others."""
        self.identities: dict[int, Any] = {}
        """For a merged object, a traced number: that of the outside object that it is, or 0."""
        self.callers_modules = linen.running_modules()
        self.sizes: dict[int, tuple[Any, Any]] = {}
        """Traced numbers that equal a free size of at least 1, each with that size."""
        self._flavours: dict[int, tuple[Any, Any]] = {}

    def _new_input(self, array_type: Any, index: int) -> Any:
        return new_input(self.root.jax_trace, array_type, index)

    def note(self, text: str) -> None:
        """Record, for `explain`, what became of the user's current line."""
        if site := current_site():
            self.notes.setdefault(site, {})[text] = None

    def size_behind(self, number: Any) -> Any:
        return self.sizes.get(id(number), (None, None))[1]

    def flavour(self, value: Any) -> Any:
        return self._flavours.get(id(value), (None, None))[1]

    def with_flavour(self, tracer: Any, flavour: Any) -> Any:
        if flavour is not None:
            self._flavours[id(tracer)] = tracer, flavour
        return tracer

    def reached(self, replays: bool = False) -> Any:
        """Whether Python would be here, as a traced boolean, or None if it always would."""
        conditions = [self.alive()]
        for region in self._regions():
            conditions.append(region.entered() if region.entered else None)
            conditions.append(None if replays else region.first_run)
        return all_of(conditions)

    def alive(self) -> Any:
        """Whether no pending exit is taken, or None if there is none."""
        return all_of(region.alive for region in self._regions())

    def is_in_loop(self) -> bool:
        return any(region.first_run is not None for region in self._regions())

    def _regions(self) -> Iterator[Region]:
        region: Region | None = self.region
        while region:
            yield region
            region = region.parent

    def capture(self, block: Block) -> Exit:
        """Run a block, and describe how the path being traced left it."""
        try:
            jump = block() or Jump(NORMAL)
        except BaseException as error:
            jump = self.as_jump(error)
        return Exit(jump.kind, jump.value, Snapshot(self.journal.now()))

    def as_jump(self, error: BaseException) -> Jump:
        """Describe an exception of the user's program. Any other is raised again."""
        check_genuine(error)
        if id(error) not in self.tracebacks:
            self._register_error(error)
            sites = _distinct_frames([*stack_sites(), *traceback_sites(error.__traceback__)])
            self.tracebacks[id(error)] = error, Raised(type(error), sites)
        return Jump(self.tracebacks[id(error)][1], error)

    def _register_error(self, error: BaseException | None) -> None:
        if error is not None and adapter_for(error):
            is_new = self.journal.register(error)
            for earlier in (error.__cause__, error.__context__) if is_new else ():
                self._register_error(earlier)

    def resume(self, kind: Hashable, value: Any) -> Jump | None:
        """The reverse of `capture`: go on tracing along an exit."""
        if isinstance(kind, Raised):
            self.tracebacks[id(value)] = value, kind
            raise value
        return None if kind is NORMAL and value is None else Jump(kind, value)

    def park(self, exit: Exit) -> None:
        """Make an exit pending. `taken` must already imply that no earlier one is."""
        region = self.region
        region.exits.append(exit)
        region.alive = all_of([region.alive, ~exit.taken])
        library_effects.mark(region.alive)
        self.journal.snapshots.append(exit.state)
        for cells in self.active_cells:
            for cell in cells:
                if id(cell) not in exit.state.saved:
                    exit.state.saved[id(cell)] = cell, self.journal.read(cell)

    def unpark(self, exits: Collection[Exit]) -> None:
        region = self.region
        region.exits = [exit for exit in region.exits if exit not in exits]
        region.alive = all_of([~exit.taken for exit in region.exits])
        library_effects.mark(region.alive)
        for exit in exits:
            self.journal.snapshots.remove(exit.state)

    def parked_since(self, time: int) -> list[Exit]:
        return [exit for exit in self.region.exits if exit.state.time > time]


def check_genuine(error: BaseException) -> None:
    """Raise unless eager mode would have met `error` too."""
    if not isinstance(error, Exception | SystemExit):
        raise error
    sites = traceback_sites(error.__traceback__)
    site = sites[-1] if sites else None
    if isinstance(error, jax.errors.UnexpectedTracerError):
        refusal = Refusal(
            Reason.UNSUPPORTED, "a value that outlives its branch in an iterator", site
        )
    elif isinstance(error, jax_compat.TRACER_ERRORS):
        refusal = Refusal(Reason.NEEDS_VALUE, "this line", site)
    elif isinstance(error, TypeError | AttributeError) and _names_a_stand_in(error):
        refusal = Refusal(Reason.UNSUPPORTED, "this use of a value that arrays decide", site)
    elif isinstance(error, RecursionError):
        site = site or current_site()
        refusal = Refusal(Reason.RECURSION, site.function if site else "a function", site)
    else:
        return
    refusal.stack += sites
    raise refusal from error if refusal.reason is Reason.NEEDS_VALUE else None


def _names_a_stand_in(error: Exception) -> bool:
    """Python says no more than the type's name when a value lacks a protocol."""
    kinds: list[type] = [StandIn]
    for kind in kinds:
        kinds += kind.__subclasses__()
    text = error.args[0] if error.args and type(error.args[0]) is str else ""
    names = [n for kind in kinds for n in (kind.__name__, f"{kind.__module__}.{kind.__name__}")]
    return any(f"'{name}' object" in text for name in names)


def all_of(conditions: Iterable[Any]) -> Any:
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else jnp.logical_and(result, condition)
    return result


def _distinct_frames(sites: list[Site]) -> tuple[Site, ...]:
    """A function's blocks are frames of their own. Keep only the innermost of each run."""
    followers = [*sites[1:], None]
    return tuple(
        site
        for site, follower in zip(sites, followers, strict=False)
        if not follower or (follower.file, follower.function) != (site.file, site.function)
    )
