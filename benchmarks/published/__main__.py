"""Runs each job eagerly and decorated, and prints how it compiled and its time against eager.

The packages are in the extra `published`. It exits with 1 if any job gives another answer.
"""

import argparse
import functools
import random
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import dy2st
from benchmarks.published import known, unseen
from benchmarks.timing import seconds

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


def measure(job: Job) -> tuple[bool, bool, float, float]:
    """Whether it compiles whole and agrees, its first call's seconds, and its warm time's ratio."""
    eager, want, _ = started(job, lambda function: function)
    try:
        static, got, first = started(job, functools.partial(dy2st.to_static, full_graph=True))
        is_whole = True
    except dy2st.ConversionError:
        static, got, first = started(job, dy2st.to_static)
        is_whole = False
    ratio = statistics.median(seconds(static) / seconds(eager) for _ in range(_TIMED_CALLS))
    return is_whole, len(want) == len(got) and all(map(agree, want, got)), first, ratio


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--chart", type=Path, help="where to draw the results")
    options = parser.parse_args()
    names = options.jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {min(unknown)!r}")
    warnings.simplefilter("ignore")
    print(
        "| Job | Compiles | Agrees | First call, s | Warm, against eager |\n|---|---|---|--:|--:|"
    )
    whole, wrong, results = [], 0, {}
    for name in names:
        is_whole, is_same, first, ratio = measure(JOBS[name])
        whole += [ratio] * (is_whole and is_same)
        wrong += not is_same
        results[name] = is_whole, ratio
        cells = name, "whole" if is_whole else "in part", "yes" if is_same else "**no**"
        print(f"| {' | '.join(cells)} | {first:.1f} | {ratio:.3f} |", flush=True)
    mean = f", in {statistics.geometric_mean(whole):.3f} of eager's time" if whole else ""
    print(f"\n{len(whole)} of {len(names)} compile whole and agree{mean}. {wrong} disagree.")
    if options.chart:
        from benchmarks import chart  # Importing matplotlib earlier would disturb the timings.

        chart.draw(results, options.chart)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
