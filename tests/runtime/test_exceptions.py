"""PYTEST_DONT_REWRITE, as pytest would add its own text to the eager assertion messages."""

import contextlib
import traceback

import jax
import jax.numpy as jnp
import pytest

import dy2st
from tests.modes import Box, compiles, each, falls_back


class TooLarge(ValueError):
    def __init__(self, value, limit):
        super().__init__(f"{value:.1f} is over {limit}")
        self.value, self.limit = value, limit


def check(x, limit=5):
    if x > limit:
        raise TooLarge(x, limit)
    return x


@compiles
def test_own_exception_with_fields_and_cause(static):
    @static
    def f(x):
        try:
            return check(x)
        except TooLarge as error:
            raise KeyError(int(x), "wrapped") from error

    try:
        f(jnp.array(7.5))
    except KeyError as error:
        cause = error.__cause__
        return f(jnp.array(1.0)), error.args, str(cause), cause.value, cause.limit


@compiles
def test_handlers_else_and_finally_see_the_state_of_their_path(static):
    log = Box(calls=0, failures=jnp.array(0), last=jnp.array(0.0))

    @static
    def f(x):
        stage = 0
        try:
            log.calls += 1
            stage = 1
            y = check(x) * 2
            stage = 2
            assert y > 0, "not positive"
            if y > 8:
                return "early", y
        except TooLarge as error:
            print("too large at", stage, error)
            log.failures += 1
            y = error.value
        else:
            print("fine")
        finally:
            print("finally at", stage)
            log.last = x
        return "late", y

    return each(f, 1.0, 7.0, -1.0, 4.5), log, type(log.calls).__name__


@compiles
def test_try_inside_a_staged_loop(static):
    @static
    def f(x):
        skipped = 0
        while x < 12:
            try:
                x = x + 1
                check(x % 4, 2)
                if x > 9:
                    break
            except ValueError:
                skipped += 1
                continue
            finally:
                x = x + 0.5
            print(float(x))
        return x, skipped

    return each(f, 0.0, 8.5, 20.0)


@compiles
def test_a_raise_stops_loops_writes_and_prints(static):
    box = Box(total=jnp.array(0))

    @static
    def f(xs):
        for x in xs:
            box.total += x
            print(int(x))
            if x < 0:
                raise RuntimeError("negative: %d" % x)
        while box.total != 100:
            box.total += 1
        return box.total

    seen = each(f, [1] * 20), box.total
    return seen, each(f, [5] * 10 + [-1] + [1] * 9), box.total


@compiles
def test_class_context_manager_on_every_path(static):
    class Scope:
        def __init__(self):
            self.depth, self.errors = 0, jnp.array(0)

        def __enter__(self):
            self.depth += 1
            return self

        def __exit__(self, kind, error, _):
            self.depth -= 1
            self.errors += kind is not None
            return kind is TooLarge

    scope = Scope()

    @static
    def f(x):
        with scope as s:
            if x < 0:
                return -x * s.depth
            assert x != 3
            x = check(x) + 100
        return x

    return each(f, -2.0, 3.0, 1.0, 9.0), vars(scope)


@compiles
def test_generator_context_manager_on_every_path(static):
    box = Box(open=0, closed=jnp.array(0))

    @contextlib.contextmanager
    def scope(name):
        print("enter", name)
        box.open += 1
        try:
            yield box.open * 2
        except TooLarge:
            print("swallowed")
        finally:
            box.closed += 1
            print("leave", name)

    @static
    def f(x):
        with scope("a") as gain, jax.named_scope("inner"), contextlib.suppress(AssertionError):
            if x < 0:
                return x * gain
            assert x != 3
            if x == 4:
                raise KeyError("four")
            x = check(x) + 100
        return x

    return each(f, -2.0, 3.0, 4.0, 1.0, 9.0), box


@compiles
def test_errors_of_arrays_count_only_on_their_path(static):
    @static
    def f(x, k):
        if k == 1:
            return x @ jnp.ones(5)
        if k == 2:
            return x.missing
        if k == 3:
            return {}["key"] + undefined
        if k == 4:
            return x + "text"
        return x.sum()

    return each(f, *[([1.0, 2.0], k) for k in range(5)])


@compiles
def test_unbound_on_the_path_taken(static):
    @static
    def f(x):
        if x > 0:
            y = x
        if x > 5:
            del y
        return y

    return each(f, 1.0, -1.0, 6.0)


@compiles
def test_exception_under_grad_inside(static):
    box = Box(steps=jnp.array(0))

    @static
    def f(x):
        box.steps += 1
        gradient = jax.grad(lambda v: check(jax.lax.stop_gradient(v) ** 2) * v)(x)
        box.steps += 10
        return gradient

    return each(f, 1.0, 3.0), box


@compiles
def test_caught_exception_puts_no_nan_into_gradients(static):
    def positive(x):
        if x <= 0:
            raise ValueError

    @static
    def f(x):
        try:
            positive(x)
            return jnp.sqrt(x)
        except ValueError:
            return jnp.sqrt(1 - x)

    return each(jax.grad(f), 4.0, -3.0)


@pytest.mark.parametrize("full_graph", [False, True])
def test_traceback_has_the_users_lines(full_graph):
    @dy2st.to_static(full_graph=full_graph)
    def f(x):
        while x < 100:
            x = check(x) * 2
        return x

    with pytest.raises(TooLarge, match="8.0 is over 5") as caught:
        f(jnp.array(1.0))
    lines = [frame.line for frame in traceback.extract_tb(caught.tb)]
    assert lines[-2:] == ["x = check(x) * 2", "raise TooLarge(x, limit)"]
    assert "line" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_exception_keeps_its_text_under_a_callers_transformation(transform):
    f = transform(dy2st.to_static(lambda x: check(x.sum()) * 2))
    f(jnp.ones(2)).block_until_ready()
    with pytest.raises(Exception, match=r"\d.0 is over 5"):
        f(jnp.array([1.0, 8.0])).block_until_ready()
    assert dy2st.to_static(lambda x: print(end="") or x + 1)(jnp.array(1)) == 2


def test_exception_under_vmap_inside_keeps_its_type():
    f = dy2st.to_static(lambda xs: jax.vmap(check)(xs), full_graph=True)
    assert f(jnp.ones(3)).sum() == 3
    with pytest.raises(TooLarge, match="8.0 is over 5"):
        f(jnp.array([1.0, 8.0, 9.0]))


@falls_back
def test_a_manager_that_an_array_chose(static):
    @contextlib.contextmanager
    def marking(box):
        box.marks += 1
        yield

    @static
    def f(n, a, b):
        for _ in range(n):
            with marking(a):
                a, b = b, a

    boxes = Box(marks=0), Box(marks=0)
    return f(jnp.array(3), *boxes), boxes


@falls_back
def test_except_star_catches_what_an_array_decides(static):
    @static
    def f(x):
        y = -1
        try:
            y = 1 / int(x)
        except* ZeroDivisionError:
            pass
        return y

    return each(f, 0, 2)


@falls_back
def test_a_generators_handler_after_its_last_yield(static):
    def inverses(x):
        yield 1
        try:
            1 / int(x)
        except ZeroDivisionError:
            return

    return each(static(lambda x: list(inverses(x))), 0, 2)
