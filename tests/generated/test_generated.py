"""Generated programs behave the same in both modes, and the generator notices when they do not."""

import re
import subprocess
import sys
from pathlib import Path
from random import Random

import gast
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, Phase, given, settings

from dy2st.ir.passes.padding.lengths import Lengths
from dy2st.rewrite import liveness
from dy2st.rewrite.passes import control_flow, logic
from dy2st.runtime.kinds import integers
from dy2st.staging import merge
from dy2st.state.journal import Journal
from dy2st.state.reads import Reads
from tests.generated import lists, stores, tables
from tests.generated.grammar import program, programs
from tests.generated.harness import check, mismatches


def test_seeded_programs_match_eager_and_most_compile_whole():
    command = [sys.executable, "-m", "tests.generated.run", "--programs", "60", "--shrink"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert float(re.search(r"([\d.]+)% compiled whole", run.stdout)[1]) >= 90, run.stdout


@settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(programs)
def test_programs_drawn_by_hypothesis_match_eager(generated):
    difference = check(generated).difference
    assert difference is None, f"{difference}\n{generated}"


@pytest.mark.parametrize("seed", range(24))
def test_what_loops_store_matches_eager(seed):
    assert not stores.difference(seed)


@pytest.mark.parametrize("seed", range(1000, 1006))
def test_loops_over_tables_match_eager(seed):
    assert not tables.difference(seed)


@pytest.mark.parametrize("seed", range(6))
def test_loops_over_lists_match_eager(seed):
    assert not lists.difference(seed)


def chains_test_the_wrong_bound(patch):
    patch.setitem(logic.COMPARISONS, gast.LtE, ">")
    return r"<= [\w.]+ [<>!]|[<>!]=? [\w.]+ <="


def finally_is_dropped(patch):
    optional = control_flow.ControlFlow._optional

    def faulty(self, role, body):
        return None if role == "finally" else optional(self, role, body)

    patch.setattr(control_flow.ControlFlow, "_optional", faulty)
    return "finally:"


def loop_else_is_dropped(patch):
    compound = control_flow.ControlFlow._compound

    def faulty(self, node):
        if isinstance(node, gast.For | gast.While):
            node.orelse = []
        return compound(self, node)

    patch.setattr(control_flow.ControlFlow, "_compound", faulty)
    return r"\n    (for|while) .*(\n {8}.*)+\n    else:"


def returned_names_are_dead(patch):
    live_before = liveness._live_before

    def faulty(statement, after, context):
        is_return = isinstance(statement, gast.Return)
        return frozenset() if is_return else live_before(statement, after, context)

    patch.setattr(liveness, "_live_before", faulty)
    return r"\n {8}[pqryz] ="


def merges_take_integers_for_equal(patch):
    same = merge.same
    patch.setattr(merge, "same", lambda a, b: type(a) is type(b) is int or same(a, b))
    return r"\n {8}[pqr] \+= [12]\n"


def the_journal_misses_attributes(patch):
    patch.setattr(Journal, "before_write", lambda journal, obj: None)
    return r"\n {8}[ab]\.(count|total) [+-]?="


def values_are_not_guarded(patch):
    patch.setattr(Reads, "guard_value", lambda reads, source, value: None)
    return r"\n    [ab]\.count \+="


def padding_is_not_filled(patch):
    patch.setattr(Lengths, "fill", lambda lengths, value, *_: value.buffer)
    return r"\n    [yz] = w\.series\[.*\]\)?\.(min|sum)"


def products_have_32_bits(patch):
    patch.setattr(integers.intervals, "at_corners", lambda *_: integers.INT32)
    return r"w\.big = \(w\.big \* 31"


@pytest.mark.parametrize(
    "plant",
    [
        chains_test_the_wrong_bound,
        finally_is_dropped,
        loop_else_is_dropped,
        returned_names_are_dead,
        merges_take_integers_for_equal,
        the_journal_misses_attributes,
        values_are_not_guarded,
        products_have_32_bits,
        padding_is_not_filled,
    ],
)
def test_a_planted_fault_is_caught(plant):
    """Each fault gives a pattern, which saves running programs that lack its construct."""
    with pytest.MonkeyPatch.context() as patch:
        pattern = plant(patch)
        generated = (program(Random(seed)) for seed in range(2000))
        relevant = [each for each in generated if re.search(pattern, each.source)]
        relevant = sorted(relevant, key=lambda each: len(each.source))[:20]
        caught = next((each for each in relevant if check(each).difference), None)
    assert caught is not None
    assert check(caught).difference is None


@pytest.mark.parametrize(
    ("eager", "static", "same"),
    [
        (2, jnp.asarray(2), True),
        (2, jnp.asarray(2.0), False),
        (2, jnp.asarray([2]), False),
        (1, True, False),
        (1, 1.0, False),
        (0.1, 0.1 + 1e-9, False),
        (0.1, jnp.asarray(0.1, jnp.float32), False),
        (jnp.asarray(2), 2, False),
        ([1], (1,), False),
        ([1], [1, 1], False),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, False),
    ],
)
def test_the_comparison_allows_only_a_number_to_become_an_array(eager, static, same):
    assert (not list(mismatches(eager, static))) == same
