"""Compares the catalogue's functions on bounded arrays with eager mode.

    python -m tests.shapes.sweep [--seed 0] [--one-way] [NAME ...]

Each function is compiled once for rows that a mask picks and once for a prefix, and then run on 0,
1, some and all rows. The other rows are NaN. Values, errors and gradients must be eager's.
"""

import argparse
import functools
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import dy2st
from dy2st.ir.passes.padding import tiers
from tests.modes import assert_same, outcome
from tests.shapes.catalogue import FUNCTIONS, REFUSED

ROWS = 7


def loss_of(results):
    total = jnp.zeros(())
    for x in jax.tree.leaves(results):
        if jnp.issubdtype(x.dtype, jnp.floating):
            total += jnp.sin(x + 0.3).sum()
    return total


def with_gradient(function, x, *picks):
    """The results, and the gradient of a loss of them. For an error, its type and text."""

    def run(x):
        (_, results), gradient = jax.value_and_grad(function, has_aux=True)(x, *picks)
        return [*jax.tree.leaves(results), gradient]

    return outcome(run, x)


def check(name, by_mask, seed=0):
    function, draw = FUNCTIONS[name], np.random.default_rng(seed)

    def on_rows(rows):
        results = function(rows)
        return loss_of(results), results

    def picking(x, mask):
        return on_rows(x[mask] if by_mask else x[: mask.sum()])

    static = dy2st.to_static(picking, full_graph=True)
    for count in (4, 0, 1, ROWS):
        x, mask = draw.normal(size=(ROWS, 4)).astype(np.float32), np.arange(ROWS) < count
        mask = draw.permutation(mask) if by_mask else mask
        got = with_gradient(static, jnp.where(mask[:, None], x, np.nan), jnp.asarray(mask))
        want = _reference(on_rows, jnp.asarray(x[mask]))
        if isinstance(want, list):
            gradient = np.zeros_like(x)
            gradient[mask] = want[-1]
            want[-1] = jnp.asarray(gradient)
        assert_same(want, got, f"{name} on {count} rows", rtol=2e-3, atol=2e-4)
    assert static.trace_count == 1


def check_in_tiers(name, seed=0):
    """On a slice inside a branch, with small rooms for the short ones."""
    function, draw = FUNCTIONS[name], np.random.default_rng(seed)

    def on_rows(rows):
        loss = loss_of(function(rows))
        return loss, loss

    def picking(x, start, stop):
        return on_rows(x[start:stop]) if start >= 0 else (jnp.zeros(()),) * 2

    static = dy2st.to_static(picking, full_graph=True)
    for start, stop in ((1, 2), (3, 7), (6, 7), (2, 2), (0, ROWS)):
        x = np.full((ROWS, 4), np.nan, np.float32)
        x[start:stop] = draw.normal(size=(stop - start, 4))
        with mock.patch.multiple(tiers, ROOMS=(4, 5), LEAST_SAVING=1):
            got = with_gradient(static, jnp.asarray(x), jnp.array(start), jnp.array(stop))
        want = _reference(on_rows, jnp.asarray(x[start:stop]))
        if isinstance(want, list):
            want[-1] = jnp.zeros_like(x).at[start:stop].set(want[-1])
        assert_same(want, got, f"{name} on rows {start} to {stop}", rtol=2e-3, atol=2e-4)


def _reference(function, rows):
    """Under `jit` where that works, which is many times faster than one operation at a time."""
    try:
        (_, results), gradient = jax.jit(jax.value_and_grad(function, has_aux=True))(rows)
    except Exception:
        return with_gradient(function, rows)
    return [*jax.tree.leaves(results), gradient]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only the functions whose name holds one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-way", action="store_true", help="by mask or by prefix, not both")
    parser.add_argument("--tiers", action="store_true", help="on short slices instead")
    options = parser.parse_args()
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.simplefilter("ignore")
    names = [n for n in FUNCTIONS if not options.names or any(part in n for part in options.names)]
    refused, wrong = set(), set()
    for number, name in enumerate(names):
        ways = [(number + options.seed) % 2 == 0] if options.one_way else (True, False)
        checks = [functools.partial(check, name, by_mask) for by_mask in ways]
        for run in [functools.partial(check_in_tiers, name)] if options.tiers else checks:
            try:
                run(options.seed)
            except Exception as error:
                is_refusal = isinstance(error, dy2st.ConversionError)
                (refused if is_refusal and name in REFUSED else wrong).add(name)
                if name in wrong:
                    print(
                        f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:400]}",
                        flush=True,
                    )
        if number % 20 == 19:
            jax.clear_caches()
    matching = len(names) - len(refused | wrong)
    print(
        f"{matching} of {len(names)} match; {len(refused)} are refused as listed; {len(wrong)} fail"
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
