import importlib
import subprocess
import sys
import zipfile
from pathlib import Path

import jax.numpy as jnp
import pytest

import dy2st

BODY = (
    "def f(x):\n    größe = 'é'\n    if x > 0:\n        return x * 2, größe\n    return -x, größe\n"
)
SPELLINGS = {
    "tabs": BODY.replace("    ", "\t").encode(),
    "crlf": BODY.replace("\n", "\r\n").encode(),
    "bom": BODY.encode("utf-8-sig"),
    "coding": ("# coding: latin-1\n" + BODY).encode("latin-1"),
    "form feed": ("\f\n# a \f b \u2028 c\n" + BODY).encode(),
    "no last newline": BODY.rstrip().encode(),
    "future": (
        "from __future__ import annotations\n" + BODY.replace("(x)", "(x: Nowhere)")
    ).encode(),
    "lambdas": "g, f = lambda x: 0 if x else 1, (lambda: lambda x: (x * 2 if x > 0 else -x, 'é'))()".encode(),
}


def results(function):
    static = dy2st.to_static(function, full_graph=True)
    return [static(jnp.array(value)) for value in (1, -3)]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_source_as_people_save_it(spelling, load_module):
    assert results(load_module(SPELLINGS[spelling]).f) == [(2, "é"), (3, "é")]


def test_zip_import(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("zipped_model.py", BODY)
    monkeypatch.syspath_prepend(tmp_path / "code.zip")
    assert results(importlib.import_module("zipped_model").f) == [(2, "é"), (3, "é")]


def test_module_that_pytest_has_rewritten():
    def f(x):
        assert x != 7, "seven"
        return x * 2 if x > 0 else -x

    assert results(f) == [2, 3]
    with pytest.raises(AssertionError, match="seven"):
        dy2st.to_static(f, full_graph=True)(jnp.array(7))


def test_an_edited_file_never_runs_in_place_of_what_was_imported(load_module):
    module = load_module(BODY + "def g(x):\n    return x + 1\n")
    path = Path(module.__file__)
    path.write_text(path.read_text().replace("x * 2", "x * 9").replace("x + 1", "x - 1"))
    assert results(module.g) == [2, -2]
    with pytest.warns(dy2st.FallbackWarning, match="edited"):
        assert dy2st.to_static(module.f)(jnp.array(1)) == (2, "é")


def test_function_without_source_is_traced_with_its_globals_guarded():
    names = {"jnp": jnp, "GAIN": 2, "log": []}
    exec("def f(x):\n    log.append(x)\n    print('ran')\n    return jnp.abs(x) * GAIN", names)
    static = dy2st.to_static(names["f"], full_graph=True)
    assert static(jnp.array(-1)) == 2
    names["GAIN"] = 5
    assert static(jnp.array(-2)) == 10 and names["log"] == [-1, -2]


def test_ipython_cells():
    cells = [
        "import dy2st, jax.numpy as jnp\ndef helper(x):\n    return jnp.abs(x) if x < 0 else x * 2",
        "%config InteractiveShell.colors = 'nocolor'\n@dy2st.to_static(full_graph=True)\n"
        "def f(x):\n    while x < 5:\n        x = helper(x)\n    return x\nprint(f(jnp.array(-1)))",
        "def helper(x):\n    return x + 10 if x < 0 else x\nprint(f(jnp.array(-1)))",
    ]
    code = (
        "from IPython import InteractiveShell\nfrom traitlets.config import Config\n"
        "shell = InteractiveShell.instance(config=Config({'HistoryManager': {'enabled': False}}))\n"
        f"for cell in {cells!r}: shell.run_cell(cell, store_history=True)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout.split() == ["8", "9"], run.stdout + run.stderr
