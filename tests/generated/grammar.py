"""Random terminating programs over all that dy2st converts, with the calls to make on them.

Every choice comes from one `Random`: a seeded one for long runs, or Hypothesis's in `programs`.
Each `while` loop ends because of a counter named `fuel...`, which nothing else assigns.
"""

from dataclasses import dataclass, replace
from random import Random
from typing import Literal, NamedTuple

from hypothesis import strategies as st

from tests.generated.expressions import Scope
from tests.generated.surroundings import FEATURES, Surroundings

MAX_DEPTH = 4
MAX_TRIPS = 250
BREAKS = 0.04
"""The share of programs that may have statements which cannot be compiled."""
PARAMETERS = "x, v, n, flag, k, rate"
STATE = "a, b, table, cells, log, w"
HEADER = """\
import functools, math, operator
import jax
import jax.numpy as jnp
import numpy as np
from tests.generated.props import Box, Failure, Guard, forgiving, in_python, shifted
SERIES = jnp.arange(20.0) % 7 * 0.25 - 0.5
COUNT, TOTAL = 1, jnp.asarray(0.5, float)
"""

Lines = list[str]


class Call(NamedTuple):
    """The arguments of one call. `x`, `v` and `n` are passed as arrays."""

    x: float
    v: tuple[float, ...]
    n: int
    flag: bool
    k: int
    rate: float
    aliased: bool
    """Whether `b` is `a`."""
    mode: int
    """Stored in `a.mode` before the call."""
    length: int
    """Of `w.series`."""
    gain: int
    """Which kind of number `w.gain` is."""
    refill: bool
    """Whether the caller overwrites the NumPy arrays in place before the call."""
    setting: int
    """Which of JAX's settings is changed around the call."""


@dataclass(frozen=True)
class Program:
    source: str
    calls: tuple[Call, ...]
    gradient: Literal["inside", "outside", None]
    """Whether `f` is differentiated, within the static function or around it."""
    array_state: bool
    """Whether the objects passed in start with arrays, not Python numbers."""

    def __str__(self) -> str:
        notes = [f"gradient={self.gradient}, array_state={self.array_state}", *self.calls]
        return "\n".join([self.source.rstrip(), *(f"# {note}" for note in notes)])


def indent(lines: Lines) -> Lines:
    return ["    " + line for line in lines]


