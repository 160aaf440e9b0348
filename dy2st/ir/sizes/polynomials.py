"""Integer polynomials over unknowns, in one normal form, and bounds on their values.

Besides unknowns, a factor can be `max(p, 0)` or `p // k` of another polynomial. Minimum, maximum
and remainder are written with those two, so that sizes which are equal tend to look the same: the
lengths of `x[1:]` and of `x[:-1]` are both `max(n - 1, 0)`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

Bound: TypeAlias = int | float
"""An integer or an infinity."""

_MAX_CASES = 7
"""How many maxima a bound takes apart. Each one doubles the work."""
_numbers = itertools.count(1)


@dataclass(eq=False)
class Unknown:
    """An integer between `low` and `high` that a program works out as it runs."""

    low: Bound
    high: Bound
    room: Any = None
    """If `high` is infinite, a free size of a saved model that it never exceeds."""
    equals: Polynomial | None = None
    """Makes it another name for this, under which it is known to lie in a narrower range."""
    sample: int | None = None
    """Its value in the call being traced, if the host knows that before the program runs."""
    number_on_host: Any = None
    """With a `sample`, the stand-in for the Python integer that it is."""
    assumed: list[tuple[Polynomial, bool]] = field(default_factory=list)
    """Polynomials whose sign the trace took from `sample`, with whether they were at least 0."""
    is_gap: bool = False
    """Whether it is the distance between two places that both vary."""
    number: int = field(default_factory=lambda: next(_numbers))

    @property
    def order(self) -> tuple[Any, ...]:
        return 0, self.number

    def __repr__(self) -> str:
        return f"n{self.number}"


@dataclass(frozen=True)
class Free:
    """A size that a saved model leaves free. JAX works it out from the shapes of the inputs."""

    size: Any

    @property
    def order(self) -> tuple[Any, ...]:
        return -1, repr(self)

    def __repr__(self) -> str:
        return f"({self.size})"


@dataclass(frozen=True)
class Positive:
    """`max(inner, 0)`."""

    inner: Polynomial

    @property
    def order(self) -> tuple[Any, ...]:
        return self.inner.depth + 1, repr(self)

    def __repr__(self) -> str:
        return f"max({self.inner}, 0)"


@dataclass(frozen=True)
class Quotient:
    """`inner // divisor`, where the divisor is above 1."""

    inner: Polynomial
    divisor: int

    @property
    def order(self) -> tuple[Any, ...]:
        return self.inner.depth + 1, repr(self)

    def __repr__(self) -> str:
        return f"(({self.inner}) // {self.divisor})"


Factor: TypeAlias = Unknown | Free | Positive | Quotient
Product: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of factors, each with a coefficient. The constant's product is `()`."""

    terms: tuple[tuple[Product, Any], ...]

    @staticmethod
    def of(value: int | Fraction | Factor) -> Polynomial:
        is_number = isinstance(value, int | Fraction)
        return _collected([((), value) if is_number else ((value,), 1)])  # type: ignore[list-item]

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return _collected([*self.terms, *_lifted(other).terms])

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + other * -1

    def __mul__(self, other: Polynomial | int | Fraction) -> Polynomial:
        pairs = itertools.product(self.terms, _lifted(other).terms)
        return _collected(
            (tuple(sorted(a + b, key=lambda factor: factor.order)), j * k)
            for (a, j), (b, k) in pairs
        )

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        parts = [
            "*".join(map(repr, product if product and k == 1 else (k, *product)))
            for product, k in reversed(self.terms)
        ]
        return " + ".join(parts).replace("+ -", "- ") or "0"

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @property
    def constant(self) -> int | None:
        """Its value, if it has no factors."""
        return None if any(product for product, _ in self.terms) else self.offset

    @property
    def offset(self) -> int:
        return sum(k for product, k in self.terms if not product)

    @functools.cached_property
    def depth(self) -> int:
        return max([0, *(factor.order[0] for factor in self.factors())])

    @functools.cached_property
    def unknowns(self) -> frozenset[Unknown]:
        inner = [f.inner.unknowns for f in self.factors() if isinstance(f, Positive | Quotient)]
        return frozenset(f for f in self.factors() if isinstance(f, Unknown)).union(*inner)

    @functools.cached_property
    def low(self) -> Bound:
        lowest: Bound = _lowest(self, _MAX_CASES)
        return lowest if math.isinf(lowest) else math.ceil(lowest)

    @functools.cached_property
    def high(self) -> Bound:
        return -(self * -1).low

    def factors(self) -> Iterator[Factor]:
        return (factor for product, _ in self.terms for factor in product)

    def positive(self) -> Polynomial:
        """`max(self, 0)`."""
        if self.low >= 0 or self.high <= 0:
            return self if self.low >= 0 else Polynomial(())
        if self.terms[-1][1] < 0:
            return self + Polynomial.of(Positive(self * -1))
        return Polynomial.of(Positive(self))

    def quotient(self, divisor: int) -> Polynomial:
        """`self // divisor`, for a positive divisor."""
        whole = _collected((p, k // divisor) for p, k in self.terms if not (p and k % divisor))
        rest = self - whole * divisor
        if math.isfinite(rest.high - rest.low) and rest.low // divisor == rest.high // divisor:
            return whole + int(rest.low // divisor)
        return whole + Polynomial.of(Quotient(rest, divisor))

    def divided(self, divisor: Polynomial) -> Polynomial | None:
        """The exact quotient, if there is one."""
        (leading, scale), quotient, rest = divisor.terms[-1], Polynomial(()), self
        for _ in range(4 * len(self.terms)):
            product, k = rest.terms[-1]
            others = list(product)
            for factor in leading:
                if factor not in others or k % scale:
                    return None
                others.remove(factor)
            part = Polynomial(((tuple(others), k // scale),))
            quotient, rest = quotient + part, rest - part * divisor
            if not rest.terms:
                return quotient
        return None

    def replaced(self, replace: Callable[[Unknown], Polynomial | None]) -> Polynomial:
        """With each unknown for which `replace` gives a polynomial replaced by that."""

        def new(factor: Factor) -> Polynomial:
            if isinstance(factor, Positive):
                return factor.inner.replaced(replace).positive()
            if isinstance(factor, Quotient):
                return factor.inner.replaced(replace).quotient(factor.divisor)
            return (isinstance(factor, Unknown) and replace(factor)) or Polynomial.of(factor)

        parts = (math.prod(map(new, product), start=Polynomial.of(k)) for product, k in self.terms)
        return sum(parts, Polynomial(()))

    @functools.cached_property
    def original(self) -> Polynomial:
        """In terms of unknowns that are no other name for something."""
        if not any(unknown.equals for unknown in self.unknowns):
            return self
        return self.replaced(lambda unknown: unknown.equals and unknown.equals.original)

    def evaluate(
        self, value_of: Callable[[Any], Any], maximum: Callable[[Any, int], Any] = max
    ) -> Any:
        """Its value, given those of its `Unknown` and `Free` factors as numbers or arrays."""

        def value(factor: Factor) -> Any:
            if isinstance(factor, Positive):
                return maximum(factor.inner.evaluate(value_of, maximum), 0)
            if isinstance(factor, Quotient):
                return factor.inner.evaluate(value_of, maximum) // factor.divisor
            return value_of(factor)

        total = None
        for product, k in self.terms:
            parts = [*map(value, product), *([k] if k != 1 or not product else [])]
            term = math.prod(parts[1:], start=parts[0])
            total = term if total is None else total + term
        return 0 if total is None else total


def _lifted(value: Polynomial | int | Fraction) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.of(value)


def _collected(terms: Iterable[tuple[Product, Any]]) -> Polynomial:
    sums: dict[Product, Any] = {}
    for product, k in terms:
        sums[product] = sums.get(product, 0) + k
    ranked = sorted(sums, key=lambda p: (len(p), [factor.order for factor in reversed(p)]))
    return Polynomial(tuple((product, sums[product]) for product in ranked if sums[product]))


def _range(factor: Factor) -> tuple[Bound, Bound]:
    if isinstance(factor, Unknown):
        return factor.low, factor.high
    if isinstance(factor, Free):
        return 0, math.inf
    low, high = factor.inner.low, factor.inner.high
    if isinstance(factor, Positive):
        return max(low, 0), max(high, 0)
    low, high = (end if math.isinf(end) else end // factor.divisor for end in (low, high))
    return low, high


def _lowest_term(product: Product, k: Any) -> Any:
    ends = [k, k]
    for factor in product:
        corners = [a * b if a and b else 0 for a in ends for b in _range(factor)]
        ends = [min(corners), max(corners)]
    return ends[0]


def _lowest(polynomial: Polynomial, cases: int) -> Any:
    """A lower bound. Taking a maximum or a quotient apart lets its inside cancel other terms."""
    plain = sum(_lowest_term(product, k) for product, k in polynomial.terms)
    candidates = [
        (product, k, factor)
        for product, k in polynomial.terms
        if product and isinstance(factor := product[-1], Positive | Quotient)
        if all(_range(other)[0] >= 0 for other in product[:-1])
    ]
    if not candidates or not cases:
        return plain
    product, k, factor = max(candidates, key=lambda c: (c[2].inner.depth, c[1] < 0))
    rest, scale = polynomial - Polynomial(((product, k),)), Polynomial(((product[:-1], k),))
    if isinstance(factor, Quotient):
        inner = factor.inner - (factor.divisor - 1 if k > 0 else 0)
        return max(plain, _lowest(rest + scale * inner * Fraction(1, factor.divisor), cases - 1))
    both = _lowest(rest, cases - 1), _lowest(rest + scale * factor.inner, cases - 1)
    return max(plain, max(both) if k > 0 else min(both))
