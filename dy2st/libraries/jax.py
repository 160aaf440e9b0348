"""JAX, and the small libraries around it that keep no state."""

from types import FunctionType

import jax

from dy2st.state.adapters.callables import cell_value
from dy2st.state.libraries import ArrayLibrary
from dy2st.state.provenance import module_of

JITTED = type(jax.jit(abs))
ARRAY_MODULES = ("jax._src.numpy", "jax._src.lax")


class Jax(ArrayLibrary):
    """Its objects are opaque, but for the functions with a derivative rule of the user's."""

    packages = ("jax", "jaxlib")
    impure = ("update", "clear_caches", "print_environment_info", "print_saved_residuals")
    keeps_books = True
    sees_only_trees = True

    def is_pure(self, function: object) -> bool:
        return super().is_pure(function) and not module_of(function).startswith(_OUTSIDE)

    def is_housekeeping(self, module: str) -> bool:
        return module.startswith(("jax._src.compil", "jax._src.xla_bridge"))

    def computes(self, function: object) -> bool:
        module = module_of(function)
        if isinstance(function, type):  # `jnp.float32(x)` is a cast.
            return module.startswith("jax.") and not module.startswith(_TREES)
        return super().computes(function) and not module.startswith(_TREES)

    def is_one_operation(self, function: object) -> bool:
        is_method = self.public_name(function) is not None
        return is_method or getattr(function, "__module__", None) in ("jax.numpy", "jax.lax")

    def converts_numpy(self, function: object) -> bool:
        return module_of(function).startswith(ARRAY_MODULES[0]) or self.keeps_its_trace(function)

    def calls_on_items(self, function: object, place: int | str) -> bool:
        name = getattr(function, "__name__", "").removeprefix("tree_")
        is_first = place in (0, "f", "function") and name.startswith(("map", "reduce"))
        return module_of(function).startswith(_TREES) and (is_first or place == "is_leaf")

    def hands_through(self, function: object) -> bool:
        """As `named_scope` and `grad` do. A `cond` or a `jit` may forward what it has converted."""
        while module_of(function) == "jax._src.traceback_util" and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        return module_of(function).startswith(_AROUND_A_CALL)

    def keeps_its_trace(self, function: object) -> bool:
        return type(function) is JITTED

    def public_name(self, function: object) -> str | None:
        if type(function) is not FunctionType:
            return None
        if function.__code__.co_freevars == ("name",) and function.__name__ in ("meth", "op"):
            name = cell_value((function.__closure__ or ())[0])  # A tracer passes the call on.
            return f"jax.Array.{name}"
        is_method = module_of(function).endswith("array_methods")
        return f"jax.Array.{function.__name__.strip('_')}" if is_method else None

    def is_plain(self, cls: type) -> bool:
        return cls in (jax.custom_vjp, jax.custom_jvp)


_TREES = ("jax._src.tree", "jax.tree", "jaxlib._jax.pytree")
_AROUND_A_CALL = ("jax._src.api", "jax._src.source_info_util", "jax._src.config")
_OUTSIDE = tuple(
    f"jax.{name}"
    for name in "_src.profiler _src.distributed _src.monitoring _src.compilation_cache "
    "experimental.array_serialization experimental.multihost_utils".split()
)


class Helpers(ArrayLibrary):
    """Libraries of functions, whose few objects never change."""

    packages = ("einops", "jaxtyping", "ml_dtypes", "opt_einsum", "treescope")
    has_inert_bases = False
    can_be_rewritten = True

    def is_plain(self, cls: type) -> bool:
        return False


class Optax(ArrayLibrary):
    """An optimizer is a tuple of closures, and its state a tree of arrays."""

    packages = ("optax", "chex")
    can_be_rewritten = True

    def ignores_key_order(self, function: object, is_option_table: bool) -> bool:
        return module_of(function).startswith("optax")
