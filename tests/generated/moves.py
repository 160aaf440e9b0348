"""Programs that move an array's items within it, between reshapes, with XLA's optimizations on.

python -m tests.generated.moves --programs 500
"""

import math
import sys
from random import Random

import jax.numpy as jnp
import numpy as np

import dy2st
from tests.generated.harness import load, source_file, sweep

SIZE = 96
SHAPES = [(96,), (32, 3), (3, 32), (96, 1), (1, 96), (8, 12), (4, 6, 4), (1, 8, 12)]
FORMS = ["{}", "xp.flip({})", "{} * 2 + 1", "xp.roll({}, 1)", "{0} - {0}.max()", "{0}[::-1] + {0}"]


def _move(draw: Random, shape: tuple[int, ...]) -> tuple[str, str]:
    """An index, and a value for it that is made of other items."""
    axis = draw.choice([axis for axis, size in enumerate(shape) if size > 1])
    size, before = shape[axis], ":, " * axis
    width = draw.randint(1, size - 1)
    to, source = (draw.randint(0, size - width) for _ in range(2))
    index, part = f"{before}{to}:{to + width}", f"x[{before}{source}:{source + width}]"
    if draw.random() < 0.3 and math.prod(shape) > size:
        index = draw.choice(["k", "0", "1"])
        index, part = before + index, f"x[{before}{index}]"
    return index, draw.choice(FORMS).format(part)


def source_of(seed: int) -> str:
    draw, lines = Random(seed), []
    shape = start = draw.choice(SHAPES)
    is_numpy = draw.random() < 0.4
    for _ in range(draw.randint(2, 6)):
        if (kind := draw.random()) < 0.4:
            shape = draw.choice(SHAPES)
            lines.append(f"x = x.reshape{shape}" + draw.choice(["", "", " + 1"]))
        elif kind < 0.5:
            lines.append("x = x.T.copy()")
            shape = shape[::-1]
        else:
            (index, value), adds = _move(draw, shape), draw.random() < 0.3
            in_numpy = f"x[{index}] {'+=' if adds else '='} {value}"
            in_jax = f"x = x.at[{index}].{'add' if adds else 'set'}({value})"
            lines.append(in_numpy if is_numpy else in_jax)
    head = draw.choice(["if True:", "if k > 0:", "for _ in range(16):", "for _ in range(k):"])
    first = draw.choice(["x + 1", "xp.sort(x)", "x.copy()", "xp.cumsum(x)"])
    body = "".join(f"        {line}\n" for line in [*lines, f"x = x.reshape{start}"])
    module = "numpy" if is_numpy else "jax.numpy"
    top = f"import {module} as xp\ndef f(x, k):\n    x = ({first}).reshape{start}\n"
    return f"{top}    {head}\n{body}    return x{draw.choice(['', '.ravel()'])}\n"


def difference(seed: int) -> str:
    """Empty if there is none."""
    with source_file(source := source_of(seed)) as path:
        module = load(path)
        x, k = module.xp.arange(SIZE, dtype=jnp.int32) * 7 % 97, module.xp.array(1)
        is_same = np.array_equal(module.f(x, k), dy2st.to_static(module.f, full_graph=True)(x, k))
    return "" if is_same else f"# Seed {seed}\n{source}"


if __name__ == "__main__":
    sys.exit(sweep(difference, __doc__))
