"""A list that arrays grow or reorder holds copies, which must not reach code that may write."""

import numpy as np

from tests.modes import Box, falls_back

INPUTS = np.array([5.0, -2.0, 3.0]), np.array([-1.0, 4.0, 2.0])


@falls_back
def test_a_write_to_a_filtered_object(static):
    @static
    def f(x):
        swarm = [Box(speed=v) for v in x]
        too_fast = [p for p in swarm if p.speed > 1]
        for p in too_fast:
            p.speed = 0.0
        return [float(p.speed) for p in swarm]

    return [f(x) for x in INPUTS]


@falls_back
def test_a_write_to_a_sorted_row(static):
    @static
    def f(x):
        rows = [[v, 0] for v in x]
        ranked = sorted(rows)
        for rank, row in enumerate(ranked):
            row[1] = rank
        return rows

    return [f(x) for x in INPUTS]


@falls_back
def test_a_write_to_an_array_that_was_appended(static):
    @static
    def f(x, w):
        seen = []
        for v in x:
            if v > 0:
                seen.append(w)
        w += 1
        return sum(a.sum() for a in seen)

    return [f(x, np.zeros(2)) for x in INPUTS]


@falls_back
def test_a_write_to_the_least_item(static):
    @static
    def f(x):
        rows = [{"key": v * 2 + 1, "mark": 0} for v in x]
        least = sorted(rows, key=lambda row: row["key"])[0]
        least["mark"] = 1
        return rows

    return [f(x) for x in INPUTS]
