"""Splitting the values of sizes into cases, in each of which a question about them has an answer.

A case renames sizes. For "is `n` at least 1?", one case renames `n` to 0, and the other to a new
unknown that equals `n` and is known to be positive. Code is traced once for each case, on arrays
with the new names in their shapes. So JAX's caches never mix up what holds in different cases.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jax import Array

from dy2st.ir.primitives.bounded import length, resize
from dy2st.ir.sizes.polynomials import Bound, Free, Polynomial, Quotient, Unknown
from dy2st.ir.sizes.size import Dim, Question, Size, as_dim, is_at_least_zero, is_bounded, original

_MAX_TRIED = 2**20
_MAX_CASES = 4


class Case(NamedTuple):
    """That `subject - base` lies between `low` and `high`."""

    subject: Polynomial
    base: Polynomial
    low: Bound
    high: Bound
    name: Polynomial
    """What `subject` is called in this case."""

    def test(self) -> Array:
        value = length(as_dim(self.subject - self.base))
        tests = [value >= self.low] if math.isfinite(self.low) else []
        tests += [value <= self.high] if math.isfinite(self.high) else []
        return tests[0] & tests[1] if tests[1:] else tests[0]

    def holds_now(self) -> bool:
        """For sizes that the host knows. The answer becomes an assumption."""
        value = self.subject - self.base
        is_above = math.isinf(self.low) or is_at_least_zero(value - int(self.low))
        return is_above and (math.isinf(self.high) or is_at_least_zero(value * -1 + int(self.high)))

    def renamed(self, dim: Dim) -> Dim:
        if type(dim) is not Size:
            return dim
        for unknown in self.subject.unknowns:
            if (shift := (self.subject - Polynomial.of(unknown)).constant) is not None:
                new = {unknown: self.name - shift}
                return as_dim(dim.polynomial.replaced(new.get))
        shift = (dim.polynomial - self.subject).constant
        return dim if shift is None else as_dim(self.name + shift)


class Renaming:
    """Gives the operands of one attempt the names that its cases imply, and notes their sizes."""

    def __init__(self, cases: Sequence[Case] = ()) -> None:
        self.cases = tuple(cases)
        self.sizes: dict[Size, None] = {}
        """Under their new names."""
        self._given: dict[Size, None] = {}
        self.fixed: set[int] = set()
        """The operands' other sizes."""
        self.numbers: set[int] = set()
        """The integers that the call is given, such as the sizes of a new shape."""
        self.divides = False
        """Whether a size may be any multiple of such a number, as for `reshape(-1, 3)`."""
        self.trial_sizes: list[dict[Unknown, int]] = []
        """If the attempt may call the host, made-up sizes with which to try that."""
        self._totals: dict[Size, None] = {}

    def size(self, dim: Dim) -> Dim:
        if type(dim := original(dim)) is Size:
            self._given[dim] = None
            for case in self.cases:
                dim = case.renamed(dim)
            self.sizes |= {dim: None} if type(dim) is Size else {}
        return dim

    def array(self, array: Array) -> Array:
        self.fixed.update(dim for dim in array.shape if type(dim) is int)
        if not is_bounded(array.shape):
            return array
        shape = [*map(self.size, array.shape)]
        self._totals |= {total: None} if type(total := math.prod(shape)) is Size else {}
        return resize(array, shape)

    def coincidences(self) -> list[Question]:
        """Each equality among the operands' sizes that an operation might need."""
        sizes = [size.polynomial for size in self.sizes]
        others = [*sizes, *map(Polynomial.of, sorted(self.fixed | {0, 1}))]
        pairs = ((size, other) for at, size in enumerate(sizes) for other in others[at + 1 :])
        differences = [size - other for size, other in pairs]
        for size, number in itertools.product(self.sizes | self._totals, sorted(self.numbers)):
            whole = size.polynomial
            match = whole.quotient(number) * number if self.divides else Polynomial.of(number)
            differences.append(whole - match)
        return [Question(difference, True) for difference in differences]

    def given(self) -> list[Size]:
        """The sizes under their own names."""
        return list(self._given)

    def unknowns(self) -> frozenset[Unknown]:
        return frozenset[Unknown]().union(*(size.polynomial.unknowns for size in self._given))


