"""Timing functions against each other, and the rows of the table."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

_ROUNDS = 40
_ROUND_SECONDS = 0.01


@dataclass
class Row:
    measure: str
    baseline: str
    value: float
    limit: float | None
    detail: str = ""

    @property
    def holds(self) -> bool:
        return self.limit is None or self.value <= self.limit


def seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def fastest(*functions: Callable[[], Any], repeats: int = 1) -> list[float]:
    """Each function's best time, over short turns taken in rotation so that noise hits all."""
    best = [math.inf] * len(functions)
    for _ in range(_ROUNDS):
        for index, function in enumerate(functions):
            deadline = time.perf_counter() + _ROUND_SECONDS
            while True:
                best[index] = min(best[index], seconds(function, repeats))
                if time.perf_counter() > deadline:
                    break
    return best


def in_pairs(ours: Callable[[], Any], theirs: Callable[[], Any], pairs: int) -> list[float]:
    """The median ratio and the two median times, for calls too long to have a steady best time."""
    times = [(seconds(ours), seconds(theirs)) for _ in range(pairs + 2)][2:]
    columns = [first / second for first, second in times], *zip(*times, strict=True)
    return [statistics.median(column) for column in columns]


def cold(prepare: Callable[[], Callable[[], Any]], samples: int = 3) -> float:
    """The best first-call time of a function that `prepare` makes anew for each sample."""

    def sample() -> float:
        function = prepare()
        jax.clear_caches()
        gc.collect()  # Else this sample would pay for the garbage of earlier ones.
        return seconds(function)

    return min(sample() for _ in range(samples))


def micros(*times: float) -> str:
    return " / ".join(f"{time * 1e6:.1f}" for time in times) + " µs"
