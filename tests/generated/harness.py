"""Runs a program eagerly and statically, and compares the two without dy2st's own `compare`."""

import argparse
import contextlib
import importlib.util
import io
import itertools
import linecache
import math
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dy2st
from dy2st.host.numbers import plain
from tests.generated.grammar import Program
from tests.generated.props import Box, World

_serial = itertools.count()
_SETTINGS = (
    contextlib.nullcontext,
    lambda: jax.default_matmul_precision("highest"),
    lambda: jax.numpy_rank_promotion("warn"),
)
_EXACT_GRADIENTS = 2**16  # Well below this, sums of gradients do not round.


class Difference(NamedTuple):
    call: int
    aspect: str
    detail: str

    def __str__(self) -> str:
        return f"call {self.call}, {self.aspect}: {self.detail}"


@dataclass
class Verdict:
    difference: Difference | None
    fallbacks: list[str]
    """The causes. If there are none, the program compiled whole."""
    raised: set[str]
    """The kinds of exception that the eager calls ended with."""


def check(program: Program) -> Verdict:
    with source_file(program.source) as path, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        eager = list(_observe(program, load(path), lambda function: function))
        static = _observe(program, load(path), dy2st.to_static)
        difference = next(_differences(eager, static), None)
    causes = {_cause(str(w.message)) for w in caught if w.category is dy2st.FallbackWarning}
    raised = {seen["exception"].partition(":")[0] for seen in eager if seen["exception"]}
    return Verdict(difference, sorted(causes), raised)


@contextlib.contextmanager
def source_file(source: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"program_{next(_serial)}.py")
        path.write_text(source)
        try:
            yield path
        finally:
            sys.modules.pop(path.stem, None)
            linecache.cache.pop(str(path), None)


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _observe(program: Program, module: ModuleType, decorate: Callable) -> Iterator[dict[str, Any]]:
    """Make the calls on one lasting state, and yield all that can be seen after each."""
    function = decorate(module.main if program.gradient == "inside" else module.f)
    if program.gradient == "outside":
        function = jax.value_and_grad(function, (0, 1))

    def number(value):
        return jnp.asarray(value, type(value)) if program.array_state else value

    a, b = Box(number(1), number(0.5)), Box(number(2), number(1.5))
    table = {"count": number(3), "total": number(0.25)}
    cells, log = [number(1), number(2), number(3)], []
    world = World()
    for call in program.calls:
        a.mode = call.mode
        world.prepare(call)
        args = [jnp.asarray(call.x, float), jnp.asarray(call.v, float), jnp.asarray(call.n, int)]
        args += [call.flag, call.k, call.rate]
        if not program.gradient:
            args += [a, a if call.aliased else b, table, cells, log, world]
        result = exception = None
        with contextlib.redirect_stdout(io.StringIO()) as printed, _SETTINGS[call.setting]():
            try:
                result = jax.block_until_ready(function(*args))
                jax.effects_barrier()
            except Exception as error:
                exception = f"{type(error).__name__}: {error}"
        seen = {"exception": exception, "printed": printed.getvalue(), "result": result}
        if program.gradient and not exception:
            seen["result"], seen["gradient"] = result
        state = {"a": vars(a), "b": vars(b), "table": table, "cells": cells, "log": log}
        seen["state"] = {**state, "COUNT": module.COUNT, "TOTAL": module.TOTAL}
        yield _copy(seen | {"world": world.seen()})


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def _differences(eager: list[dict], static: Iterator[dict]) -> Iterator[Difference]:
    for call, (expected, actual) in enumerate(zip(eager, static, strict=True)):
        for aspect, value in expected.items():
            if aspect == "gradient" and not all(np.abs(g).max() < _EXACT_GRADIENTS for g in value):
                continue
            for detail in mismatches(value, actual.get(aspect)):
                yield Difference(call, aspect, detail)


def mismatches(eager: Any, static: Any, path: str = "") -> Iterator[str]:
    """Values must be equal. Only 64-bit floats may round, and a number that met an array be one."""
    if type(eager) is type(static) is dict and list(eager) == list(static):
        for key in eager:
            yield from mismatches(eager[key], static[key], f"{path}[{key!r}]")
    elif type(eager) is type(static) in (list, tuple) and len(eager) == len(static):
        for index, pair in enumerate(zip(eager, static, strict=True)):
            yield from mismatches(*pair, f"{path}[{index}]")
    elif not _same_leaf(eager, static):
        yield f"{path} eager {eager!r:.300}, static {static!r:.300}".lstrip()


def _same_leaf(eager: Any, static: Any) -> bool:
    if isinstance(static, jax.core.Tracer):
        return False
    eager, static = plain(eager), plain(static)
    if isinstance(static, jax.Array) and isinstance(eager, jax.Array | int | float):
        dtype = jnp.result_type(eager)
        return dtype == static.dtype and np.array_equal(np.asarray(eager), np.asarray(static))
    if isinstance(eager, float) and isinstance(static, float):
        return type(eager) is type(static) and math.isclose(eager, static, rel_tol=1e-13)
    if type(eager) is type(static) is np.ndarray:
        return eager.dtype == static.dtype and np.array_equal(eager, static)
    return (
        type(eager) is type(static) and type(eager) not in (dict, list, tuple) and eager == static
    )


def _cause(warning: str) -> str:
    found = re.search(r"Cause: (.*)", warning)
    return re.sub(r"\d+", "N", found[1] if found else warning)[:160]


def sweep(difference, doc: str) -> int:
    """A command that tries many seeds. `difference` gives a text for each that fails."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options, differing = parser.parse_args(), 0
    for seed in range(options.seed, options.seed + options.programs):
        if found := difference(seed):
            differing += 1
            print(found, flush=True)
        if seed % 50 == 49:
            jax.clear_caches()
    print(f"{options.programs} programs: {differing} differ")
    return int(bool(differing))
