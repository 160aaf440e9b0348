"""What the Python around a piece sees: its frame, its sets, and when its objects are freed."""

import sys
import time
import weakref

import numpy as np
import pytest

import dy2st
from tests.modes import check_falls_back

INPUTS = [np.arange(float(size)) for size in (40, 40, 41, 42, 43, 40)]
limit = 1e9


class Resource:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("closed")


def closed_on_return(x, log):
    resource, total = Resource(log), 0.0
    for item in x:
        total += item
    resource.log.append(time.time() > 0 and total)


def closed_when_dropped(x, log):
    resource = Resource(log)
    total = len(resource.log) + 0 * time.time()
    for item in x:
        total += item
    resource = None
    log.append(time.time() > 0 and total)


@pytest.mark.parametrize("function", [closed_on_return, closed_when_dropped])
def test_an_object_is_finalized_at_pythons_moment(function):
    def scenario(static):
        f, log = static(function), []
        return [(f(x, log), [*log]) for x in INPUTS]

    check_falls_back(scenario)


def test_a_program_for_many_lengths_does_not_keep_its_first_input():
    f, arrays = dy2st.to_static(lambda x: x.sum(), full_graph=True), [x.copy() for x in INPUTS]
    assert [*map(f, arrays)] == [x.sum() for x in INPUTS] and "bounded" in f.explain()
    references = [*map(weakref.ref, arrays)]
    del arrays
    assert [reference() for reference in references] == [None] * len(INPUTS)


def evaluate(text):
    return in_frame(text, sys._getframe(1))


def in_frame(text, frame):
    return eval(text, frame.f_globals, frame.f_locals)


def count_above_the_mean(x):
    total = 0.0
    for item in x:
        total += item
    limit = total / len(x)  # noqa: F841
    return evaluate("(x > limit).sum()")


def worklist(x):
    waiting, done = set(range(30)), []
    for number in range(6):
        job = waiting.pop()
        for item in x:
            job += item * 0
        waiting.add(number)
        done.append(job + 0 * time.time())
    return done


def listed(x):
    members = {8, 16, 24, 1, 9, 100, 33} | {int(0 * time.time())}
    for item in x:
        x = x + item * 0
    members.add(32)
    members.discard(8)
    time.time()
    return [*members]


@pytest.mark.parametrize("function", [count_above_the_mean, worklist, listed])
def test_it_gives_eager_modes_result(function):
    check_falls_back(lambda static: [*map(static(function), INPUTS[:3])])


def test_a_piece_whose_programs_never_fit_is_given_up():
    def f(x):
        for count in range(60):
            name = str(count + 0 * time.time())
            for item in x:
                x = x + item * len(name.upper())
        return x

    static = dy2st.to_static(f)
    with pytest.warns(dy2st.FallbackWarning):
        assert static(np.zeros(20)).sum() == 0
    assert "values keep changing" in static.explain()
