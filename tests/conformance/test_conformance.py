"""`case_*` scenarios must compile whole; `fallback_*` ones must be right either way."""

import importlib
from pathlib import Path

import pytest

from tests.modes import check_agrees, check_compiles

FILES = sorted(Path(__file__).with_name("cases").glob("*.py"))
MODULES = [importlib.import_module(f"tests.conformance.cases.{file.stem}") for file in FILES]


def scenarios(prefix):
    return [
        pytest.param(scenario, id=f"{module.__name__.rpartition('.')[2]}-{name}")
        for module in MODULES
        for name, scenario in vars(module).items()
        if name.startswith(prefix)
    ]


@pytest.mark.parametrize("scenario", scenarios("case_"))
def test_compiles_whole(scenario):
    check_compiles(scenario, rtol=1e-4)


@pytest.mark.parametrize("scenario", scenarios("fallback_"))
def test_agrees_with_eager(scenario):
    check_agrees(scenario, rtol=1e-4)
