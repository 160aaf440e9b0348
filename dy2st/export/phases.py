"""Finding a program for each layout that a stateful model's calls lead to.

The first call starts from the objects as they are saved. Most models then need one more program,
which takes and gives the same layout for ever.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dy2st.errors import ConversionError, Refusal
from dy2st.export.capture import Capture, Successor
from dy2st.export.layouts import AS_SAVED, Layout
from dy2st.export.values import Recipe
from dy2st.export.weights import name_of

_MOST_PHASES = 16
_LONGEST_DEQUE = 256
"""One that is filling up needs a phase for each of its lengths, beyond those."""


@dataclass
class Phase:
    """The calls that start from one layout."""

    layout: Layout
    captured: Capture

    @property
    def outcomes(self) -> list[Layout]:
        return [s.layout for s in self.captured.description.successors if s is not None]


def explore(first: Capture, capturing: Callable[[Layout], Capture]) -> list[Phase]:
    """All the phases that calls can reach, starting with `first`."""
    phases = [Phase(AS_SAVED, first)]
    while True:
        reached = _reached(phases)
        gaps = [(p, o) for p in reached for o in p.outcomes if _best(phases, o) is None]
        if not gaps:
            return reached
        source, outcome = gaps[0]
        if len(phases) >= _MOST_PHASES + _room_to_fill(outcome):
            raise ConversionError(
                f"{name_of(outcome.difference(source.layout))} cannot be kept from call to call: "
                f"after {len(phases)} calls it still has a new size, type or value.\n"
                "Way out: keep it in an array of fixed shape, or in a deque with a maxlen of "
                f"at most {_LONGEST_DEQUE}."
            )
        phases.append(_phase_for(outcome, [phase.layout for phase in phases], capturing))


def _room_to_fill(layout: Layout) -> int:
    held = [holder.place.real for holder in layout.holders]
    lengths = [obj.maxlen or 0 for obj in held if isinstance(obj, deque)]
    return max((length for length in lengths if length <= _LONGEST_DEQUE), default=0)


def _phase_for(
    outcome: Layout, earlier: list[Layout], capturing: Callable[[Layout], Capture]
) -> Phase:
    *looser, exact = outcome.generalizations(earlier)
    for layout in looser:
        try:
            return Phase(layout, capturing(layout))
        except (Refusal, ConversionError):
            continue
    return Phase(exact, capturing(exact))


def _best(phases: Sequence[Phase], outcome: Layout) -> int | None:
    """A later phase was made because the earlier ones were not general enough."""
    return max((i for i, phase in enumerate(phases) if outcome.fits(phase.layout)), default=None)


def _reached(phases: list[Phase]) -> list[Phase]:
    indices = [0]
    for index in indices:
        found = (_best(phases, outcome) for outcome in phases[index].outcomes)
        indices += [i for i in dict.fromkeys(found) if i is not None and i not in indices]
    return [phases[index] for index in sorted(indices)]


def transition(phases: Sequence[Phase], successor: Successor | None) -> Recipe | None:
    """The manifest's entry for the phase that comes next, and its arrays."""
    if successor is None:
        return None
    index = _best(phases, successor.layout)
    assert index is not None
    return {"phase": index, "state": [successor.arrays[i] for i in phases[index].layout.taken]}
