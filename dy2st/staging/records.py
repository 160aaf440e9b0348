"""What a trace is asked to do, and what it keeps count of as it goes."""

import enum
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

import jax

from dy2st.errors import Refusal, Site
from dy2st.host.expressions import Source
from dy2st.ir.primitives.host_call import Order
from dy2st.state.lengths import LengthHistory
from dy2st.values.lazy import Lazy
from dy2st.values.plain import NUMBERS
from dy2st.values.scalars import Number, Scalar

FIRST_CAPACITY = 64
"""How many items a list that grows in a loop has room for, until it has overflowed."""


class Promotion(enum.Enum):
    """Whether numbers of different types that meet become one. See `promotions.py`."""

    FREE = enum.auto()
    AVOIDED = enum.auto()
    UNAVOIDABLE = enum.auto()
    """The trace that avoided it was refused."""


@dataclass
class TraceOptions:
    """What the caller of a trace decides."""

    changing: Collection[str] = ()
    """The labels of the outside numbers that differ from call to call."""
    capacity: int = FIRST_CAPACITY
    lengths: LengthHistory | None = None
    """Says which axes of the inputs are to be bounded. With None, all are fixed."""
    is_piece: bool = False
    """Whether Python goes on from its results, which must then be of the eager types."""
    tests_identity: bool = False
    """Whether the Python around it may ask which object one of its results is."""
    order: Order = Order.ONE_DEVICE
    dropped_effects: list[Site | None] | None = None
    """If a list, prints are left out of the graph and their places are collected here."""
    taps: dict[str, CellType] | None = None
    """If a dict, each `tap` stores its value in a cell, which is merged like any other."""
    most_regions: int | None = None
    """How many arms and loop bodies may be traced, if Python can take over when there are more."""
    too_many_regions: Refusal | None = None
    """Set when there were. Another attempt would only trace more."""
    may_guess: bool = True
    """Whether loops may merge objects into copies, which fails if one is then written to, and may
    take a `while`'s first trip to be like the others."""
    ordered_keys: set[frozenset[Hashable]] | None = field(default_factory=set)
    """The keys of the dicts whose order has been found to matter. None stands for all."""
    serial_length: int = 0
    """How many numbers make an object's serial. 0 until it is found to need one."""
    promotion: Promotion = Promotion.FREE
    sentinels: dict[int, float] = field(default_factory=dict)
    """By id, the floats that are not merged with others while promotion is avoided."""

    @property
    def is_for_saving(self) -> bool:
        """Whether the program will run with no Python around it."""
        return self.dropped_effects is not None


@dataclass
class Budget:
    """How much has been traced, for the limits and for deciding what to roll."""

    operations: int = 0
    python_trips: int = 0
    regions: int = 0
    unrolled: int = 1
    """How many times the code now running is repeated by the unrolled loops around it."""
    combinations: int = 1
    """The same for the numbers that are kept apart, and whose options it is traced for."""


@dataclass
class Notes:
    """What the trace found out, for its caller and for `explain`."""

    by_site: dict[Site, dict[str, None]] = field(default_factory=dict)
    has_loop: bool = False
    imitates_python: bool = False
    """Whether the graph has its own form of a dict, a heap, a stack or the like, whose many
    operations stand for one that is quick in Python."""
    calls_jax: bool = False
    """Whether the user's code calls a library that is written for JAX."""
    jax_operations: float = 0
    """How many JAX would dispatch in eager mode. Infinite if loops or a library hide how many."""
    stages_numpy: bool = False
    calls_unlisted: bool = False
    """Whether it calls one of which dy2st has no record."""
    raises_by_callback: bool = False
    may_be_redone: bool = False
    read_unbound: set[int] = field(default_factory=set)
    """The ids of the cells that were, or may have been, read while they had no value."""
    host_sources: dict[Source, None] = field(default_factory=dict)
    """The outside values that its effects use, such as a logger."""


