import datetime
import itertools
import os
import random
import threading
import time
import traceback
import uuid

import jax
import jax.numpy as jnp
import pytest

import dy2st
from tests.modes import Box, falls_back

ONE = jnp.array(1.0)
SYSTEM, COUNTER = random.SystemRandom(), itertools.count()

IMPURE = [
    lambda x: x + SYSTEM.random(),
    lambda x: x + next(COUNTER),
    lambda x: x + sum(itertools.islice(COUNTER, 2)),
    lambda x: x + [n for n, _ in zip(COUNTER, "a")][0],
    lambda x: x + time.perf_counter_ns() % 1000003,
    lambda x: x + datetime.datetime.now().microsecond,
    lambda x: x + int.from_bytes(os.urandom(2)),
    lambda x: x + uuid.uuid4().int % 1000003,
    lambda x: jax.tree.map(lambda v: v + SYSTEM.random(), x),
    lambda x: x + list(map(SYSTEM.uniform, [0], [1]))[0],
    lambda x: x + dy2st.not_to_static(_draw)(),
]


def _draw():
    return SYSTEM.random()


@pytest.mark.parametrize("function", IMPURE, ids=lambda f: str(f.__code__.co_firstlineno))
def test_impure_calls_are_never_frozen(function):
    static = dy2st.to_static(function)
    with pytest.warns(dy2st.FallbackWarning) as caught:
        assert len({float(static(ONE)) for _ in range(4)}) > 1
    assert len(caught) == 1


@falls_back
def test_files_and_locks(static):
    import tempfile

    lock = threading.Lock()
    with tempfile.TemporaryFile("w+") as file:

        @static
        def f(x):
            with lock:
                file.write(f"{x}\n")
            return x

        f(ONE), f(ONE * 2)
        file.seek(0)
        return file.read()


@falls_back
def test_cleanup_of_an_abandoned_trace_does_not_run(static):
    def lines():
        try:
            yield 1
        finally:
            print("closed")

    @static
    def f(x):
        for _ in lines():
            x = jnp.trim_zeros(x.clip(0))
        return x

    return f(jnp.ones(2))


@falls_back
def test_a_broad_except_does_not_hide_a_refusal(static):
    @static
    def f(x):
        try:
            return jnp.trim_zeros(x.clip(0)).sum()
        except BaseException:
            return -1

    return f(jnp.ones(2))


def test_the_failed_trace_is_not_retried_and_other_paths_still_compile(caplog):
    log = []

    @dy2st.to_static
    def f(x, masked):
        log.append(len(log))
        return jnp.trim_zeros(x.clip(0)) if masked else x

    with caplog.at_level("INFO", "dy2st"), pytest.warns(dy2st.FallbackWarning) as caught:
        for n in range(1, 20):
            f(jnp.ones(n), True)
    assert log == list(range(19)) and len(caught) == 1
    assert sum("tracing f:" in record.getMessage() for record in caplog.records) == 2
    f(ONE, False)
    assert f.trace_count == 1


def test_a_refusal_leaves_objects_as_they_were(capsys):
    box = Box(w=ONE, items=[1], calls=0)

    def f(x):
        print("entered")
        box.w, box.calls = x * 2, box.calls + 1
        box.items.append(x)
        return jnp.trim_zeros(x.clip(0))

    with pytest.raises(dy2st.ConversionError) as refused:
        dy2st.to_static(f, full_graph=True)(jnp.ones(2))
    assert box.w is ONE and (box.items, box.calls, capsys.readouterr().out) == ([1], 0, "")
    with pytest.warns(dy2st.FallbackWarning) as caught:
        dy2st.to_static(f)(jnp.ones(2))
    assert str(caught[0].message) == str(refused.value)


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_bug_in_the_users_code_is_their_own_exception(full_graph, recwarn):
    box = Box(calls=0)

    @dy2st.to_static(full_graph=full_graph)
    def f(x):
        box.calls += 1
        return x.reshape(7)

    for _ in range(2):
        with pytest.raises(TypeError, match="cannot reshape") as caught:
            f(jnp.ones(2))
    assert "return x.reshape(7)" in [frame.line for frame in traceback.extract_tb(caught.tb)]
    assert box.calls == 2 and not recwarn
