"""Made-up values for sizes, with which eager mode can be asked what it would do."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from dy2st.ir.sizes.cases import Case, Renaming
from dy2st.ir.sizes.polynomials import Bound, Free, Unknown
from dy2st.ir.sizes.size import Dim, Size

Assignment = dict[Unknown, int]

_TRIES, _ENOUGH = 400, 24
_AMPLE, _LARGEST = 64, 2**16
_chosen: ContextVar[Assignment | None] = ContextVar("dy2st_example_sizes", default=None)
_step = ContextVar("dy2st_example_step", default=2)


class BadExample(Exception):
    """The made-up sizes do not fit a view that the true ones are known to fit."""


@contextlib.contextmanager
def making_a_view() -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        raise BadExample from error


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


def typical(sizes: Sequence[Size], holding: Sequence[Case]) -> Assignment:
    """One in which the cases hold, and as few of the sizes as may be are 0 or 1."""

    def plain_sizes(tried: Assignment) -> int:
        values = (size.polynomial.original.evaluate(_values(tried, 2)) for size in sizes)
        return sum(min(value, 2) for value in values)

    if not holding and plain_sizes({}) == 2 * len(sizes):
        return {}
    unknowns = {unknown for size in sizes for unknown in size.polynomial.original.unknowns}
    found = _candidates(unknowns, holding, (), [onset for onset in map(_onset, sizes) if onset > 1])
    return max(found, key=plain_sizes, default={})


def assignments(
    unknowns: Collection[Unknown], holding: Sequence[Case], failing: Sequence[Case] = ()
) -> list[Assignment]:
    """Up to two in which just the `holding` cases hold, and which differ as much as was found."""
    if not (found := _candidates(unknowns, holding, failing)):
        return []
    first = max(found, key=lambda tried: len({value for value in tried.values() if value > 1}))
    return [first, max(found, key=lambda other: sum(other[u] != first[u] for u in unknowns))]


def largest(sizes: Sequence[Size], holding: Sequence[Case]) -> Assignment:
    """One in which the cases hold, and the sizes are about as large as they can be."""
    unknowns = {unknown for size in sizes for unknown in size.polynomial.original.unknowns}
    found = _candidates(unknowns, holding, (), [min(u.high, _LARGEST - 1) for u in unknowns])
    return max(found, key=lambda tried: sum(tried.values()), default={})


def ample(renaming: Renaming) -> list[Assignment]:
    """Three that differ and are long enough for most functions, or else none."""
    unknowns = renaming.unknowns()
    tried = [
        {u: int(max(min(u.high, max(u.low, 0) + _AMPLE) - less, u.low)) for u in unknowns}
        for less in (0, 1, 3)
    ]
    are_usable = tried[0] != tried[1] and all(map(_test_of(renaming.cases, ()), tried))
    return tried if are_usable else []


def spread(renaming: Renaming, failing: Sequence[Case]) -> list[Assignment]:
    """Many that differ, on which to try a belief: wherever a size is small, large or a number."""
    unknowns, holding = renaming.unknowns(), renaming.cases
    onsets = {0, *(_onset(size) for size in renaming.given())}
    centres = [onset + number for onset in onsets for number in (0, *renaming.numbers)]
    centres += [int(unknown.high) for unknown in unknowns if unknown.high < _LARGEST]
    found = _candidates(unknowns, holding, failing, centres) if len(unknowns) > 1 else []
    fits = _test_of(holding, failing)
    for value in sorted({centre + offset for centre in centres for offset in range(-2, 7)}):
        tried = {u: int(min(max(value, u.low), u.high)) for u in unknowns}
        found += [tried] if fits(tried) else []
    return list({frozenset(tried.items()): tried for tried in found}.values())


def _onset(size: Size) -> int:
    """How large its unknowns must be for it to be above 0, as that of `x[25:]` is from 26 on."""
    evaluate = size.polynomial.original.evaluate
    values = np.arange(_LARGEST)
    return int(np.argmax(evaluate(lambda f: 2 if isinstance(f, Free) else values, np.maximum) > 0))


def _test_of(holding: Sequence[Case], failing: Sequence[Case]) -> Callable[[Assignment], bool]:
    """Whether just the `holding` cases hold. It is put to hundreds of assignments."""
    cases = [*((case, True) for case in holding), *((case, False) for case in failing)]
    tests = [((c.subject - c.base).original, c.low, c.high, wanted) for c, wanted in cases]

    def fits(tried: Assignment) -> bool:
        value_of = _values(tried, 2)
        return all((low <= p.evaluate(value_of) <= high) == holds for p, low, high, holds in tests)

    return fits


def _candidates(
    unknowns: Collection[Unknown],
    holding: Sequence[Case],
    failing: Sequence[Case],
    around: Sequence[Bound] = (),
) -> list[Assignment]:
    draw, found, fits = random.Random(0), list[Assignment](), _test_of(holding, failing)
    ends = [end for case in (*holding, *failing) for end in (case.low, case.high)]
    centres = [0, 0, *(int(end) for end in (*ends, *sorted(around)) if abs(end) < _LARGEST)]
    ordered = sorted(unknowns, key=lambda unknown: unknown.number)
    for _ in range(_TRIES):
        centre = draw.choice([*centres, *(u.low for u in ordered if 0 < u.low < _LARGEST)])
        near = {
            u: draw.choice([centre, draw.choice(centres)]) + draw.randint(-2, 9) for u in ordered
        }
        tried = {u: int(min(max(value, u.low), u.high)) for u, value in near.items()}
        if fits(tried):
            found.append(tried)
            if len(found) == _ENOUGH:
                break
    tops = [unknown.high for unknown in ordered]
    return found if found or around or not tops else _candidates(unknowns, holding, failing, tops)