@dataclass
class Merges:
    """What is left to know of the values that paths brought together. The keys are ids."""

    arrays: dict[int, jax.Array] = field(default_factory=dict)
    """The arrays that came out of a branch or loop, and in eager mode would be earlier ones."""
    picked: dict[int, object] = field(default_factory=dict)
    """Items of lists, and merged tuples, which in eager mode would be the earlier objects."""
    rows: dict[int, Lazy] = field(default_factory=dict)
    """The arrays that were cut from what a loop appended, which need no stacking again."""
    sums: dict[int, object] = field(default_factory=dict)
    """The results of adding an array, or taking one away. It treats any zero alike."""
    outside_numbers: dict[int, int] = field(default_factory=dict)
    """A number, from 1, for each outside object that was merged with others."""
    identities: dict[int, jax.Array | Lazy] = field(default_factory=dict)
    """For a merged object, a traced number: that of the outside object that it is, or 0."""
    promoted: dict[int, tuple[object, frozenset[type]]] = field(default_factory=dict)
    """Arrays with the other types that they may have in eager mode, as a total that starts at 0."""
    formulas: dict[int, tuple[jax.Array, object]] = field(default_factory=dict)
    """Scalars that may be lists' lengths, with how each is `Computed`. See `schedules.py`."""
    shifted: dict[int, object] = field(default_factory=dict)
    """The lists that have lost an item before their end, which moved a long buffer."""
    reordered: set[type] = field(default_factory=set)
    """The classes of objects whose attributes the paths set in different orders."""
    has_guessed: bool = False
    """Whether a loop has used `may_guess`, where a larger graph would have needed no guess."""

    def former_types(self, value: object) -> frozenset[type]:
        key = id(value.array if isinstance(value, Scalar) else value)
        return self.promoted[key][1] if key in self.promoted else frozenset()

    def note_promoted(self, value: object, former_types: frozenset[type]) -> None:
        array = value.array if isinstance(value, Scalar) else value
        if former_types:
            self.promoted[id(array)] = array, former_types

    def may_be_pythons(self, value: object) -> bool:
        """Whether it stands for NumPy's or JAX's number, but is Python's on some path."""
        return not isinstance(value, Number) and not self.former_types(value).isdisjoint(NUMBERS)


@dataclass
class Hints:
    """What the loops in one body carried when it was traced last."""

    by_loop: dict[Hashable, "Hints"] = field(default_factory=dict)
    by_variable: dict[str, Any] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)
    """How often each place has staged a loop in this pass over the body."""

    def of_next_loop(self, place: Hashable) -> "Hints":
        self.counts[place] += 1
        return self.by_loop.setdefault((place, self.counts[place]), Hints())


@dataclass(eq=False)
class Owner:
    """An unrolled loop that is getting its next item."""

    since: int
    """The start of the region that the loop itself is in."""
    region: object = None
    advanced: dict[int, object] = field(default_factory=dict)


@dataclass
class Calls:
    """The converted functions and library calls that are running. The runtime fills this in."""

    frames: list[Any] = field(default_factory=list)
    cleanups: list[Any] = field(default_factory=list)
    """The `with` and `try` statements in which generators wait."""
    streams: dict[int, Any] = field(default_factory=dict)
    """The random streams that have been drawn from, by the id of what holds their state."""
    handover: Any = None
    """Set while library code runs, until it calls back into the user's."""
    lent: dict[int, tuple[object, object]] = field(default_factory=dict)
    """By id, each array that a running library was given for a stand-in, with that stand-in."""
    patched: dict[type, dict[str, object]] = field(default_factory=dict)
    unconverted: set[FunctionType] = field(default_factory=set)
    """The wrappers that trace a function of the user's as it is."""
    owner: Owner | None = None
    wants_to_emit: bool = False
    """Set while a generator is asked for the form that takes a loop's body."""
    enumerated: dict[int, tuple[object, object]] = field(default_factory=dict)
    """By the id of an `enumerate` of such a generator, that and the first number."""
    tracer_texts: set[str] = field(default_factory=set)
    """What tracers have answered to `repr`. No eager string would hold one of these."""
