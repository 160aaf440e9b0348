"""What a library checks or tells of a value in eager mode, it does not skip for a tracer."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import pytest

import dy2st
from tests.modes import check_compiles, compiles, each

SOURCE = """
import sys, warnings
import jax, numpy

def is_concrete(x):
    return not isinstance(x, jax.core.Tracer)

def log(x):
    sys._getframe()  # So that it cannot be rewritten.
    is_valid = x > 0
    if is_concrete(is_valid):
        if not numpy.all(is_valid):
            raise ValueError("not positive")
    return jax.numpy.log(x)

def root(x):
    if not isinstance(x, jax.core.Tracer) and x < 0:
        text = "negative"
        warnings.warn(text)
    return abs(x) ** 0.5

def clipped(x):
    sys._getframe()
    if is_concrete(x) and x < 0:
        warnings.warn("clipped")
        x = x * 0
    return x + 1

def clipped_first(x):
    sys._getframe()
    if is_concrete(x) and x < 0:
        x = x * 0
        warnings.warn("clipped")
    return x + 1

def whole(x):
    if is_concrete(x) and not numpy.asarray(x).item().is_integer():
        raise ValueError("not whole")
    return x

def sign(x):
    return "traced" if isinstance(x, jax.core.Tracer) else "plus" if x > 0 else "minus"
"""


def test_a_call_that_fails_a_check_gets_the_packages_error(install):
    package = install(SOURCE)

    @dy2st.to_static
    def f(x):
        try:
            return package.log(x)
        except ValueError as error:
            return str(error)

    assert f(jnp.array(1.0)) == 0 and jax.grad(f)(jnp.array(2.0)) == 0.5
    with pytest.warns(dy2st.FallbackWarning, match="reject a value"):
        assert f(jnp.array(-1.0)) == "not positive"
    assert "isinstance" not in vars(package)


@pytest.mark.filterwarnings("ignore:clipped")
@pytest.mark.parametrize("name", ["clipped", "clipped_first"])
def test_a_warning_that_comes_with_a_correction_is_not_left_out(install, name):
    clipped = getattr(install(SOURCE), name)
    f = dy2st.to_static(lambda x: clipped(x))
    assert f(jnp.array(2.0)) == 3
    with pytest.warns(dy2st.FallbackWarning):
        assert f(jnp.array(-2.0)) == 1


def test_no_check_is_made_where_eager_mode_has_tracers(install):
    def scenario(static):
        log = install(SOURCE).log
        x = jnp.array([-1.0, 1.0])
        return static(lambda x: jax.vmap(lambda x: log(x))(x))(x), jax.jit(static(log))(x)

    check_compiles(scenario)


@pytest.mark.parametrize("name, note", [("root", "may warn"), ("whole", "may skip a check")])
def test_a_check_that_is_left_out_is_explained(install, name, note):
    function = getattr(install(SOURCE), name)
    f = dy2st.to_static(lambda x: function(x), full_graph=True)
    assert f(jnp.array(1.0)) == 1
    assert note in f.explain()


def test_a_package_does_not_tell_of_tracers(install):
    def scenario(static):
        sign = install(SOURCE).sign
        return each(static(lambda x: sign(x)), 1.0, -1.0)

    check_compiles(scenario)


class Result(eqxi.Enumeration):
    good = "it is fine"
    bad = "it failed"


@compiles
def test_the_message_of_an_equinox_enumeration(static):
    return each(static(lambda x: Result[Result.where(x > 0, Result.good, Result.bad)]), 1.0, -1.0)


@compiles
def test_error_if_raises_though_its_result_is_unused_and_can_be_caught(static):
    def f(x):
        try:
            eqx.error_if(x, x < 0, "negative")
            return Result.where(x > 5, Result.good, Result.bad).error_if(x, x > 1)
        except eqx.EquinoxRuntimeError as error:
            return str(error)

    result, *texts = each(static(f), 1.0, -1.0, 2.0)
    return result, [text.rpartition("EquinoxRuntimeError")[2] for text in texts]


def test_an_error_whose_message_is_missing_is_still_raised():
    f = dy2st.to_static(lambda x, i: eqx.branched_error_if(x, x < 0, i, ["first", "second"]))
    assert f(jnp.array(1.0), jnp.array(2)) == 1
    with pytest.warns(dy2st.FallbackWarning), pytest.raises(Exception, match="out of range"):
        f(jnp.array(-1.0), jnp.array(2))


def test_an_error_from_inside_a_jitted_library_call_keeps_its_type():
    checked = eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"))

    def f(x):
        try:
            return checked(x)
        except eqx.EquinoxRuntimeError:
            return -x

    with pytest.warns(dy2st.FallbackWarning):
        assert dy2st.to_static(f)(jnp.array(-1.0)) == 1
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        dy2st.to_static(lambda x: checked(x), full_graph=True)(jnp.array(-1.0))
    # On a GPU, `effects_barrier` raises the error again until another callback has run.
    jax.jit(lambda: jax.debug.callback(lambda: None))()
