import gc
import importlib.util
import itertools
import sys

import jax
import pytest

_numbers = itertools.count()


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """JAX's caches grow to millions of objects, which each full collection would go through."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def full_precision():
    """For tolerances that a GPU's default products of 10 bits would miss, even in eager mode."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


@pytest.fixture
def load_module(tmp_path):
    """Write source text or bytes to a new file and import it."""
    names = []

    def load(source):
        names.append(f"loaded_{next(_numbers)}")
        path = tmp_path / f"{names[-1]}.py"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        spec = importlib.util.spec_from_file_location(names[-1], path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    yield load
    for name in names:
        del sys.modules[name]
