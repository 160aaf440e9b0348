"""NumPy loops that read small parts of large arrays, against the undecorated function."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dy2st
from benchmarks.timing import Row, in_pairs

ROWS, _PAIRS = 3000, 15


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        span = slice(starts[row], starts[row + 1])
        y[row] = values[span] @ x[columns[span]]
    return y


def sparse_degrees(starts, columns):
    degrees = np.zeros(len(starts) - 1, int)
    for row in range(len(degrees)):
        for column in columns[starts[row] : starts[row + 1]]:
            degrees[column] += 1
    return degrees


def box_blur(image):
    result = np.zeros_like(image)
    for i in range(len(image)):
        for j in range(image.shape[1]):
            result[i, j] = image[max(i - 2, 0) : i + 3, max(j - 2, 0) : j + 3].mean()
    return result


def binary_search(table, wanted):
    places = np.zeros(len(wanted), int)
    for k, value in enumerate(wanted):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if table[middle] < value else (low, middle)
        places[k] = low
    return places


def against_undecorated(function: Callable[..., Any], *args: Any) -> Row:
    static = dy2st.to_static(function, full_graph=True)
    np.testing.assert_allclose(static(*args), function(*args), rtol=1e-9, strict=True)
    ratio, _, eager = in_pairs(lambda: static(*args), lambda: function(*args), _PAIRS)
    return Row(function.__name__, "undecorated", ratio, 1, f"{eager * 1e3:.1f} ms undecorated")


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0)
    starts = np.cumsum([0, *random.integers(1, 12, ROWS)])
    columns = random.integers(ROWS, size=starts[-1])
    yield against_undecorated(
        sparse_product, starts, columns, random.random(starts[-1]), random.random(ROWS)
    )
    yield against_undecorated(sparse_degrees, starts, columns)
    yield against_undecorated(box_blur, random.random((96, 96)))
    yield against_undecorated(binary_search, np.sort(random.random(12_500_000)), random.random(200))
