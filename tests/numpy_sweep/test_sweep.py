import re

import jax.numpy as jnp
import numpy as np
import pytest

from dy2st.libraries.numpy import evaluation, forms
from tests.numpy_sweep import run
from tests.numpy_sweep.cases import CHOICES, FAMILIES, Family
from tests.numpy_sweep.operands import TAME, World


@pytest.mark.parametrize("family", FAMILIES)
def test_one_round(family, tmp_path):
    assert not "\n".join(run.run_round(family, 0, tmp_path))


def first_choices(case):
    while "{" in case:
        case = re.sub(r"\{(\w+)\}", lambda match: CHOICES[match[1]][0], case)
    return case


def test_the_cases_use_every_form_and_each_of_its_parameters(tmp_path, monkeypatch):
    used, given, results = set(), set(), evaluation._results

    def noting(call, entry, args, kwargs):
        used.add(entry)
        given.update((entry.compute.__code__, key) for key in entry.bind(args, kwargs).arguments)
        if name == "run-time sizes":
            return results(call, entry, args, kwargs)
        # Only the binding is of interest, so other results are made up, which is quicker.
        expected = evaluation.operands.leaves(call.expected)
        return [jnp.zeros_like(part) for part in expected if part is not None]

    monkeypatch.setattr(evaluation, "_results", noting)
    for name, family in FAMILIES.items():
        dtypes = ["float64", "int64"] if "ufuncs" in name or name == "operators" else ["float64"]
        for dtype in dtypes:
            world = World(dtype, dtype, (2, 3), (2, 3), 3, 3, "plain")
            program = run.program_of(map(first_choices, family.cases), tmp_path)
            run.compiled(program).jaxpr(*world.operands(np.random.default_rng(0), TAME))
    assert not "\n".join(str(f) for f, entry in forms.FORMS.items() if entry not in used)
    missing = {
        f"{entry.compute.__name__}: {name}"
        for entry in used
        for name in entry.signature.parameters
        if (entry.compute.__code__, name) not in given
    }
    assert missing == set()


@pytest.mark.parametrize(
    "got",
    [
        np.array([[1.0, 2.0], [3.0, 4.0 + 1e-12]]),
        np.array([[1, 2], [3, 4]], np.float32),
        np.asfortranarray([[1.0, 2.0], [3.0, 4.0]]),
        [[1.0, 2.0], [3.0, 4.0]],
        ValueError("no"),
    ],
)
def test_the_comparison_notices(got):
    want, family = np.array([[1.0, 2.0], [3.0, 4.0]]), Family([], ulps=64)
    assert run.difference(want, want.copy(), family, 0) is None
    assert run.difference(want, got, family, 0)


@pytest.mark.parametrize("dtype", [float, int])
def test_a_tie_of_isclose_goes_numpys_way(dtype):
    def function(a):
        return np.isclose(a[:, None], a, rtol=0.3, atol=0.2)

    a = np.arange(100, dtype=dtype)
    np.testing.assert_array_equal(run.compiled(function)(a), function(a))
