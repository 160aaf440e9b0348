"""Running a peer's script in a subprocess and checking its results against eager JAX."""

import contextlib
import functools
import importlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

PEERS = ("tensorflow", "paddle", "torch")
WORKLOADS = ("lstm", "conjugate_gradient", "collatz")

_TOLERANCE = 1e-4


def measure(peer: str, python: str, workload: str, timeout: float = 120) -> dict[str, Any]:
    """Time `workload` under `peer`, which is installed for the interpreter `python`.

    `status` is "ok", "wrong", "timeout" or "error", and `message` explains the last three.
    `note` says how the program differs from its eager form. `version`, `first_seconds` and
    `warm_seconds` are None if the peer did not get that far. `timeout` covers the whole
    process, imports included.
    """
    if peer not in PEERS:
        raise ValueError(f"unknown peer {peer!r}: choose from {PEERS}")
    if workload not in WORKLOADS:
        raise ValueError(f"unknown workload {workload!r}: choose from {WORKLOADS}")
    report = {
        "status": "ok",
        "message": "",
        "version": None,
        "first_seconds": None,
        "warm_seconds": None,
        "note": "",
    }
    inputs, expected = _reference(workload)
    script = Path(__file__).with_name(f"with_{peer}.py")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        np.savez(folder / "inputs.npz", **inputs)
        failure = _run([python, str(script), workload, name], folder, timeout)
        if (folder / "report.json").exists():
            report |= json.loads((folder / "report.json").read_text())
        if failure:
            return report | failure
        with np.load(folder / "outputs.npz") as outputs:
            message = _mismatch(list(outputs.values()), expected)
    return report | {"status": "wrong", "message": message} if message else report


@functools.cache
def _reference(workload: str) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The inputs, named "position" or "position.key", and the leaves of the eager result."""
    module = importlib.import_module(f"benchmarks.workloads.{workload}")
    arguments = module.inputs()
    inputs = {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(arguments)
    }
    return inputs, [np.asarray(leaf) for leaf in jax.tree.leaves(module.eager(*arguments))]


def _run(command: list[str], folder: Path, timeout: float) -> dict[str, str] | None:
    """Run `command`, and return its status and message if it fails."""
    # An empty compiler cache makes the first call cold, as it is for the other tools.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    log = folder / "log.txt"
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, process_group=0
            )
        except OSError as error:
            return {"status": "error", "message": str(error)}
    try:
        code = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return {"status": "timeout", "message": f"not finished after {timeout:g} s"}
    finally:
        # The group holds the script and any compilers that it started.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if code == 0:
        return None
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return {"status": "error", "message": f"exit status {code}: {last_line[:200]}"}


def _mismatch(actual: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != want.shape:
            return f"result {index} has shape {got.shape}, not {want.shape}"
        tolerance = _TOLERANCE if np.issubdtype(want.dtype, np.floating) else 0
        if not np.allclose(got, want, rtol=tolerance, atol=tolerance):
            return f"result {index} is off by {np.abs(got - want).max():.3g}"
    return None
