"""Random expressions whose value is the same on Python numbers and on 32-bit arrays.

Integers stay small, floats are small multiples of a quarter, and no expression mixes the two
families in its result. So none of the allowed differences can change a value or a printed text.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random


@dataclass(frozen=True)
class Scope:
    """What code may use at one point of a program."""

    int_targets: tuple[str, ...]
    float_targets: tuple[str, ...]
    ints: tuple[str, ...] = ("n", "n", "k")
    floats: tuple[str, ...] = ("x", "x", "rate")
    exact: tuple[str, ...] = ("k",)
    """Integers that depend on no array, and so must keep Python's unbounded arithmetic."""
    functions: tuple[str, ...] = ()
    depth: int = 0
    trips: int = 1
    """How often this point may be reached in one call."""
    in_loop: bool = False
    in_closure: bool = False
    may_leave: bool = True
    steady: bool = True
    """No array decides whether, or how often, this point is reached."""

    def reading(self, ints=(), floats=(), exact=()) -> "Scope":
        return replace(
            self,
            ints=self.ints + (*ints, *exact) * 3,
            floats=self.floats + tuple(floats) * 3,
            exact=self.exact + tuple(exact) * 3,
        )


class Expressions:
    def __init__(self, random: Random, pure: bool) -> None:
        self.random = random
        self.pure = pure
        """The program is differentiated, so it neither prints nor touches outside state."""
        self.names = 0

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.randrange(100) >= 100 - probability * 100

    def weighted(self, *rules: tuple[int, Callable]):
        """Apply one rule. The first is the simplest, as Hypothesis shrinks towards it."""
        return self.random.choice([rule for weight, rule in rules for _ in range(weight)])()

    def fresh(self, stem: str) -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def integer(self, s: Scope, depth: int = 1) -> str:
        if depth <= 0:
            return self.weighted(
                (2, lambda: str(self.random.randint(0, 5))),
                (6, lambda: self.pick(*s.ints)),
                (5, lambda: self.pick(*s.int_targets)),
            )

        def sub() -> str:
            return self.integer(s, depth - 1)

        return self.weighted(
            (16, lambda: self.integer(s, 0)),
            (14, lambda: f"({sub()} {self.pick('+', '-')} {sub()})"),
            (6, lambda: f"({sub()} {self.pick('*', '//', '%')} {self.pick(2, 3, -2)})"),
            (2, lambda: f"({sub()} % 4 * ({sub()} % 3))"),
            (4, lambda: f"({sub()} if {self.condition(s, depth - 1)} else {sub()})"),
            (2, lambda: f"({sub()} {self.pick('and', 'or')} {sub()})"),
            (2, lambda: f"{self.pick('min', 'max')}({sub()}, {sub()})"),
            (1, lambda: f"abs({sub()})"),
            (1, lambda: f"divmod({sub()}, 3)[{self.pick(0, 1)}]"),
            (1, lambda: f"(lambda w, by={sub()}: w if w > by else by - w)({sub()})"),
            (1, lambda: f"int({self.condition(s, depth - 1)})"),
            (0 if self.pure else 1, lambda: f"int({self.real(s, depth - 1)})"),
            (len(s.exact), lambda: self.exact(s)),
            (1, lambda: f"cells[{sub()} % 3]"),
            (1, lambda: self.pick("a.level", "b.mode", "table.get('extra', 2)")),
            (1, lambda: self.pick("len(out)", "sum(out) % 9", "sum(cells)", "max(cells[1:])")),
            (1, lambda: f"{self.pick('a', 'b')}.bump({sub()})"),
            (1, lambda: f"sum({self.comprehension(s)})"),
            (8 if s.functions else 0, lambda: f"{self.pick(*s.functions)}({sub()} % 5)"),
        )

    def exact(self, s: Scope) -> str:
        """Arithmetic that would overflow or round in 32 bits."""
        name = self.pick(*s.exact)
        return self.pick(
            f"({name} * 3000000019 % 7)",
            f"(({name} + 3) ** 9 % 5)",
            f"(int({name} * 0.1 * 30) % 4)",
            f"(3, 1, 4, 1)[{name} % 4]",
            f"len(str({name}))",
        )

    def real(self, s: Scope, depth: int = 1) -> str:
        if depth <= 0:
            return self.weighted(
                (2, lambda: self.pick("0.5", "1.0", "0.25", "2.0", "1.75")),
                (6, lambda: self.pick(*s.floats)),
                (6, lambda: self.pick(*s.float_targets)),
                (1, lambda: self.pick("u[0]", "u.sum()", "v[-1]")),
            )

        def sub() -> str:
            return self.real(s, depth - 1)

        return self.weighted(
            (6, lambda: self.real(s, 0)),
            (8, lambda: f"({sub()} {self.pick('+', '-')} {sub()})"),
            (3, lambda: f"({sub()} * ({self.integer(s, depth - 1)} % 3))"),
            (2, lambda: f"({sub()} + {self.integer(s, depth - 1)} / 4)"),
            (3, lambda: f"({sub()} if {self.condition(s, depth - 1)} else {sub()})"),
            (1, lambda: f"{self.pick('min', 'max')}({sub()}, {sub()})"),
            (1, lambda: f"jnp.where({self.condition(s, 0)}, {sub()}, {sub()})"),
            (1, lambda: f"float({self.integer(s, depth - 1)})"),
            (2, lambda: f"u[{self.integer(s, 0)} % 3]"),
            (1, lambda: f"SERIES[{self.integer(s, 0)} % 20]"),
        )

    def condition(self, s: Scope, depth: int = 1) -> str:
        """A Python bool, or a 0-d array of one."""

        def order() -> str:
            return self.pick("<", ">", "<=", ">=", "!=")

        def number() -> str:
            return self.integer(s, 0)

        def sub() -> str:
            return self.condition(s, depth - 1)

        nested = int(depth > 0)
        return self.weighted(
            (2, lambda: "flag"),
            (6, lambda: f"({self.integer(s, depth)} {order()} {number()})"),
            (5, lambda: f"({self.real(s, depth)} {order()} {self.real(s, 0)})"),
            (4, lambda: f"({number()} % {self.pick(2, 3)} == {self.pick(0, 1)})"),
            (2, lambda: f"({self.pick(*s.exact)} % {self.pick(2, 3, 7)} == {self.pick(0, 1)})"),
            (2, lambda: f"({number()} {order()} {self.integer(s, depth)} {order()} {number()})"),
            (1, lambda: f"({number()} {self.pick('in', 'not in')} (1, 2, {number()}))"),
            (5 * nested, lambda: f"({sub()} {self.pick('and', 'or')} {sub()})"),
            (2 * nested, lambda: f"(not {self.pick(sub, number)()})"),
            (nested, lambda: f"{self.pick('any', 'all')}(e > {self.real(s, 0)} for e in v)"),
        )

    def comprehension(self, s: Scope) -> str:
        """A list of at most three integers."""
        name = self.fresh("e")
        inner = s.reading(ints=[name])
        source = self.pick("range(3)", "cells", "(n, k)", "range(k % 3)")
        condition = f" if {self.condition(inner, 0)}" if self.chance(0.3) else ""
        return f"[({self.integer(inner, 0)} + {name}) % 7 for {name} in {source}{condition}]"

    def text(self, s: Scope) -> str:
        """An f-string. The `z` hides the sign of zero, which XLA does not keep."""
        if self.pure:
            return f'"{self.fresh("text")}"'
        field = self.weighted(
            (3, lambda: f"{{{self.integer(s)}}}"),
            (1, lambda: f"{{{self.integer(s, 0)}:>3d}}"),
            (2, lambda: f"{{{self.real(s)}:z.2f}}"),
            (1, lambda: f"{{{self.condition(s, 0)}}}"),
        )
        return f'f"{self.fresh("text")} {field}"'