class Statements(Surroundings):
    def function(self, breaks: bool) -> str:
        self.breaks = breaks
        self.features = () if self.pure else tuple(f for f in FEATURES if self.chance(0.3))
        local_ints, local_floats = ("p", "q", "r"), ("y", "z")
        s = Scope(
            int_targets=local_ints * 3 + ("a.count", "b.count", "table['count']", "cells[1]"),
            float_targets=local_floats * 3 + ("a.total", "b.total", "table['total']"),
        )
        if self.pure:
            lines = [f"a = Box(1, x); b = {self.pick('a', 'Box(n, 0.5)')}"]
            lines += ["table, cells, log = {'count': 2, 'total': x}, [1, n, 3], []"]
        else:
            lines = ["global COUNT, TOTAL"]
            s = replace(
                s,
                int_targets=(*s.int_targets, "COUNT"),
                float_targets=(*s.float_targets, "TOTAL"),
            )
        lines += [f"{name} = {self.pick('0', '1', 'n', 'n + 1', 'k')}" for name in local_ints]
        lines += [f"{name} = {self.pick('x', 'x + 1', '0.5', 'rate')}" for name in local_floats]
        lines += ["u = v", "out = []"]
        # What is not returned may be dead, which puts the liveness analysis to work.
        self.results = [name for name in (*local_ints, *local_floats, "u") if self.chance(0.7)]
        self.budget = self.random.randint(4, 12)
        self.ragged, self.may_have_left = self.chance(0.5), False
        """Whether the length of a list may depend on an array."""
        if self.chance(0.25):
            name = self.fresh("inner")
            lines += self.closure(s, name)
            s = replace(s, functions=(name,))
        while self.budget > 0:
            lines += self.statement(s)
        parameters = PARAMETERS if self.pure else f"{PARAMETERS}, {STATE}"
        return "\n".join([f"def f({parameters}):", *indent([*lines, self.result(s)]), ""])

    def closure(self, s: Scope, name: str) -> Lines:
        shared = self.pick("p", "q"), self.pick("y", "z")
        inner = Scope(
            int_targets=(shared[0], shared[0], "own", "a.count"),
            float_targets=(shared[1], "b.total"),
            ints=(*s.ints, "own", "r"),
            depth=MAX_DEPTH - 2,
            trips=MAX_TRIPS // 4,
            in_closure=True,
            steady=False,
        )
        body = [*indent([f"nonlocal {', '.join(shared)}"]), *self.block(inner)]
        self.budget += 2
        return [f"def {name}(own):", *body, *indent([self.result(inner)])]

    def result(self, s: Scope) -> str:
        if s.in_closure:
            return f"return {self.integer(s)} % 7"
        self.may_have_left = True
        if self.pure:
            terms = [name for name in self.results if name != "u"]
            return f"return {' + '.join([self.real(s), *terms, 'a.total', '(u * v).sum()'])}"
        if s.depth and self.chance(0.1):
            return self.pick("return", f"return {self.real(s)}")
        return f"return {', '.join([self.integer(s), *self.results, 'out'])}"

    def block(self, s: Scope, jump: float = 0.0, steady: bool = False) -> Lines:
        s = replace(s, depth=s.depth + 1, steady=s.steady and steady)
        lines = []
        for _ in range(self.pick(1, 1, 2, 2, 3) if self.budget > 0 else 1):
            lines += self.statement(s)
        if s.may_leave and self.chance(jump):
            lines.append(self.jump(s))
        return indent(lines)

    def jump(self, s: Scope) -> str:
        return self.weighted(
            (3, lambda: self.result(s)),
            (5 * s.in_loop, lambda: "break"),
            (4 * s.in_loop, lambda: "continue"),
            (0 if self.pure else 1, lambda: self.raise_(s)),
        )

    def raise_(self, s: Scope) -> str:
        self.may_have_left = True
        return f"raise {self.pick('ValueError', 'Failure', 'RuntimeError')}({self.text(s)})"

    def statement(self, s: Scope) -> Lines:
        self.budget -= 1
        if self.breaks and self.chance(0.15):
            return [self.graph_break(s)]
        if self.budget < 0 or s.depth >= MAX_DEPTH or self.chance(0.2 + 0.13 * s.depth):
            return self.simple(s)
        short, long = s.trips * 4 <= MAX_TRIPS, s.trips * 16 <= MAX_TRIPS
        return self.weighted(
            (9, lambda: self.if_(s)),
            (2 * self.may_grow(s), lambda: self.append_in_each_arm(s)),
            (2, lambda: self.match(s)),
            (2, lambda: self.first_binding(s)),
            (3, lambda: self.try_(s)),
            (2, lambda: self.with_(s)),
            (4 * short, lambda: self.while_(s)),
            (5 * short, lambda: self.for_(s)),
            (3 * long, lambda: self.long_for(s)),
            (s.trips == 1, lambda: self.triangle(s)),
            (8 * (s.in_loop and s.may_leave), lambda: [f"if {self.test(s)}: {self.jump(s)}"]),
        )

    def graph_break(self, s: Scope) -> str:
        """A statement that has to run in Python, so that the rest is compiled in pieces."""
        value = f"in_python({self.integer(s)})"
        return f"{self.pick(*s.int_targets)} = ({self.integer(s, 0)} + {value}) % 7"

    def may_grow(self, s: Scope) -> bool:
        return self.ragged or (s.steady and not self.may_have_left)

    def append_in_each_arm(self, s: Scope) -> Lines:
        name, unsure = self.pick("out", "out", "log"), replace(s, steady=False)
        then, orelse = (f"    {name}.append({self.integer(s)} % 7)" for _ in range(2))
        return [f"if {self.test(s)}:", then, *indent(self.simple(unsure)), "else:", orelse]

    def simple(self, s: Scope) -> Lines:
        if self.features and self.chance(0.4):
            return [self.surrounding(s)]
        whole, real = self.pick(*s.int_targets), self.pick(*s.float_targets)
        outer, grow = not s.in_closure, self.may_grow(s)

        def small() -> str:
            return f"{self.integer(s)} % 7"

        def swap() -> str:
            other = self.pick(*s.int_targets)
            return f"{whole}, {other} = {other}, {small()}"

        line = self.weighted(
            (8, lambda: f"{whole} += {self.pick(1, 1, 2)}"),
            (6, lambda: f"{whole} {self.pick('+=', '-=')} {small()}"),
            (9, lambda: f"{whole} = {self.integer(s, self.pick(1, 2))} % 13 - 4"),
            (3, lambda: f"{whole} = {self.integer(s, 0)}"),
            (9, lambda: f"{real} = {self.real(s, self.pick(1, 2))} % 8.0 - 2.0"),
            (6, lambda: f"{real} {self.pick('+=', '-=')} {self.real(s)} % 2.0"),
            (2, swap),
            (1, lambda: f"{whole}, *_ = cells[1:] + [n]"),
            (1, lambda: "cells.append(cells.pop(0))"),
            (2 * outer, lambda: f"u = (u + {self.pick('v', 'u[::-1]', self.real(s))}) % 4.0"),
            (2 * outer, lambda: f"u = u.at[{self.integer(s, 0)} % 3].set({self.real(s)} % 4.0)"),
            (12 * grow, lambda: f"{self.pick('out', 'out', 'log')}.append({small()})"),
            (2 * grow, lambda: f"out.extend({self.comprehension(s)})"),
            (2 * self.ragged, lambda: f"{whole} = len({self.pick('out', 'log')}) % 7"),
            (self.ragged, lambda: f"{whole} = {self.pick('out[-1]', 'out.pop()')} if out else 0"),
            (1, lambda: f"cells[{self.integer(s, 0)} % 3] = {small()}"),
            (1, lambda: self.pick("cells.reverse()", f"table['extra'] = {small()}")),
            (1, lambda: f"table.update(count={small()})"),
            (2, lambda: f"{self.pick('a', 'b')}.bump({self.integer(s)})"),
            (outer, lambda: self.pick("a, b = b, a", "b = a", "b = Box(p, y)")),
            (0 if self.pure else 5, lambda: f"print({self.text(s)})"),
            (0 if self.pure else 1, lambda: f"print({self.integer(s)}, 'and', k, sep='|')"),
            (0 if self.pure else 1, lambda: f"assert {small()} != 3, {self.text(s)}"),
            (6 * len(s.functions), lambda: f"{self.pick(*s.functions)}({small()})"),
        )
        return [line]

    def test(self, s: Scope) -> str:
        def walrus() -> str:
            name = self.pick(*filter(str.isidentifier, s.int_targets))
            test = f"({name} := {self.integer(s)} % 5) > 1"
            return self.pick(test, f"{self.condition(s, 0)} {self.pick('and', 'or')} {test}")

        return self.weighted(
            (12, lambda: self.condition(s)), (1, lambda: f"{self.integer(s)} % 3"), (1, walrus)
        )

    def if_(self, s: Scope) -> Lines:
        lines = [f"if {self.test(s)}:", *self.block(s, 0.3)]
        if self.chance(0.2):
            lines += [f"elif {self.test(s)}:", *self.block(s, 0.3)]
        return lines + self.else_(s, 0.5)

    def else_(self, s: Scope, probability: float) -> Lines:
        return ["else:", *self.block(s, 0.15)] if self.chance(probability) else []

    def match(self, s: Scope) -> Lines:
        name = self.fresh("m")
        bound = s.reading(ints=[name])
        subject, patterns = f"{self.integer(s)} % 4", ["0", "1 | 2", name]
        if self.chance(0.3):
            subject = f"({subject}, {self.integer(s, 0)} % 2)"
            patterns = ["(0, _)", "(1 | 2, 1)", f"({name}, 0)"]
        cases = [(pattern, s) for pattern in patterns[:2] if self.chance(0.7)]
        cases.append((f"{patterns[2]} if {self.condition(bound, 0)}", bound))
        if self.chance(0.5):
            cases.append(("_", s))
        lines = [f"match {subject}:"]
        for pattern, scope in cases:
            lines += indent([f"case {pattern}:", *self.block(scope, 0.2)])
        return lines

    def first_binding(self, s: Scope) -> Lines:
        name = self.fresh("t")
        lines = [f"if {self.test(s)}:", *self.block(s), f"    {name} = {self.integer(s)} % 7"]
        if self.chance(0.5):
            lines += ["else:", f"    {name} = {self.integer(s, 0)}"]
            return lines + self.simple(s.reading(ints=[name] * 3))
        return lines + self.read_unbound(s, name)

    def read_unbound(self, s: Scope, name: str) -> Lines:
        """Read a variable that may have no value."""
        read = f"{self.pick(*s.int_targets)} = {name} % 7"
        if not self.pure and self.chance(0.25):
            return [f"if {self.condition(s, 0)}: {read}"]
        return ["try:", f"    {read}", "except UnboundLocalError:", *self.block(s)]

    def risky_block(self, s: Scope) -> Lines:
        """A block that may raise part of the way through."""
        error = f"raise Failure({self.text(s)})" if self.pure else self.raise_(s)
        rest = self.block(s, 0.2) if self.chance(0.7) else []
        return [*self.block(s), f"    if {self.condition(s)}: {error}", *rest]

    def try_(self, s: Scope) -> Lines:
        if self.chance(0.2):
            return ["try:", *self.block(s, 0.3), "finally:", *self.block(s, 0.1)]
        lines = ["try:", *self.risky_block(s)]
        if self.chance(0.2):
            lines += ["except RuntimeError:", *self.block(s, 0.2)]
        kind = self.pick("ValueError", "Failure", "Exception", "(ValueError, RuntimeError)")
        if not self.pure and self.chance(0.3):
            name = self.fresh("error")
            lines += [f"except {kind} as {name}:", f"    print('caught', {name})"]
        else:
            lines += [f"except {kind}:"]
        if not self.pure and self.chance(0.1):
            lines += [*self.block(s), "    raise"]
        else:
            lines += self.block(s, 0.2)
        lines += self.else_(s, 0.3)
        return lines + (["finally:", *self.block(s, 0.1)] if self.chance(0.3) else [])

    def with_(self, s: Scope) -> Lines:
        name, box = self.fresh("held"), self.pick("a", "b")
        inner = s.reading(ints=[name])
        if self.chance(0.4):
            manager = self.pick(f"Guard({box}, ValueError)", f"forgiving({box})")
            return [f"with {manager} as {name}:", *self.risky_block(inner)]
        manager = self.pick(f"Guard({box})", f"shifted({box}, {self.integer(s, 0)} % 3)")
        return [f"with {manager} as {name}:", *self.block(inner, 0.25)]

    def loop_body(self, s: Scope, trips: int) -> Lines:
        inner = replace(s, in_loop=True, trips=s.trips * trips)
        return self.block(inner, 0.04, steady=not s.may_leave)

    def while_(self, s: Scope) -> Lines:
        fuel, s = self.fresh("fuel"), replace(s, steady=False)
        start, spend = f"{fuel} = {self.integer(s)} % 5", f"    {fuel} -= 1"
        head = self.weighted(
            (3, lambda: [start, f"while {fuel} > 0:", spend]),
            (3, lambda: [f"{fuel} = 4", f"while {self.condition(s)} and {fuel} > 0:", spend]),
            (1, lambda: [start, f"while ({fuel} := {fuel} - 1) >= 0:"]),
            (1, lambda: [start, "while True:", spend, f"    if {fuel} < 0: break"]),
        )
        return head + self.loop_body(s.reading(ints=[fuel]), 4) + self.else_(s, 0.2)

    def for_(self, s: Scope) -> Lines:
        i, e = self.fresh("i"), self.fresh("e")
        bound, s = f"{self.integer(s)} % 5", replace(s, steady=False)
        whole, exact = s.reading(ints=[i]), s.reading(exact=[i])
        head, inner = self.pick(
            (f"{i} in range({self.pick(2, 3, 'k % 4')})", exact),
            (f"{i} in range({bound})", whole),
            (f"{i} in range(n % 5)", whole),
            (f"{i} in range({bound}, {self.pick('4', '0, -1', '7, 2')})", whole),
            (f"{i} in reversed(range({bound}))", whole),
            (f"{i} in {self.pick('cells', '(n, k, 2)', 'jnp.arange(3)')}", whole),
            (f"{i}, {e} in enumerate({self.pick('u', 'v')})", exact.reading(floats=[e])),
            (f"{i}, {e} in zip(range({bound}), v)", whole.reading(floats=[e])),
            (f"{i}, {e} in zip(cells, reversed(u))", whole.reading(floats=[e])),
        )
        lines = [f"for {head}:", *self.loop_body(inner, 4), *self.else_(s, 0.2)]
        return lines + (self.read_unbound(s, i) if self.chance(0.15) else [])

    def long_for(self, s: Scope) -> Lines:
        """A loop with a Python trip count, long enough to be rolled."""
        i, e, counter = self.fresh("i"), self.fresh("e"), self.fresh("c")
        trips = self.random.randint(16, min(60, MAX_TRIPS // s.trips, self.pick(18, 18, 24, 60)))
        inner = s.reading(exact=[i])
        head, inner = self.pick(
            (f"{i} in range({trips})", inner),
            (f"{i} in range({trips} + k)", inner),
            (f"{i} in range(3, {3 + 2 * trips}, 2)", inner),
            (f"{i} in reversed(range({trips}))", inner),
            (f"{i}, {e} in enumerate(SERIES)", inner.reading(floats=[e])),
            (f"{i}, {e} in zip(range({trips}), SERIES)", inner.reading(floats=[e])),
        )
        work = f"    {self.pick(*s.float_targets)} += (x + {i}) % 2.0"
        if self.chance(0.6):
            lines = [f"for {head}:", work, *self.loop_body(inner, trips), *self.else_(s, 0.15)]
            return lines + (self.read_unbound(s, i) if self.chance(0.2) else [])
        # With no jump out of the loop, the counter depends on no array and must stay exact.
        step = self.pick("+= 3", f"+= {i}", f"= ({counter} * 3000000019 + 1) % 1009")
        inner = replace(inner.reading(exact=[counter]), may_leave=False, functions=())
        if self.may_grow(s) and self.chance(0.5):
            work += f"; out.append({self.integer(inner)} % 7)"
        return [
            f"{counter} = {self.pick('0', 'k')}",
            f"for {head}:",
            f"    {counter} {step}",
            work,
            *self.loop_body(inner, trips),
            f"{self.pick(*s.int_targets)} = {counter} * 3000000019 % 7",
        ]

    def triangle(self, s: Scope) -> Lines:
        """Nested loops, the inner bounds following the outer index."""
        i, j, size = self.fresh("i"), self.fresh("j"), self.random.randint(16, 18)
        bounds = self.pick(i, f"{i} + 1, {size}", f"{i} % 4", f"{i}, {i} + 2", f"{i}, 0, -3")
        outer = replace(s.reading(exact=[i]), depth=s.depth + 1, trips=size, steady=False)
        work = f"    {self.pick(*s.float_targets)} += SERIES[{j}]"
        inner = [f"for {j} in range({bounds}):", work]
        inner += self.loop_body(outer.reading(exact=[j]), size)
        return [f"for {i} in range({size}):", *indent(inner + self.simple(outer))]


def _calls(random: Random) -> tuple[Call, ...]:
    """Arrays change on every call, and Python values now and then."""

    def quarter() -> float:
        return random.randint(-8, 16) / 4

    def draw() -> Call:
        vector = quarter(), quarter(), quarter()
        flag, aliased = random.choice([False, True]), random.choice([False, False, True])
        n, k, mode = random.randint(-2, 7), random.randint(0, 4), random.randint(0, 3)
        around = (
            random.randint(1, 9),
            random.randrange(6),
            random.random() < 0.5,
            random.randrange(3),
        )
        return Call(quarter(), vector, n, flag, k, quarter(), aliased, mode, *around)

    calls = [draw()]
    changing = random.choice([(), ("flag",), ("k",), ("rate",), ("aliased",), ("mode",)])
    changing += random.choice([(), ("length",), ("length",), ("gain",), ("setting",)])
    for _ in range(2):
        new = draw()
        fields = ("x", "v", "n", "refill", *changing)
        calls.append(calls[-1]._replace(**{field: getattr(new, field) for field in fields}))
    return tuple(calls)


def program(random: Random, breaks: float = BREAKS) -> Program:
    gradient = random.choice([None] * 10 + ["inside", "outside"])
    source = HEADER + Statements(random, pure=gradient is not None).function(
        random.random() < breaks
    )
    if gradient == "inside":
        source += f"def main({PARAMETERS}):\n"
        source += f"    return jax.value_and_grad(f, (0, 1))({PARAMETERS})\n"
    return Program(source, _calls(random), gradient, array_state=random.randrange(3) < 2)


programs = st.randoms(use_true_random=False).map(program)
