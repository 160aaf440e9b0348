"""Jobs for published NumPy libraries, whose code is decorated unchanged.

The packages are in the extra `published`.
"""

import functools
import random
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import dy2st
from benchmarks.published import known, unseen
from benchmarks.timing import Row, seconds

_COMPARED_CALLS, _TIMED_CALLS = 8, 15
Job = Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]
JOBS: dict[str, Job] = {
    name.removeprefix("job_"): job
    for module in (known, unseen)
    for name, job in vars(module).items()
    if name.startswith("job_")
}


def started(job: Job, decorate: Callable[..., Any]) -> tuple[Callable[[], Any], list[Any], float]:
    """The call, its first results, and the first one's seconds. State carries over between them."""
    random.seed(0)
    np.random.seed(0)
    function, args = job()
    call, results = functools.partial(decorate(function), *args), []

    def record() -> None:
        results.extend(np.array(leaf) for leaf in jax.tree.leaves(call()))

    times = [seconds(record) for _ in range(_COMPARED_CALLS)]
    return call, results, times[0]


def agree(want: np.ndarray, got: np.ndarray) -> bool:
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    if want.dtype.kind not in "fc":
        return np.array_equal(want, got)
    tolerance = np.finfo(want.dtype).eps ** 0.5
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, tolerance, tolerance * scale, equal_nan=True)


class Result(NamedTuple):
    is_whole: bool
    agrees: bool
    first_seconds: float
    in_turns: float
    """The median ratio of single calls, each of which finds the processor's caches cold."""
    in_a_row: float
    """The ratio of the median times, where each form is called again and again."""


def measure(job: Job, tries_whole: bool = True) -> Result:
    eager, want, _ = started(job, lambda function: function)
    try:
        decorate = functools.partial(dy2st.to_static, full_graph=tries_whole)
        static, got, first = started(job, decorate)
    except dy2st.ConversionError:
        return measure(job, tries_whole=False)
    agrees = len(want) == len(got) and all(map(agree, want, got))
    in_turns = statistics.median(seconds(static) / seconds(eager) for _ in range(_TIMED_CALLS))
    ours, theirs = (
        statistics.median(seconds(call) for _ in range(_TIMED_CALLS)) for call in (static, eager)
    )
    return Result(tries_whole, agrees, first, in_turns, ours / theirs)


def rows() -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore", category=dy2st.FallbackWarning):
        whole = [result for result in map(measure, JOBS.values()) if result.is_whole]
        defaults = {name: measure(job, tries_whole=False) for name, job in JOBS.items()}
    assert all(result.agrees for result in (*whole, *defaults.values()))
    mean = statistics.geometric_mean(result.in_turns for result in whole)
    detail = f"{len(whole)} of {len(JOBS)} jobs"
    yield Row(
        "Published jobs that compile whole, geometric mean", "undecorated", mean, 0.05, detail
    )
    name = max(defaults, key=lambda name: defaults[name].in_turns)
    worst = defaults[name].in_turns
    yield Row("Published jobs, default options, worst", "undecorated", worst, 1.2, name)
