import numpy as np
import pytest

import dy2st
from tests.modes import check_compiles, primitives


@pytest.mark.parametrize("trips", [40, 41])
def test_double_buffers_are_rolled_two_trips_at_a_time(trips):
    def f(u):
        v = np.zeros_like(u)
        for step in range(trips):
            v[1:-1] = (u[2:] + u[:-2]) * 0.5 + step
            u, v = v, u
            if u[1] > 50:
                continue
            u[0] += 1
        return u, v, step

    def scenario(static):
        u = np.arange(5.0)
        last, *rest = static(f)(u)
        return last, rest, last is u, u

    check_compiles(scenario)
    assert primitives(dy2st.to_static(f), np.arange(5.0)).count("mul") < 10


def test_the_rows_that_a_loop_appended_are_joined_whole():
    def f(x):
        state, path, sums = np.ones(2), [np.zeros(2, int)], []
        for value in x:
            state = state * 0.5 + value
            path.append(state)
            sums.append(state.sum())
        path[3][0] = -1
        return np.array(path), np.stack(path, 1), np.concatenate(path), np.mean(sums), path[7]

    x = np.arange(200.0)
    check_compiles(lambda static: static(f)(x))
    assert len(primitives(dy2st.to_static(f), x)) < 100
