"""Progress bars, generator expressions and functions, histories, and notebook cells."""

import collections
import io
import random
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from tqdm import tqdm, trange

import dy2st
from tests.modes import check_compiles, compiles, each, primitives


def test_a_progress_bar_shows_a_rolled_loop(capsys):
    @dy2st.to_static(full_graph=True)
    def f(x):
        for t in tqdm(range(1000), desc="steps", mininterval=0, miniters=1):
            x = x + t
        with trange(3) as bar:
            for index, _ in enumerate(bar):
                bar.set_postfix(total=int(x) - 499500 + index)
        for name in tqdm(["a", "b"], disable=True):
            tqdm.write(name)
        return x

    assert "scan" in primitives(f, jnp.array(0))
    for start in (0, 5):
        assert f(jnp.array(start)) == start + 499500
        printed, shown = capsys.readouterr()
        counts = [int(count) for count in re.findall(r"(\d+)/1000", shown)]
        assert counts == sorted(counts) and 20 < len(counts) < 40 and counts[-1] == 1000
        assert "3/3" in shown and f"total={start + 2}" in shown and printed == "a\nb\n"


@compiles
def test_the_callers_bar_is_updated(static):
    with tqdm(file=io.StringIO()) as bar:

        @static
        def f(x):
            while x > 1:
                x = x / 2
                bar.update()
            return x

        return each(f, 9.0, 3.0), bar.n


@compiles
def test_generator_expressions_with_conditions(static):
    @static
    def f(x):
        return (
            sum((v for v in x if v > 0), 10),
            sum(1 for v in x if v > 0),
            next((i for i, v in enumerate(x) if v < 0), None),
            max((v for v in x if v < 2), key=lambda v: -v, default="none"),
            sorted(float(v) for v in x if v != 3),
            any(v > 3 for v in x if v != 4),
        )

    return each(f, [1.0, -2.0, 3.0], [4.0, 2.0, 3.0])


def test_a_long_generator_expression_is_rolled():
    @dy2st.to_static(full_graph=True)
    def f(rows):
        return sum(row.max() for row in rows)

    rows = jnp.arange(200.0).reshape(100, 2)
    assert f(rows) == 10_000 and primitives(f, rows).count("reduce_max") < 4


def test_a_generator_function_compiles_between_its_yields():
    def stream(x, log):
        try:
            for _ in range(3):
                while x.sum() < 10:
                    x = 2 * x + 1
                log.append(x)
                x = x - ((yield x) or 5)
        finally:
            log.append("closed")

    def scenario(static):
        log = []
        tokens = static(stream)(jnp.ones(2), log)
        seen = [list(log), next(tokens), list(log), tokens.send(4)]
        tokens.close()
        return seen, log

    check_compiles(scenario)
    static = dy2st.to_static(stream)
    assert len(list(static(jnp.ones(2), []))) == 3 and static.trace_count == 1


def test_a_generator_function_with_full_graph_reports_what_it_cannot_compile():
    @dy2st.to_static(full_graph=True)
    def stream(x):
        x = x + random.SystemRandom().random()
        yield x

    for _ in range(2):
        with pytest.raises(dy2st.ConversionError, match="SystemRandom"):
            next(stream(jnp.ones(2)))


@pytest.mark.parametrize("make", [list, collections.deque, lambda: collections.deque(maxlen=9)])
def test_a_history_does_not_retrace(make):
    def scenario(static):
        losses = make()

        @static
        def step(x):
            change = x - losses[-1] if losses else 0
            losses.append(x * 2)
            recent = losses[-2:] if isinstance(losses, list) else [losses[-1]]
            return change, sum(recent) / len(losses), sum(losses), max(losses)

        results = each(step, *np.arange(14.0))
        assert getattr(step, "trace_count", 0) <= 3
        return results, list(losses)

    check_compiles(scenario)


@pytest.mark.parametrize("maxlen", [None, 6])
def test_a_replay_buffer(maxlen):
    def scenario(static):
        numpys = np.random.default_rng(0)
        rng, replay = random.Random(0), collections.deque(maxlen=maxlen)

        @static
        def step(state, weight):
            replay.append((state, state + 1))
            if len(replay) >= 3:
                batch = [replay[i] for i in numpys.choice(len(replay), 2, replace=False)]
                batch += [replay[numpys.integers(len(replay))], rng.choice(replay)]
                for before, after in batch + rng.sample(replay, 3):
                    weight = weight * 0.5 + before * after
            return weight

        results = [step(jnp.float32(n), jnp.ones(())) for n in range(15)]
        assert getattr(step, "trace_count", 0) <= 4
        return results, list(replay), rng.random()

    check_compiles(scenario)


@compiles
def test_a_deque_of_the_callers_that_is_filled_and_then_read(static):
    window = collections.deque([jnp.float32(0)], maxlen=4)

    @static
    def fill(x):
        while x < 5:
            window.append(x := x + 1)

    @static
    def peek(x):
        window.append(x)
        total = sum(window) if x > 0 else x
        print(len(window))
        return total

    seen = [
        (f(jnp.float32(x)), list(window)) for f, x in [(fill, 3), (peek, -1), (fill, 0), (peek, 1)]
    ]
    return seen


def test_a_function_in_a_timed_cell_has_source():
    pytest.importorskip("IPython")
    cell = "%%time\n@dy2st.to_static(full_graph=True)\ndef f(x):\n    return x if x > 0 else -x\n"
    code = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "from traitlets.config import Config\n"
        "shell = InteractiveShell.instance(config=Config({'HistoryManager': {'enabled': False}}))\n"
        f"for cell in ['import dy2st, jax', {cell!r}, 'print(f(jax.numpy.array(-7)))']:\n"
        "    shell.run_cell(cell).raise_error()"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\n7\n")
