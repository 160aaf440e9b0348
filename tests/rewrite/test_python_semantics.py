"""On plain Python values, a rewritten function does what the original does."""

import inspect
import unittest

import pytest

import dy2st
from tests.rewrite import standard_library

# These look at what rewriting has to change: frames, line events and the size of a closure.
INTROSPECTIVE = (
    "TestTracing",
    "testExceptionLocation",
    "testCellIsArgAndEscapes",
    "testCellIsLocalAndEscapes",
    "test___classcell___expected_behaviour",
)
MODULES = ["grammar", "scope", "patma", "with", "named_expressions", "super", "augassign"]


def passes(cls, name):
    result = unittest.TestResult()
    unittest.TestSuite([cls(name)]).run(result)
    return result.wasSuccessful()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_cpythons_own_tests(name, monkeypatch):
    module = pytest.importorskip(f"test.test_{name}", reason="this Python comes without its tests")
    classes = [
        c for c in vars(module).values() if inspect.isclass(c) and issubclass(c, unittest.TestCase)
    ]
    tried, changed = 0, []
    for cls in classes:
        for test, method in list(vars(cls).items()):
            is_test = test.startswith("test") and inspect.isfunction(method)
            if is_test and not {cls.__name__, test} & {*INTROSPECTIVE} and passes(cls, test):
                monkeypatch.setattr(cls, test, dy2st.convert(method))
                tried += 1
                changed += [] if passes(cls, test) else [test]
    assert tried and not changed


def test_a_sample_of_the_standard_library_is_rewritten():
    names = ["contextlib.py", "dataclasses.py", "asyncio/taskgroups.py", "fractions.py"]
    counts = standard_library.sweep(standard_library.ROOT / name for name in names)
    assert counts.pop("rewritten") > 150
    assert all("locals()" in result for result in counts)
