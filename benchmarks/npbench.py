"""NPBench's NumPy kernels, unchanged, against NumPy and against NPBench's JAX and Numba ports.

The kernels are read from a checkout of spcl/npbench. Each runs in a process of its own, with
64-bit types as NPBench uses them. Only the JAX ports get their inputs on the device.
"""

import copy
import importlib.util
import json
import math
import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

import dy2st
from benchmarks.timing import Row

_SIZE, _ROUNDS, _TURN_SECONDS = "S", 4, 0.15
_CALLS_TO_SETTLE = 14
"""With the default options, so many calls may be spent on timing both ways."""
_PORTS = {"JAX": ["jax"], "Numba": ["numba_n", "numba_nr"]}


@dataclass
class _Contender:
    function: Callable[..., Any]
    inputs: Callable[[], list[Any]]
    """New ones for each call, as many kernels write to theirs."""

    def run(self) -> tuple[float, Any]:
        """The seconds of one call, and all that it gave or may have changed."""
        args, start = self.inputs(), time.perf_counter()
        result = jax.block_until_ready(self.function(*args))
        return time.perf_counter() - start, (result, args)

    def turn(self) -> float:
        deadline, best = time.perf_counter() + _TURN_SECONDS, self.run()[0]
        while time.perf_counter() < deadline:
            best = min(best, self.run()[0])
        return best


@dataclass
class _Timing:
    has_arrays: bool
    """A kernel with no array argument may be folded to a constant."""
    first: float
    warm: dict[str, float]


def _load(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def _arguments(info: dict[str, Any], folder: Path) -> list[Any]:
    values = dict(info["parameters"][_SIZE])
    if init := info.get("init"):
        make = _load(folder / f"{info['module_name']}.py", init["func_name"])
        made, names = make(*(values[name] for name in init["input_args"])), init["output_args"]
        values.update(zip(names, made if names[1:] else [made], strict=True))
    return [values[name] for name in info["input_args"]]


def _check(want: Any, got: Any, label: str) -> None:
    for a, b in zip(jax.tree.leaves(want), jax.tree.leaves(got), strict=True):
        assert np.shape(a) == np.shape(b), label
        is_close = np.allclose(b, a, rtol=1e-4, atol=1e-6, equal_nan=True)
        assert is_close or np.linalg.norm(a - b) <= 1e-5 * np.linalg.norm(a), label


def _measure(description: Path) -> _Timing:
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", ".*is faster on contiguous arrays")  # Of Numba's ports.
    info = json.loads(description.read_text())["benchmark"]
    folder = description.parents[1] / "npbench" / "benchmarks" / info["relative_path"]
    args = _arguments(info, folder)

    def path_of(port: str) -> Path:
        return folder / f"{info['module_name']}_{port}.py"

    def on_the_host() -> list[Any]:
        return copy.deepcopy(args)

    def on_the_device() -> list[Any]:
        return jax.block_until_ready([jax.numpy.array(a) if np.ndim(a) else a for a in args])

    kernel = _load(path_of("numpy"), info["func_name"])
    contenders = {
        "NumPy": _Contender(kernel, on_the_host),
        "whole": _Contender(dy2st.to_static(kernel, full_graph=True), on_the_host),
        "default": _Contender(dy2st.to_static(kernel), on_the_host),
    }
    (_, want), (first, whole), (_, default) = (one.run() for one in contenders.values())
    _check([want, want], [whole, default], description.stem)
    for _ in range(_CALLS_TO_SETTLE):
        contenders["default"].run()
    for peer, ports in _PORTS.items():
        for path in [path for path in map(path_of, ports) if path.exists()][:1]:
            try:
                inputs = on_the_device if peer == "JAX" else on_the_host
                (port := _Contender(_load(path, info["func_name"]), inputs)).run()
                contenders[peer] = port
            except Exception as error:  # Some ports no longer compile. The rows count the others.
                print(f"{path.name} is left out: {type(error).__name__}", file=sys.stderr)
    warm = dict.fromkeys(contenders, math.inf)
    for _ in range(_ROUNDS):
        warm = {name: min(warm[name], one.turn()) for name, one in contenders.items()}
    return _Timing(bool(info["array_args"]), first, warm)


def _worst(measure: str, baseline: str, values: dict[str, float], limit: float | None) -> Row:
    name = max(values, key=values.__getitem__)
    return Row(f"NPBench, {measure}", baseline, values[name], limit, name)


def rows(checkout: Path) -> Iterator[Row]:
    descriptions = sorted(checkout.glob("bench_info/*.json"))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        timings = {path.stem: pool.submit(_measure, path).result() for path in descriptions}

    def ratios(ours: str, peer: str) -> dict[str, float]:
        timed = {name: t.warm for name, t in timings.items() if t.has_arrays and peer in t.warm}
        return {name: warm[ours] / warm[peer] for name, warm in timed.items()}

    for peer, limit in ("NumPy", None), ("JAX", 0.9), ("Numba", 0.9):
        if values := ratios("whole", peer):
            mean = statistics.geometric_mean(values.values())
            yield Row("NPBench, geometric mean", peer, mean, limit, f"{len(values)} kernels")
            yield _worst("worst", peer, values, None)
    yield _worst("default options, worst", "NumPy", ratios("default", "NumPy"), 1.2)
    yield _worst("slowest first call, s", "", {name: t.first for name, t in timings.items()}, 5)
