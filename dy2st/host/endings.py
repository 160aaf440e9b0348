"""What the host does once a program has run: store its writes, and then return or raise."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax

from dy2st.errors import Site
from dy2st.host.expressions import Code, Form, Output, arrays_of

STORED = Code("stored")
"""In the `store` of a `Write`, the value."""


@dataclass(frozen=True)
class Write:
    """One change to an object of the caller's."""

    label: str
    holder: Form
    value: Form
    """Evaluated before anything is stored."""
    store: Code
    copies_items: bool = False
    """Whether the value is an array, or a sequence of them, of which the store keeps none."""


@dataclass(frozen=True)
class Ending:
    """One way in which a call can end."""

    result: Form
    writes: list[Write] = field(default_factory=list)
    raised_at: tuple[Site, ...] | None = None
    """If the result is an exception to raise, the lines of its traceback."""
    by_callback: Form | None = None
    """The exception as the running program builds it under a caller's `jit` or `vmap`."""
    doubt: Form | None = None
    """What to raise in its place where Python can make the call again, as it may not raise."""

    def forms(self) -> list[Form]:
        return [self.result, *(f for w in self.writes for f in (w.holder, w.value, w.store))]


@dataclass(frozen=True)
class Epilogue:
    """All endings of a program. The output `code` is 0 for `last`, and else counts in `pending`."""

    last: Ending
    pending: list[Ending]
    code: Output | None
    check_writes: Callable[[list[str], list[object], list[object]], None]
    """Under a caller's transformation, is given the labels, holders and values, and may refuse."""

    def forms(self) -> list[Form]:
        optional = [self.code, *(ending.by_callback for ending in self.pending)]
        endings = [form for ending in (*self.pending, self.last) for form in ending.forms()]
        return [*filter(None, optional), *endings]

    def arrays(self) -> list[jax.Array]:
        """The outputs of the program, in order."""
        return arrays_of(self.forms())
