"""Compares eager with static on many generated programs.

    python -m tests.generated.run --programs 5000 --seed 0 --jobs 2 --keep-going --shrink

Program number `i` of a run has the seed `seed + i`, so `--programs 1` with that seed repeats it.
Without its optimizations XLA stalls on a rare program, which is listed: try it with --optimize.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from random import Random

import jax

from tests.generated.grammar import BREAKS, program
from tests.generated.harness import Verdict, check
from tests.generated.reducer import reduce

_CLEAR_EVERY = 200  # JAX's caches keep compiled code for thousands of dead programs.


def _work(seeds: Iterable[int], options: argparse.Namespace, results: Connection) -> None:
    """Sends each program's verdict, and then the text to show for it."""
    if not options.optimize:
        _compile_quickly()
    for count, seed in enumerate(seeds, 1):
        generated = program(Random(seed), options.breaks)
        results.send(verdict := check(generated))
        text = ""
        if verdict.difference or (verdict.fallbacks and options.show_fallbacks):
            if options.shrink:
                verdict = check(generated := reduce(generated, verdict))
            text = f"# Seed {seed}: {verdict.difference or verdict.fallbacks}\n{generated}\n\n"
        results.send(text)
        if count == 1:
            gc.freeze()  # Each full collection would go through all of JAX again.
        if count % _CLEAR_EVERY == 0:
            jax.clear_caches()
            gc.collect()


class _Worker:
    """A process that checks these seeds. After a stall or a crash, a new one takes the rest."""

    def __init__(self, seeds: Iterable[int], options: argparse.Namespace) -> None:
        self.seeds, self.options, self.process = deque(seeds), options, None
        self.start()

    def start(self) -> None:
        self.stop()
        context = multiprocessing.get_context("spawn")
        self.results, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=([*self.seeds], self.options, sender))
        self.process.start()
        sender.close()

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.join()

    def next_verdict(self) -> Verdict | None:
        verdict = _next(self.results, self.options.seconds)
        text = _next(self.results, 10 * self.options.seconds) if verdict else None
        print(text or "", end="", flush=True)
        self.seeds.popleft()
        if text is None and self.seeds:
            self.start()
        return verdict


def verdicts(options: argparse.Namespace) -> Iterator[tuple[int, Verdict | None]]:
    """None for a program that stalls or ends its process."""
    seeds = range(options.seed, options.seed + options.programs)
    workers = [_Worker(seeds[job :: options.jobs], options) for job in range(options.jobs)]
    try:
        for seed, worker in zip(seeds, itertools.cycle(workers)):
            yield seed, worker.next_verdict()
    finally:
        for worker in workers:
            worker.stop()


def _next(results: Connection, seconds: float):
    with contextlib.suppress(EOFError):
        return results.recv() if results.poll(seconds) else None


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
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--breaks", type=float, default=BREAKS, help="share with graph breaks")
    parser.add_argument("--keep-going", action="store_true", help="go on after a difference")
    parser.add_argument("--shrink", action="store_true", help="reduce each program shown")
    parser.add_argument("--show-fallbacks", action="store_true", help="show those programs too")
    parser.add_argument("--optimize", action="store_true", help="let XLA optimize, which is slow")
    parser.add_argument("--seconds", type=float, default=180, help="a program's time limit")
    options = parser.parse_args()

    start, count, whole = time.monotonic(), 0, 0
    differing, stalled, causes = [], [], defaultdict(list)
    for seed, verdict in verdicts(options):
        count += 1
        if verdict is None:
            stalled.append(seed)
            continue
        whole += not verdict.fallbacks
        for cause in verdict.fallbacks:
            causes[cause].append(seed)
        if verdict.difference:
            differing.append(seed)
            if not options.keep_going:
                break
        if count % 50 == 0:
            print(f"... seed {seed}: {len(differing)} differ", file=sys.stderr, flush=True)

    print(f"{count} programs in {time.monotonic() - start:.0f} s")
    print(f"{whole / max(count, 1):.1%} compiled whole")
    for cause, seeds in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"{len(seeds):5}  {cause} Seeds: {seeds[:5]}")
    print(f"{len(stalled)} stalled or crashed: {stalled}")
    print(f"{len(differing)} differ: {differing}")
    return int(bool(differing or stalled))


if __name__ == "__main__":
    sys.exit(main())
