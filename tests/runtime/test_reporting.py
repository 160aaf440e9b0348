import dataclasses
import io
import logging
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

import dy2st
from tests.modes import Box, compiles, each, primitives

logger = logging.getLogger("tests.reporting")


@compiles
def test_a_weak_array_of_64_bits_is_printed_as_weak(static):
    with jax.enable_x64(True):
        static(lambda x, n: print([x * 2, n]))(jnp.asarray(1.1), jnp.asarray(2**40))


@compiles
def test_every_way_of_formatting(static):
    @dataclasses.dataclass
    class Point:
        x: object

    class Named:
        def __init__(self, value):
            self.value = value

        def __str__(self):
            return f"named {self.value}"

    @static
    def f(x, v):
        parts = {"x": x, "n": int(x)}
        print(x, v, [x], parts, Point(x), Named(x), repr(x), str(v) + "!", f"{x=}", f"{x!r:>40}")
        parts["x"] = 0
        print("%5.2f and %s" % (x, v), "{:.1f} {name}".format(x, name=v), "%(n)d" % parts)
        print(", ".join(f"{item:.1f}" for item in v), round(float(x) / 3, 3), v.tolist(), x.item())
        print(f"{x:{int(x) + 6}.2f}|", *v, sep=f"<{int(x)}>", end="END\n", flush=True)
        return f"x is {x:.2f}"

    return each(f, (1.5, [1.0, 2.0]), (2.25, [3.0, 4.0]))


@compiles
def test_bad_format_is_raised_where_it_is(static):
    box = Box(n=0)

    @static
    def f(v):
        box.n += 1
        print("before")
        print(f"{v:.2f}")
        box.n += 1

    return each(f, [1.0, 2.0]), box


@compiles
def test_print_to_files_and_objects(static):
    class Lines:
        def __init__(self):
            self.parts = []

        def write(self, text):
            self.parts.append(text)

    @static
    def f(x, file, lines):
        print("value", x, file=lines)
        if x > 0:
            print("positive", x, file=file)
        print("out", file=sys.stdout)

    files, lines = [io.StringIO(), io.StringIO()], Lines()
    for value, file in zip([1.0, -1.0, 2.0], [*files, files[1]], strict=True):
        f(jnp.array(value), file, lines)
    return [file.getvalue() for file in files], lines.parts


@compiles
def test_logging_and_warnings(static):
    records = []
    handler = logging.Handler()
    handler.emit = lambda r: records.append((r.levelname, r.getMessage(), r.lineno, r.funcName))

    @static
    def f(x):
        logger.info("got %s", x)
        while x > 1:
            logging.getLogger("tests.reporting").warning(f"large: {x:.1f}")
            x = x / 2
        if x < 0:
            warnings.warn(f"negative: {x}", RuntimeWarning)
        return x

    logger.addHandler(handler)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for level in (logging.WARNING, logging.INFO):
            logger.setLevel(level)
            each(f, 3.0, -1.0)
    logger.removeHandler(handler)
    return records, [(str(w.message), w.category.__name__, w.lineno, w.filename) for w in caught]


def test_a_function_without_effects_has_no_callback():
    f = dy2st.to_static(lambda x: x * 2 if x > 0 else x)
    assert not f.jaxpr(jnp.array(1.0)).effects
    assert not any("call" in name for name in primitives(f, jnp.array(1.0)))


def noisy(x):
    while x < 8:
        if x > 2:
            print("at", int(x))
        x = x * 2
    return x


@pytest.mark.parametrize(
    "transform",
    [jax.grad, jax.hessian, jax.jit, lambda f: jax.jit(jax.grad(jax.checkpoint(f)))],
)
def test_transformations_do_not_repeat_prints(transform, capsys):
    transform(dy2st.to_static(noisy))(jnp.array(1.5))
    jax.effects_barrier()
    assert capsys.readouterr().out == "at 3\nat 6\n"


def test_only_rows_that_reach_a_print_run_it(capsys):
    rows = jnp.array([1.0, 7.0, 9.0])
    for run in (jax.vmap(dy2st.to_static(noisy)), dy2st.to_static(lambda x: jax.vmap(noisy)(x))):
        run(rows)
        assert sorted(capsys.readouterr().out.splitlines()) == ["at 4", "at 7"]
