"""The variables that a loop's body assigns, and which of them one trip must hand to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import CellType

from dy2st.staging.exits import Exit
from dy2st.staging.trace import Trace
from dy2st.state.adapters.callables import VALUE, cell_value
from dy2st.values.choices import Choice
from dy2st.values.lazy import peek
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import Contents


@dataclass
class Variables:
    """Their cells, sorted by the rewriter."""

    cells: Mapping[str, CellType]
    carried: tuple[str, ...]
    scratch: set[int]
    """Dead at the start of a trip."""
    dead: set[int]
    """Dead after the loop."""
    sums: Mapping[str, int | None]
    """Those that it only adds to, with the constant that every trip adds, if there is one."""
    totals: tuple[str, ...] = ()
    """Those that each trip adds to before it does anything else with them."""


class Temporaries:
    """Variables that the rewriter takes to be carried only because a closure mentions them.

        for step in range(n):
            rate = schedule(step)
            params = jax.tree.map(lambda p, g: p - rate * g, params, grads)

    Carrying `rate` would make the first trip, which starts without it, unlike the others. A traced
    trip that never misses it, and sets it on each way out, shows that no trip needs the old value.
    """

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        cells = (variables.cells.get(name) for name in variables.carried)
        self.cells = [cell for cell in cells if cell and cell_value(cell) is UNBOUND]

    def as_scratch(self, trace: Trace, exits: Sequence[Exit]) -> Variables:
        """The loop's variables after one more traced trip, which left by these exits."""
        self.cells = [
            cell
            for cell in self.cells
            if id(cell) not in trace.notes.read_unbound
            and all(_is_set(trace.journal.read(cell, exit.state)) for exit in exits)
        ]
        return replace(self.variables, scratch=self.variables.scratch | {*map(id, self.cells)})


def _is_set(contents: Contents) -> bool:
    value = peek(contents.get(VALUE, UNBOUND))
    options = value.options if isinstance(value, Choice) else [value]
    return all(option is not UNBOUND for option in options)
