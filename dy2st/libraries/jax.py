"""JAX, and the small libraries around it that keep no state."""

import jax

from dy2st.state.libraries import ArrayLibrary
from dy2st.state.provenance import module_of


class Jax(ArrayLibrary):
    """Its objects are opaque, but for the functions with a derivative rule of the user's."""

    packages = ("jax", "jaxlib")
    impure = ("update", "clear_caches", "print_environment_info", "print_saved_residuals")
    keeps_books = True

    def is_pure(self, function: object) -> bool:
        return super().is_pure(function) and not module_of(function).startswith(_OUTSIDE)

    def is_housekeeping(self, module: str) -> bool:
        return module.startswith(("jax._src.compil", "jax._src.xla_bridge", "jax._src.traceback"))

    def computes(self, function: object) -> bool:
        module = module_of(function)
        if isinstance(function, type):  # `jnp.float32(x)` is a cast.
            return module.startswith("jax.") and not module.startswith(_TREES)
        return super().computes(function) and not module.startswith(_TREES)

    def is_plain(self, cls: type) -> bool:
        return cls in (jax.custom_vjp, jax.custom_jvp)


_TREES = ("jax._src.tree", "jax.tree")
_OUTSIDE = tuple(
    f"jax.{name}"
    for name in "_src.profiler _src.distributed _src.monitoring _src.compilation_cache "
    "experimental.array_serialization experimental.multihost_utils".split()
)


class Helpers(ArrayLibrary):
    """Libraries of functions, whose few objects never change."""

    packages = ("einops", "jaxtyping", "ml_dtypes", "opt_einsum", "treescope")
    has_inert_bases = False

    def is_plain(self, cls: type) -> bool:
        return False


class Optax(ArrayLibrary):
    """An optimizer is a tuple of closures, and its state a tree of arrays."""

    packages = ("optax", "chex")
