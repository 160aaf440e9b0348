"""NumPy loops that read and write single items, against the undecorated function."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dy2st
from benchmarks.timing import Row, in_pairs

SIZE, _PAIRS = 20_000, 9


def shuffle(a, draws):
    for i in range(len(a) - 1, 0, -1):
        j = draws[i] % (i + 1)
        a[i], a[j] = a[j], a[i]


def insertion_sort(a):
    for i in range(1, len(a)):
        value, j = a[i], i - 1
        while j >= 0 and a[j] > value:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = value


def count_by_hashing(keys, table, counts):
    for key in keys:
        place = key % len(table)
        while table[place] != key and table[place] != -1:
            place = (place + 1) % len(table)
        table[place] = key
        counts[place] += 1


def breadth_first(neighbours, distances, queue):
    head, tail, distances[0] = 0, 1, 0
    while head < tail:
        node, head = queue[head], head + 1
        for other in neighbours[node]:
            if distances[other] < 0:
                distances[other], queue[tail] = distances[node] + 1, other
                tail += 1


def ising(spins, rows, columns, draws):
    size = len(spins)
    for i, j, draw in zip(rows, columns, draws, strict=True):
        around = spins[i - 1, j] + spins[(i + 1) % size, j] + spins[i, j - 1]
        cost = 2 * spins[i, j] * (around + spins[i, (j + 1) % size])
        if cost < 0 or draw < np.exp(-cost / 2.3):
            spins[i, j] = -spins[i, j]


def tridiagonal_solve(lower, middle, upper, x):
    for i in range(1, len(x)):
        factor = lower[i] / middle[i - 1]
        middle[i] -= factor * upper[i - 1]
        x[i] -= factor * x[i - 1]
    x[-1] /= middle[-1]
    for i in range(len(x) - 2, -1, -1):
        x[i] = (x[i] - upper[i] * x[i + 1]) / middle[i]


def _row(function: Callable[..., None], *args: Any) -> Row:
    def run(form: Callable[..., None]) -> Any:
        form(*(arrays := copy.deepcopy(args)))
        return arrays

    static = dy2st.to_static(function, full_graph=True)
    for ours, theirs in zip(run(static), run(function), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, strict=True)
    ratio, _, eager = in_pairs(lambda: run(static), lambda: run(function), _PAIRS)
    return Row(function.__name__, "undecorated", ratio, 1, f"{eager * 1e3:.0f} ms undecorated")


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0)
    floats, below = random.random, random.integers
    yield _row(shuffle, floats(SIZE), below(2**30, size=SIZE))
    yield _row(insertion_sort, floats(500))
    yield _row(count_by_hashing, below(10**6, size=SIZE // 2), *np.full((2, SIZE), -1))
    yield _row(breadth_first, below(SIZE, size=(SIZE, 3)), np.full(SIZE, -1), np.zeros(SIZE, int))
    yield _row(ising, random.choice([-1, 1], (99, 99)), *below(99, size=(2, SIZE)), floats(SIZE))
    yield _row(tridiagonal_solve, floats(SIZE), floats(SIZE) + 3, floats(SIZE), floats(SIZE))
