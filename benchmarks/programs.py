"""Whole programs against their hand-written `lax` versions."""

import functools
import importlib
import pkgutil
import statistics
from types import ModuleType
from typing import Any

import jax
import numpy as np

import dy2st
from benchmarks import workloads
from benchmarks.timing import Row, cold, fastest, seconds

NAMES = [module.name for module in pkgutil.iter_modules(workloads.__path__)]


def load(name: str) -> ModuleType:
    """Reloaded, so that nothing about its functions is cached."""
    return importlib.reload(importlib.import_module(f"benchmarks.workloads.{name}"))


def measure(name: str) -> dict[str, float]:
    args = load(name).inputs()
    eager = functools.partial(load(name).eager, *args)
    eager()

    def by_hand() -> Any:
        return functools.partial(jax.jit(load(name).by_hand), *args)

    def static() -> Any:
        return functools.partial(dy2st.to_static(load(name).eager, full_graph=True), *args)

    times = {"eager": seconds(eager), "by_hand_first": cold(by_hand), "dy2st_first": cold(static)}
    agree = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, err_msg=name)
    # A GPU's default products have 10 bits for some shapes and 23 for others.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        expected = eager()
        for make in (by_hand, static):
            jax.tree.map(agree, make()(), expected)
    times["by_hand"], times["dy2st"] = fastest(by_hand(), static())
    return times


def rows(results: dict[str, dict[str, float]]) -> list[Row]:
    warm = {name: t["dy2st"] / t["by_hand"] for name, t in results.items()}
    first = {name: t["dy2st_first"] / t["by_hand_first"] for name, t in results.items()}
    baseline, slowest = "hand-written lax", functools.partial(max, results)
    return [
        Row("Warm time, geometric mean", baseline, statistics.geometric_mean(warm.values()), 0.9),
        Row("Warm time, worst", baseline, max(warm.values()), 1.2, slowest(key=warm.get)),
        Row("First call, worst", baseline, max(first.values()), 2, slowest(key=first.get)),
    ]
