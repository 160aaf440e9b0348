"""JAX's record goes by the names of some private modules. This fails if a release moves them."""

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import backend

from dy2st.runtime.foreign import purity
from dy2st.state.provenance import library_of


def test_compiling_is_housekeeping():
    record = library_of(jax.jit)
    for function in (jax.devices, backend.get_compile_options, compilation_cache.reset_cache):
        assert record.is_housekeeping(function.__module__), function
    assert not record.is_housekeeping(jax.lax.add.__module__)


def test_tree_functions_only_move_arrays():
    assert not any(map(purity.takes_arrays, (jax.tree.map, jax.tree_util.tree_map)))
    assert purity.takes_arrays(jax.lax.add)
