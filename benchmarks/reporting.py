"""What a progress bar, or a print now and then, adds to a compiled loop."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from tqdm import tqdm

import dy2st
from benchmarks.timing import Row, in_pairs

_PAIRS = 60


def quiet(weights: Any, x: Any, trips: int) -> Any:
    for _ in range(trips):
        x = jnp.tanh(x @ weights) + 0.1
    return x


def with_a_bar(weights: Any, x: Any, trips: int) -> Any:
    for _ in tqdm(range(trips)):
        x = jnp.tanh(x @ weights) + 0.1
    return x


def with_prints(weights: Any, x: Any, trips: int) -> Any:
    for trip in range(trips):
        x = jnp.tanh(x @ weights) + 0.1
        if trip % (trips // 4) == 0:
            print(trip)
    return x


def _row(name: str, function: Callable[..., Any], shape: tuple[int, ...], trips: int) -> Row:
    args = jnp.eye(shape[-1]), jnp.ones(shape), trips
    ours, plain = (dy2st.to_static(f, full_graph=True) for f in (function, quiet))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ratio, _, alone = in_pairs(lambda: ours(*args), lambda: plain(*args), _PAIRS)
    measure = f"{name}, {trips} trips on shape {shape}"
    return Row(measure, "the loop alone", ratio, 1.05, f"{alone * 1e3:.0f} ms alone")


def rows() -> Iterator[Row]:
    for shape, trips in ((64,), 500_000), ((64, 64), 10_000), ((256, 256), 400):
        yield _row("tqdm", with_a_bar, shape, trips)
    yield _row("Four prints", with_prints, (64,), 500_000)
