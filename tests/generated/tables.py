"""Random loops that read and write arrays item by item, as sorts and simulations do.

    python -m tests.generated.tables --programs 500

The arrays are long enough for the passes that update in place, and XLA optimizes as it does for a
user. Each program is called on good indices, and then on some that are out of range.
"""

import argparse
import contextlib
import io
import sys
import warnings
from random import Random

import jax
import numpy as np

import dy2st
from dy2st.host.numbers import plain
from tests.generated.grammar import Lines, indent
from tests.generated.harness import load, mismatches, source_file

SIZE = 67
_DEEPEST = 3


class Tables:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.budget = random.randint(3, 9)

    def pick(self, *options):
        return self.random.choice(options)

    def index(self, indices):
        name = self.pick(*indices)
        wrapped = f"{self.pick('t', 'u', f'{name} * 3', f'a[{name}]')} % {SIZE}"
        return self.pick(name, name, f"{name} - 1", f"places[{name}]", wrapped, "0")

    def item(self, indices):
        at = self.index(indices)
        return self.pick(f"a[{at}]", f"a[{at}]", f"b[{at}]", f"grid[{at}, {self.pick(0, 'u % 3')}]")

    def value(self, indices):
        one, other = self.item(indices), self.item(indices)
        row = f"grid[{self.index(indices)}].sum() % 11"
        return self.pick(one, "t", "u + 1", *indices, f"({one} + {other}) % 13", row)

    def test(self, indices):
        compared = f"{self.value(indices)} {self.pick('<', '>=', '!=')} {self.value(indices)}"
        return self.pick(compared, compared, f"{self.pick(*indices)} % 4 == 1")

    def simple(self, indices):
        one, other, value = self.item(indices), self.item(indices), self.value(indices)
        at, there = self.index(indices), self.index(indices)
        return self.pick(
            f"{one} = {value}",
            f"{one} = {value}",
            f"{one} += 1",
            f"{one}, {other} = {other}, {one}",
            f"{self.pick('t', 'u')} = int({value})",
            f"grid[{at}] = grid[{there}][::-1]",
            f"grid[{at}, : u % 4] += 2",
            f"counts[{at}] += 1",
            f"t = counts[{at}]",
            f"b[{at}] = np.exp(-0.0 * b[{there}]) + t",
        )

    def statement(self, indices, depth) -> Lines:
        self.budget -= 1
        kinds = ["simple"] * 3 + ["if", "if", "jump", "for", "while", "try"] * (depth < _DEEPEST)
        kind, inner = self.pick(*kinds), f"j{depth}"
        if kind == "simple":
            return [self.simple(indices)]
        if kind == "jump":
            leave = self.pick("break", "continue", "continue", "return t, u, counts", "print(t)")
            rarely = f"{self.test(indices)} and {indices[0]} % 16 == 9"
            return [f"if {rarely}:", f"    {self.pick(leave, leave, 'raise ValueError(u)')}"]
        if kind == "if":
            orelse = ["else:", *self.block(indices, depth)] if self.pick(False, True) else []
            return [f"if {self.test(indices)}:", *self.block(indices, depth), *orelse]
        if kind == "try":
            return ["try:", *self.block(indices, depth), "except IndexError:", "    u += 1"]
        body = self.block((*indices, inner), depth)
        if kind == "for":
            count = self.pick("2", f"{self.pick(*indices)} % 5", "t % 4", "17")
            return [f"for {inner} in range({count}):", *body]
        start = self.pick(f"{self.pick(*indices)} % 6", "u % 5")
        test = f"while {inner} > 0{self.pick('', f' and {self.test(indices)}')}:"
        return [f"{inner} = {start}", test, f"    {inner} -= 1", *body]

    def block(self, indices, depth) -> Lines:
        lines = self.statement(indices, depth + 1)
        while self.budget > 0 and self.random.random() < (0.5 if depth else 1):
            lines += self.statement(indices, depth + 1)
        return indent(lines)

    def source(self) -> str:
        loop = [f"for i in range({SIZE}):", *self.block(("i",), 0)]
        body = [f"t, u, counts = 1, 2, [0] * {SIZE}", *loop, "return t, u, counts"]
        return "\n".join(["import numpy as np", "def f(a, b, grid, places):", *indent(body), ""])


def _observe(function, seed):
    random = np.random.default_rng(seed)
    for reach in SIZE, SIZE + 2, SIZE:
        arrays = [random.integers(0, 13, shape) for shape in (SIZE, SIZE, (SIZE, 3))]
        arrays.append(random.integers(-SIZE, reach, SIZE))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = jax.tree.map(plain, function(*arrays))
            except (IndexError, ValueError) as error:
                result = repr(error)
        yield {"result": result, "arrays": arrays, "printed": printed.getvalue()}


def difference(seed: int) -> str:
    """Empty if there is none. A refusal is raised."""
    source = Tables(Random(seed)).source()
    with source_file(source) as path, warnings.catch_warnings(action="error"):
        functions = load(path).f, dy2st.to_static(load(path).f, full_graph=True)
        found = next(mismatches(*([*_observe(f, seed)] for f in functions)), "")
    return found and f"# Seed {seed}: {found}\n{source}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    differing = refused = 0
    for seed in range(options.seed, options.seed + options.programs):
        try:
            found = difference(seed)
        except dy2st.ConversionError as error:
            refused, found = refused + 1, ""
            print(f"# Seed {seed} is refused: {error}")
        differing += bool(found)
        print(found or f"... seed {seed}", file=sys.stdout if found else sys.stderr, flush=True)
        jax.clear_caches()
    print(f"{options.programs} programs: {refused} refused, {differing} differ")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
