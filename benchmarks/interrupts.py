"""What it costs that Ctrl-C can stop a compiled loop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import dy2st
from benchmarks import programs
from benchmarks.timing import Row, fastest, micros
from dy2st.ir import interrupts


def _warm(name: str) -> Callable[[], Any]:
    workload = programs.load(name)
    call = functools.partial(dy2st.to_static(workload.eager, full_graph=True), *workload.inputs())
    call()
    return call


def _can_be_stopped(name: str) -> bool:
    with mock.patch.object(interrupts, "call", wraps=interrupts.call) as stoppable:
        _warm(name)
    return stoppable.called


def rows() -> Iterator[Row]:
    for name in filter(_can_be_stopped, programs.NAMES):
        with mock.patch.object(interrupts, "IS_POSSIBLE", False):
            deaf = _warm(name)
        times = fastest(_warm(name), deaf)
        yield Row(f"Ctrl-C, {name}", "without it", times[0] / times[1], 1.05, micros(*times))
