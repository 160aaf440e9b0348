"""Recursion that an array ends."""

import jax
import jax.numpy as jnp
import pytest

import dy2st
from tests.modes import Box, check_agrees, check_falls_back, compiles, each


def divisor(a, b):
    return a if b == 0 else divisor(b, a % b)


def test_tail_calls_need_no_stack():
    f = jax.vmap(dy2st.to_static(divisor, full_graph=True))
    assert f(jnp.array([84, 89, 5]), jnp.array([36, 55, 0])).tolist() == [12, 1, 5]


@compiles
def test_tail_calls_with_effects_and_a_python_counter(static):
    class Solver:
        calls = 0

        def shrink(self, x, steps=0, *, by=2):
            self.calls += 1
            if x < 1:
                return x, steps
            if steps % 8 == 0:
                print(steps)
            return self.shrink(x / by, steps + 1, by=by)

    solver = Solver()
    return each(static(solver.shrink), 1e6, 0.5, 9.0), solver.calls


@compiles
def test_two_calls_and_their_results(static):
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    return each(static(fibonacci), 12, 0, 3)


@compiles
def test_a_tree_in_arrays(static):
    def total(values, node):
        if node >= len(values):
            return 0.0, 0
        left, left_count = total(values, 2 * node + 1)
        right, right_count = total(values, 2 * node + 2)
        return float(values[node]) + 0.5 * left - right, left_count + right_count + 1

    f = static(lambda values, root: total(values, int(root)))
    return [f(jnp.arange(20.0), jnp.array(root)) for root in (0, 2, 30)]


def test_a_gradient_through_the_stack():
    def power(x, n):
        return jnp.ones(()) if n == 0 else x * power(x, n - 1)

    assert jax.grad(dy2st.to_static(power, full_graph=True))(2.0, jnp.array(7)) == 7 * 2**6


@pytest.mark.parametrize("effect", [print, None])
def test_an_effect_before_a_call_that_is_no_tail_call_falls_back(effect):
    def scenario(static):
        state = Box(visits=0)

        def count(n):
            if effect:
                effect("visit")
            else:
                state.visits += 1
            return 0 if n == 0 else 1 + count(n - 1)

        return each(static(count), 5), state

    check_falls_back(scenario)


def test_endless_recursion_is_pythons_error():
    def forever(x):
        return x if x < 0 else forever(x)

    check_agrees(lambda static: each(static(forever), -1, 1)[1][:2])
