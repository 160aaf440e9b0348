"""What the peers' scripts share. It runs in their environments, so it imports only NumPy."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MAX_ITERS, TOLERANCE = 500, 1e-3  # As in workloads/conjugate_gradient.py.

_WARM_SECONDS = 0.5

Program = Callable[..., Any]


def main(
    version: str,
    notes: dict[Program, str],
    to_static: Callable[[Program], Program],
    to_tensor: Callable[[np.ndarray], Any],
) -> None:
    """Serve `script WORKLOAD FOLDER`: read inputs.npz, write outputs.npz and report.json."""
    workload, folder = sys.argv[1], Path(sys.argv[2])
    program = next(program for program in notes if program.__name__ == workload)
    report: dict[str, Any] = {}

    def record(**fields: Any) -> None:
        # Written early and atomically, so that a timeout keeps what is known.
        report.update(fields)
        (folder / "report.tmp").write_text(json.dumps(report))
        (folder / "report.tmp").replace(folder / "report.json")

    record(version=version, note=notes[program])
    arguments = _arguments(folder / "inputs.npz", to_tensor)
    static = to_static(program)
    first, _ = _timed(static, arguments)
    record(first_seconds=first)
    times: list[float] = []
    deadline = time.perf_counter() + _WARM_SECONDS
    while not times or time.perf_counter() < deadline:
        seconds, result = _timed(static, arguments)
        times.append(seconds)
    record(warm_seconds=min(times))
    np.savez(folder / "outputs.npz", *map(np.asarray, _leaves(result)))


def _arguments(path: Path, to_tensor: Callable[[np.ndarray], Any]) -> list[Any]:
    arguments: dict[str, Any] = {}
    with np.load(path) as arrays:
        for name, array in arrays.items():
            position, _, key = name.partition(".")
            if key:
                arguments.setdefault(position, {})[key] = to_tensor(array)
            else:
                arguments[position] = to_tensor(array)
    return list(arguments.values())


def _timed(static: Program, arguments: list[Any]) -> tuple[float, Any]:
    # On the CPU, all three frameworks return only once the results are ready.
    start = time.perf_counter()
    result = static(*arguments)
    return time.perf_counter() - start, result


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in _leaves(item)]
    return [tree]
