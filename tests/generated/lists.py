"""Random loops that fill lists and read them back, as recurrences and dynamic programs do.

python -m tests.generated.lists --programs 500
"""

import sys
import warnings
from random import Random

import jax
import jax.numpy as jnp
import numpy as np

import dy2st
from dy2st.host.numbers import plain
from tests.generated.grammar import Lines, indent
from tests.generated.harness import load, mismatches, source_file, sweep

SIZE = 36
KINDS = {
    # The module of the input, how to make an item of a number, and how to get one back.
    "jax": (jnp, "x[0] * 0 + {}", "{}"),
    "vector": (jnp, "x[:2] * 0 + {}", "{}[1]"),
    "dict": (jnp, "dict(v=x[0] * 0 + {})", "{}['v']"),
    "pair": (jnp, "(x[0] * 0 + {}, 'a')", "{}[0]"),
    "int": (jnp, "int({})", "{}"),
    "numpy": (np, "x[0] * 0 + {}", "{}"),
    "array": (np, "x[:2] * 0 + {}", "{}[1]"),
}


class Lists:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.kind = self.pick(*KINDS)
        self.module, self.make, self.take = KINDS[self.kind]
        self.appends, self.start = self.pick(True, False), self.pick(1, 2, 3)
        self.is_rising = self.appends or self.pick(True, False)

    def pick(self, *options):
        return self.random.choice(options)

    def rarely(self, usual, *odd):
        return self.pick(*odd) if self.random.random() < 0.06 else usual

    def index(self):
        back = self.random.randint(1, self.start)
        near = [f"-{back}", f"len(xs) - {back}"] if self.appends else ["i", "-1"]
        usual = self.pick(*near, "0", *[f"i {'-' if self.is_rising else '+'} {back}"] * 2)
        return self.rarely(usual, "i // 2", "-4", "i + 1", "i - 5", "-i", "x[i] % 2")

    def number(self):
        item = self.take.format(f"xs[{self.index()}]")
        window = self.pick(f"-{self.start}:", "-5:", "i - 1 : i", ":1")
        total = f"sum({self.take.format('v')} for v in xs[{window}])"
        other = self.take.format(f"ys[i {self.pick('', '- 1')}]")
        return self.pick(item, item, item, other, self.pick(total, "len(xs)", "i", "t"))

    def write(self):
        value = self.make.format(f"({self.number()} + {self.number()} * 2 + x[i]) % 13")
        value = self.rarely(value, f"xs[{self.index()}]", "ys[i]", self.make.format("i"))
        usual = f"xs.append({value})" if self.appends else f"xs[i] = {value}"
        return self.rarely(usual, f"xs[i - 1] = {value}", f"xs.append({value})", f"ys[i] = {value}")

    def odd_line(self) -> Lines:
        test = self.pick("x[i] == 12", "i == 20", f"{self.number()} > 11")
        leave = self.pick("break", "continue", "raise ValueError(i)", "return xs", self.write())
        changes = {"dict": "xs[-1]['v'] += 1", "array": f"xs[{self.index()}][1] += 1"}
        line = self.pick("kept = xs", "t += len(xs[:])", "xs.append(xs.pop())", "alias[0] = xs[-1]")
        return self.pick([f"if {test}:", f"    {leave}"], [changes.get(self.kind, line)], [line])

    def trip(self) -> Lines:
        arms = ["if x[i] > 6:", f"    {self.write()}", "else:", f"    {self.write()}"]
        parts = [self.pick([self.write()], [self.write()], arms)]
        parts += [[self.write()]] * (self.random.random() < 0.2)
        parts += [[f"t = int(t + {self.number()}) % 7"]] * self.pick(0, 1)
        parts += [self.odd_line()] * (self.random.random() < 0.3)
        self.random.shuffle(parts)
        return [line for part in parts for line in part]

    def fill(self) -> Lines:
        first = self.make.format("n")
        made = f"[{first} for n in range({self.start if self.appends else SIZE})]"
        if not self.appends:
            made = self.pick(made, "ys[:]", "list(ys)", f"[{self.make.format(1)}] * {SIZE}")
        steps = f"range({self.start}, {SIZE})"
        steps = steps if self.is_rising else f"range({SIZE - 1 - self.start}, -1, -1)"
        head = self.rarely(f"for i in {steps}:", f"for i, _ in enumerate(xs[:{SIZE}] + ys):")
        return [f"alias = xs = {made}", head, *indent(self.trip())]

    def source(self) -> str:
        start = (
            f"t, kept, rows, ys = 1, None, [], [{self.make.format('x[n]')} for n in range({SIZE})]"
        )
        ends = self.pick(["ys = xs"], ["ys = xs", "rows.append(xs)"], ["rows.append(xs)"])
        around = self.pick("for k in range(17):", "for k in range(x[0] % 3):", "if x[1] > 4:")
        work = self.pick(self.fill(), [around, *indent([*self.fill(), *ends])])
        ending = ["return xs, ys, t, kept is xs"] if work[0] != around else ["return ys, rows, t"]
        return "\n".join(["def f(x):", *indent([start, *work, *ending]), ""])


class Grids(Lists):
    """A table of lists, filled row by row."""

    def number(self):
        near = self.pick("xs[i - 1][j]", "xs[i][j - 1]", "xs[i - 1][j - 1]", "xs[i][j]", "xs[0][j]")
        odd = "xs[i - 2][j]", "xs[-i][j]", "xs[j][i]", "xs[i][-1]", "held[j]", "xs[i // 2][j]"
        return self.take.format(self.rarely(near, *odd))

    def write(self):
        value = self.make.format(f"({self.number()} + {self.number()} * 2 + x[i + j]) % 13")
        place = self.rarely(self.pick("xs[i][j]", "row[j]"), "xs[i - 1][j]", "held[j]", "xs[j][i]")
        return f"{place} = {value}"

    def source(self) -> str:
        row, arms = f"[{self.make.format(1)}] * 18", ["if x[j] > 6:", f"    {self.write()}"]
        table = self.rarely(f"[{row} for _ in range(18)]", f"[{row}] * 18", f"[{row}, {row}] * 9")
        cell = self.pick([self.write()], [*arms, "else:", f"    {self.write()}"])
        trip = ["row = xs[i]", "for j in range(1, 18):", *indent(self.rarely(cell, arms))]
        trip += self.rarely([], ["if x[i] == 12:", "    break"], ["held = row"], ["row.reverse()"])
        after = self.pick("pass", "pass", "row[0] = held[1]", "held[2] = xs[3][3]")
        lines = [f"xs = {table}", f"held = xs[{self.pick(0, 0, 5)}]", "for i in range(1, 18):"]
        lines += [*indent(trip), after, "return xs, row is xs[-1]"]
        return "\n".join(["def f(x):", *indent(lines), ""])


def _observe(function, module, seed):
    random = np.random.default_rng(seed)
    for top in 12, 13, 12:
        try:
            result = function(module.array(random.integers(0, top, SIZE), np.int32))
        except (IndexError, ValueError) as error:
            result = repr(error)
        yield jax.tree.map(plain, result)


def difference(seed: int) -> str:
    """Empty if there is none."""
    source = (lists := (Lists if seed % 3 else Grids)(Random(seed))).source()
    with source_file(source) as path:
        with warnings.catch_warnings(action="ignore", category=dy2st.FallbackWarning):
            functions = load(path).f, dy2st.to_static(load(path).f)
            found = next(mismatches(*([*_observe(f, lists.module, seed)] for f in functions)), "")
    return found and f"# Seed {seed}: {found}\n{source}"


if __name__ == "__main__":
    sys.exit(sweep(difference, __doc__))
