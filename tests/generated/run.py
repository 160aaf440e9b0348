"""Compares eager with static on many generated programs.

    python -m tests.generated.run --programs 5000 --seed 0 --keep-going --shrink

Program number `i` of a run has the seed `seed + i`, so `--programs 1` with that seed repeats it.
Without its optimizations XLA stalls on a rare program, which ends the run: try it with --optimize.
"""

import argparse
import faulthandler
import gc
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from random import Random

import jax

from tests.generated.grammar import BREAKS, Program, program
from tests.generated.harness import Verdict, check
from tests.generated.reducer import reduce

_CLEAR_EVERY = 200  # JAX's caches keep compiled code for thousands of dead programs.
_HANG_SECONDS = 180


def verdicts(seeds: Iterable[int], breaks: float) -> Iterator[tuple[int, Program, Verdict]]:
    for count, seed in enumerate(seeds, 1):
        generated = program(Random(seed), breaks)
        yield seed, generated, check(generated)
        if count % _CLEAR_EVERY == 0:
            jax.clear_caches()
            gc.collect()


def _compile_quickly() -> None:
    """Cut XLA's share of the time. An unknown flag would abort, so a child tries it first."""
    jax.config.update("jax_disable_most_optimizations", True)
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false".strip()
    probe = [sys.executable, "-c", "import jax; jax.devices()"]
    environment = {**os.environ, "XLA_FLAGS": flags}
    if subprocess.run(probe, env=environment, capture_output=True).returncode == 0:
        os.environ["XLA_FLAGS"] = flags


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--breaks", type=float, default=BREAKS, help="share with graph breaks")
    parser.add_argument("--keep-going", action="store_true", help="go on after a difference")
    parser.add_argument("--shrink", action="store_true", help="reduce each program shown")
    parser.add_argument("--show-fallbacks", action="store_true", help="show those programs too")
    parser.add_argument("--optimize", action="store_true", help="let XLA optimize, which is slow")
    options = parser.parse_args()
    if not options.optimize:
        _compile_quickly()

    start, count, whole = time.monotonic(), 0, 0
    differing, causes = [], defaultdict(list)
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    seeds = range(options.seed, options.seed + options.programs)
    for seed, generated, verdict in verdicts(seeds, options.breaks):
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        count += 1
        whole += not verdict.fallbacks
        for cause in verdict.fallbacks:
            causes[cause].append(seed)
        if verdict.difference or (verdict.fallbacks and options.show_fallbacks):
            if options.shrink:
                generated = reduce(generated, verdict)
            shown = check(generated) if options.shrink else verdict
            print(
                f"# Seed {seed}: {shown.difference or shown.fallbacks}\n{generated}\n", flush=True
            )
        if verdict.difference:
            differing.append(seed)
            if not options.keep_going:
                break
        if count % 50 == 0:
            print(f"... seed {seed}: {len(differing)} differ", file=sys.stderr, flush=True)
    faulthandler.cancel_dump_traceback_later()

    print(f"{count} programs in {time.monotonic() - start:.0f} s")
    print(f"{whole / max(count, 1):.1%} compiled whole")
    for cause, seeds in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"{len(seeds):5}  {cause} Seeds: {seeds[:5]}")
    print(f"{len(differing)} differ: {differing}")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
