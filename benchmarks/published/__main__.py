"""Runs each job eagerly and decorated, and prints how it compiled and its time against eager.

It exits with 1 if any job gives another answer.
"""

import argparse
import statistics
import sys
import warnings
from pathlib import Path

from benchmarks.published import JOBS, measure


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--chart", type=Path, help="where to draw the results")
    options = parser.parse_args()
    names = options.jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {min(unknown)!r}")
    warnings.simplefilter("ignore")
    print("| Job | Compiles | Agrees | First call, s | Warm, in turns | In a row |")
    print("|---|---|---|--:|--:|--:|")
    results = {}
    for name in names:
        result = results[name] = measure(JOBS[name])
        cells = (
            name,
            "whole" if result.is_whole else "in part",
            "yes" if result.agrees else "**no**",
        )
        times = f"{result.first_seconds:.1f} | {result.in_turns:.3f} | {result.in_a_row:.3f}"
        print(f"| {' | '.join(cells)} | {times} |", flush=True)
    whole = [(r.in_turns, r.in_a_row) for r in results.values() if r.is_whole and r.agrees]
    wrong = sum(not result.agrees for result in results.values())
    print(f"\n{len(whole)} of {len(names)} compile whole and agree. {wrong} disagree.")
    if whole:
        in_turns, in_a_row = map(statistics.geometric_mean, zip(*whole, strict=True))
        print(f"The former take {in_turns:.3f} of eager's time in turns, {in_a_row:.3f} in a row.")
    if options.chart:
        from benchmarks import chart  # Importing matplotlib earlier would disturb the timings.

        chart.draw({name: (r.is_whole, r.in_turns) for name, r in results.items()}, options.chart)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
