import importlib
import itertools
import sys

import pytest

_numbers = itertools.count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Each use gives a new package, as if it were installed."""
    folder, names = tmp_path / "site-packages", []
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def make(source, **modules):
        names.append(name := f"package_{next(_numbers)}")
        (folder / name).mkdir()
        for module, text in {"__init__": source, **modules}.items():
            (folder / name / f"{module}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]
