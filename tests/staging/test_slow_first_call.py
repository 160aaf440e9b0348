"""A first call that takes long says which line is costing the time."""

import logging
import threading

import jax.numpy as jnp

import dy2st
from dy2st.staging import rolling

X = jnp.ones(3)


def test_a_slow_first_call_names_its_loop_once(monkeypatch, caplog):
    monkeypatch.setattr(rolling, "SLOW_SECONDS", 10**6)
    timers, make = [], threading.Timer
    monkeypatch.setattr(threading, "Timer", lambda *args: timers.append(make(*args)) or timers[-1])

    def function(x):
        for _ in (1, 2):
            for scale in [0.5] * 30:
                x = x * scale
        return x

    static = dy2st.to_static(function)
    static(X), static(X[:2])
    assert all(timer.finished.is_set() for timer in timers) and not caplog.records
    with caplog.at_level(logging.WARNING, "dy2st"):
        for timer in timers:
            timer.function()
    [record] = caplog.records
    assert "30 trips" in record.message and "for scale in [0.5] * 30:" in record.message
