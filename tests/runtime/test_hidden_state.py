"""Effects and state that belong to a library, and that no object of the user's shows."""

import contextlib
import decimal
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import dy2st
from tests.modes import check_agrees, compiles, each, falls_back, outcome, primitives


@compiles
def test_callbacks_do_not_follow_an_exception(static):
    seen = []

    def note(x):
        jax.debug.callback(lambda value: seen.append(float(value)), x, ordered=True)

    @static
    def f(x):
        try:
            if x > 5:
                raise KeyError
            note(x)
        except KeyError:
            note(-x)
        assert x > 0
        if x < 3:
            jax.jit(note)(x * 10)
        rows = []
        for step in range(16):
            note(x + step)
            assert x + step < 20
            rows.append(x + step)
        return jnp.stack(rows)

    results = each(f, 1.0, 9.0, -1.0)
    jax.effects_barrier()
    return [result[:2] for result in results], seen


@compiles
def test_a_check_after_the_users_own_is_not_reached(static):
    @static
    def f(x):
        if x < 0:
            raise ValueError("negative")
        return jnp.sqrt(eqx.error_if(x, x < 0, "unreachable"))

    return each(f, 4.0, -4.0), jax.grad(f)(jnp.array(4.0))


def test_a_lax_loop_does_not_run_on_a_value_that_was_rejected():
    @dy2st.to_static(full_graph=True)
    def f(x):
        if x <= 0:
            raise ValueError("not positive")
        return jax.lax.while_loop(lambda x: x < 9, lambda x: x * 2, x)

    assert "cond" in primitives(f, jnp.array(1.0))  # First, as the call would hang without it.
    assert each(f, 1.0, 0.0) == [16, ("raised", "ValueError", "not positive")]


@compiles
def test_mutable_arrays(static):
    total = jax.new_ref(jnp.zeros(2))

    @static
    def f(x):
        while total[0] < x:
            total[0] += 2
        if x > 5:
            raise ValueError("too large")
        total[1] += 1
        return total[...]

    return each(f, 1.0, 9.0, 2.0), total[...]


@falls_back
def test_a_cache_that_only_some_paths_fill(static):
    @static
    def f(x):
        calls = []

        @functools.cache
        def ticket(name):
            calls.append(name)
            return len(calls)

        if x > 0:
            x = x + ticket("a")
        return x + ticket("b")

    return each(f, 1, -1)


@compiles
def test_a_long_loop_that_changes_a_librarys_object_is_unrolled(static):
    @static
    def f(x):
        log, solver = [], scipy.integrate.RK45(np.multiply, 0, [1.0], 9, max_step=0.1)
        with contextlib.ExitStack() as stack:
            for _ in range(17):
                stack.callback(log.append, "closed")
                x = x + 1
        for _ in range(17):
            solver.step()
            x = x + solver.t
        return x, log

    return each(f, 0.0)


def test_the_callers_decimal_context():
    def scenario(static):
        f = static(lambda x: x + float(decimal.Decimal(1) / 3))
        before = each(f, 0.0)
        with decimal.localcontext(prec=1):
            return before, each(f, 0.0)

    check_agrees(scenario)


@falls_back
def test_print_options(static):
    @static
    def f(x):
        with np.printoptions(precision=2):
            print(x)
            return str(x)

    return each(f, [1 / 3])


@falls_back
def test_floating_point_errors_that_raise(static):
    @static
    def f(x):
        with np.errstate(divide="raise"):
            return 1 / x

    return outcome(f, np.zeros(2, np.float32))
