"""The ways out of a piece of code.

When only some paths of a staged branch jump or raise, tracing goes on along the others, and each
path that left is parked as a pending `Exit`, with the state it had. It rejoins where its jump
lands: at the end of a loop, a function or a `try`. So state is merged only where paths really meet.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dy2st.errors import ConversionError, Site
from dy2st.state.journal import Snapshot
from dy2st.values.plain import Marker

NORMAL, BREAK, CONTINUE, RETURN = map(Marker, ("NORMAL", "BREAK", "CONTINUE", "RETURN"))


class Restart(ConversionError):
    """Ends a run that has to be made in another way. It is never the user's to catch."""


class Redo(Restart):
    """Python has to make this call. Where it cannot, this is the error that the user sees."""


class Doubt(Redo):
    """The program came to an error that eager mode may not have, which Python is to find out."""


class Raised(NamedTuple):
    """The kind of an exit by an exception."""

    type: Any
    traceback: tuple[Site, ...]


@dataclass(frozen=True)
class Jump:
    """What a block returns unless it simply runs to its end."""

    kind: Hashable
    value: Any = None


Block = Callable[[], Jump | None]


@dataclass(eq=False)
class Exit:
    """One path out of a region or up to a jump: how it left, with what value and state."""

    kind: Hashable
    value: Any
    state: Snapshot
    taken: Any = None
    """A traced boolean. None for the path that is taken when no pending exit is."""
    axis: Any = None
    """The rolled loop whose index alone, and no array, decides whether it is taken."""
    region: Any = None
    """The finished region that it left, whose tracers and objects cannot be used outside."""
    advanced: dict[int, Any] = field(default_factory=dict)
    """Iterators that moved on after it was parked, and cannot be moved back."""
