import warnings

import jax
import orbax.checkpoint  # noqa: F401  It warns when imported, which some tests make an error.
import pytest

import dy2st


@pytest.fixture(autouse=True)
def whole_graphs():
    """Every step here must compile whole, as `full_graph=True` would demand."""
    with warnings.catch_warnings(action="error", category=dy2st.FallbackWarning):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Compiling is most of what a test of a tiny network costs."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, "optimized" not in request.fixturenames)
    yield
    jax.config.update(name, before)


@pytest.fixture
def optimized():
    """For a test that computes for longer than it compiles."""


@pytest.fixture(params=[True, False], ids=["static", "eager"])
def mode(request):
    with dy2st.enable_to_static_guard(request.param):
        yield request.param
