"""Made-up values for sizes, with which eager mode can be asked what it would do."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar

from dy2st.ir.sizes.cases import Case
from dy2st.ir.sizes.polynomials import Free, Unknown
from dy2st.ir.sizes.size import Dim, Size

Assignment = dict[Unknown, int]

_TRIES, _ENOUGH = 400, 24
_LARGEST = 2**16
_chosen: ContextVar[Assignment | None] = ContextVar("dy2st_example_sizes", default=None)
_step = ContextVar("dy2st_example_step", default=2)


def example_size(dim: Dim) -> int:
    if type(dim) is not Size:
        return dim if isinstance(dim, int) else 2
    return int(dim.polynomial.original.evaluate(_values(_chosen.get() or {}, _step.get())))


@contextlib.contextmanager
def assuming(assignment: Assignment) -> Iterator[None]:
    reset = _chosen.set(assignment)
    try:
        yield
    finally:
        _chosen.reset(reset)


@contextlib.contextmanager
def usually(step: int) -> Iterator[None]:
    """Outside `assuming`, each unknown is `step` above the least size that its range allows."""
    reset = _step.set(step)
    try:
        yield
    finally:
        _step.reset(reset)


def _values(assignment: Assignment, step: int) -> Callable[[Unknown | Free], int]:
    def value(factor: Unknown | Free) -> int:
        if isinstance(factor, Free):
            return 2
        return assignment.get(factor, int(min(max(factor.low, 0) + step, factor.high)))

    return value


def _holds(case: Case, assignment: Assignment) -> bool:
    value = (case.subject - case.base).original.evaluate(_values(assignment, 2))
    return bool(case.low <= value <= case.high)


def typical(sizes: Sequence[Size], holding: Sequence[Case]) -> Assignment:
    """One in which the cases hold, and as few of the sizes as may be are 0 or 1."""

    def plain_sizes(tried: Assignment) -> int:
        values = (size.polynomial.original.evaluate(_values(tried, 2)) for size in sizes)
        return sum(min(value, 2) for value in values)

    if not holding and plain_sizes({}) == 2 * len(sizes):
        return {}
    unknowns = {unknown for size in sizes for unknown in size.polynomial.original.unknowns}
    return max(_candidates(unknowns, holding, ()), key=plain_sizes, default={})


def assignments(
    unknowns: Collection[Unknown], holding: Sequence[Case], failing: Sequence[Case] = ()
) -> list[Assignment]:
    """Up to two in which just the `holding` cases hold, and which differ as much as was found."""
    if not (found := _candidates(unknowns, holding, failing)):
        return []
    first = max(found, key=lambda tried: len({value for value in tried.values() if value > 1}))
    return [first, max(found, key=lambda other: sum(other[u] != first[u] for u in unknowns))]


def _candidates(
    unknowns: Collection[Unknown], holding: Sequence[Case], failing: Sequence[Case]
) -> list[Assignment]:
    draw, found = random.Random(0), list[Assignment]()
    ends = [end for case in (*holding, *failing) for end in (case.low, case.high)]
    centres = [0, 0, *(int(end) for end in ends if abs(end) < _LARGEST)]
    ordered = sorted(unknowns, key=lambda unknown: unknown.number)
    for _ in range(_TRIES):
        centre = draw.choice([*centres, *(u.low for u in ordered if 0 < u.low < _LARGEST)])
        near = {
            u: draw.choice([centre, draw.choice(centres)]) + draw.randint(-2, 9) for u in ordered
        }
        tried = {u: int(min(max(value, u.low), u.high)) for u, value in near.items()}
        if all(_holds(c, tried) for c in holding) and not any(_holds(c, tried) for c in failing):
            found.append(tried)
            if len(found) == _ENOUGH:
                break
    return found