def split(question: Question, dims: Sequence[Size]) -> list[Case] | None:
    """Cases that cover all values, the most general one last. `dims` can be renamed."""
    difference = question.difference
    ranges = _by_trying(question) or _by_solving(question, dims) or _by_emptiness(difference, dims)
    cases = [_case(*parts) for parts in ranges or ()]
    return sorted(cases, key=lambda case: case.high) if cases[1:] else None


def equality(question: Question, dims: Sequence[Size]) -> Case | None:
    """The case in which an equality holds, if a renaming can show that it does."""
    for parts in [*_by_solving(question, dims), *_by_trying(question), *_by_dividing(question)]:
        case = _case(*parts)
        if case.low == case.high and _settles(case, question.difference):
            return case
    return None


def _settles(case: Case, difference: Polynomial) -> bool:
    return bool(difference.divided(case.subject - case.name)) or case.renamed(Size(difference)) == 0


_Range = tuple[Polynomial, Polynomial, Bound, Bound]
_ZERO = Polynomial(())


def _case(subject: Polynomial, base: Polynomial, low: Bound, high: Bound) -> Case:
    excess = int(low) if low == high else Unknown(low, high, equals=subject - base)
    return Case(subject, base, low, high, base + Polynomial.of(excess))


def _by_trying(question: Question) -> list[_Range]:
    """For one unknown of a small range, from the answer at each of its values."""
    difference = question.difference
    if len(difference.unknowns) != 1 or any(isinstance(f, Free) for f in difference.factors()):
        return []
    [unknown] = difference.unknowns
    if unknown.high - unknown.low > _MAX_TRIED:
        return []
    values = np.arange(unknown.low, unknown.high + 1)
    results = difference.evaluate(lambda _: values, np.maximum)
    answers = results == 0 if question.is_equality else results >= 0
    runs = np.split(values, np.flatnonzero(np.diff(answers)) + 1)
    ranges = [(Polynomial.of(unknown), _ZERO, int(run[0]), int(run[-1])) for run in runs]
    return list(ranges) if 1 < len(ranges) <= _MAX_CASES else []


def _by_solving(question: Question, dims: Sequence[Size]) -> list[_Range]:
    """If the question compares one size with a number, or with another size."""
    known = [dim.polynomial for dim in dims]
    known += [
        Polynomial.of(u) for u in sorted(question.difference.unknowns, key=lambda u: u.number)
    ]
    pairs = [(p, _ZERO) for p in known] + list(itertools.permutations(reversed(known), 2))
    for subject, base in pairs:
        value = subject - base
        if value.constant is not None or (scale := _ratio(question.difference, value)) is None:
            continue
        root = -Fraction((question.difference - value * scale).offset) / scale
        if question.is_equality:
            cuts = [math.ceil(root), math.floor(root) + 1]
        else:
            cuts = [math.ceil(root) if scale > 0 else math.floor(root) + 1]
        return list(_pieces(subject, base, cuts))
    return []


def _ratio(whole: Polynomial, part: Polynomial) -> Fraction | None:
    """The `k` for which `whole - k * part` is a constant."""
    product, k = part.terms[-1]
    scale = Fraction(dict(whole.terms).get(product, 0), k)
    return scale if scale and (whole - part * scale).constant is not None else None


def _pieces(subject: Polynomial, base: Polynomial, cuts: Sequence[int]) -> Iterator[_Range]:
    value = subject - base
    for start, stop in itertools.pairwise([-math.inf, *cuts, math.inf]):
        low, high = max(start, value.low), min(stop - 1, value.high)
        if low <= high:
            yield subject, base, low, high


def _by_dividing(question: Question) -> Iterator[_Range]:
    """That a remainder is 0, as `reshape(-1, 2)` asks."""
    for factor in question.difference.factors():
        if isinstance(factor, Quotient):
            divisor = factor.divisor // math.gcd(
                factor.divisor, *(k for _, k in factor.inner.terms)
            )
            for subject in [*map(Polynomial.of, factor.inner.unknowns), factor.inner]:
                yield subject, subject.quotient(divisor) * divisor, 0, 0


def _by_emptiness(difference: Polynomial, dims: Sequence[Size]) -> list[_Range]:
    """A question about a product of sizes is mostly whether one of them is 0 or 1."""
    for least in (0, 1):
        for dim in dims:
            if dim.polynomial.low == least and dim.polynomial.unknowns & difference.unknowns:
                return list(_pieces(dim.polynomial, _ZERO, [least + 1]))
    return []
