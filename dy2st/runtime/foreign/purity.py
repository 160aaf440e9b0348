"""Which library functions may be run once while tracing. What is not listed here may not."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.state.provenance import ARRAY_LIBRARIES, describe, is_users, module_of, package_of

SCALAR_PACKAGES = frozenset("builtins math cmath operator _operator numpy".split())

_PURE_PACKAGES = (
    ARRAY_LIBRARIES
    | SCALAR_PACKAGES
    | frozenset(
        "dy2st scipy abc _abc bisect _bisect collections _collections _collections_abc contextlib "
        "copy copyreg dataclasses decimal _decimal enum fractions functools _functools heapq "
        "_heapq itertools numbers re _sre reprlib statistics string textwrap types typing _typing "
        "typing_extensions unicodedata argparse json".split()
    )
)
_MOVERS = ("__init__", "__setattr__", "replace")
_IMPURE_MODULES = ("numpy.random", "numpy.lib._npyio_impl", "scipy.io", "scipy.stats._qmc")
_IMPURE_NAMES = {
    "builtins": "open input eval exec compile globals locals breakpoint help id __import__",
    "numpy": "fromfile tofile memmap dump seterr printoptions set_printoptions",
    "scipy": "rvs random random_array rand resample differential_evolution basinhopping "
    "dual_annealing bootstrap permutation_test monte_carlo_test kmeans kmeans2",
    "contextlib": "redirect_stdout redirect_stderr chdir",
    "json": "dump load",
    "argparse": "parse_args parse_known_args",
    "flax": "display",
    "equinox": "tree_pprint tree_serialise_leaves tree_deserialise_leaves",
    "jax": "update clear_caches",
    "dy2st": "enable_to_static save load compare",
}


def is_pure(function: Any) -> bool:
    if isinstance(function, type) and is_users(function):
        return all(is_users(base) or is_pure(base) for base in function.__mro__)
    package = package_of(function)
    inner = getattr(function, "__wrapped__", None) if package == "contextlib" else None
    if inner is not None and not is_users(inner):  # A library's `@contextmanager`.
        return is_pure(inner)
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    if is_users(function) and hasattr(function, "__self__"):  # Say, `__new__` of a user's class.
        return isinstance(function.__self__, type) and is_pure(function.__self__)
    if package not in _PURE_PACKAGES or module_of(function).startswith(_IMPURE_MODULES):
        return False
    return getattr(function, "__name__", "") not in _IMPURE_NAMES.get(package, "").split()


@contextmanager
def without_random_draws(function: Any) -> Iterator[None]:
    """For packages with too many functions to list: undo and refuse a draw from a global stream."""
    pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
    yield
    if pythons != random.getstate() or repr(numpys) != repr(np.random.get_state(legacy=False)):
        random.setstate(pythons)
        np.random.set_state(numpys)
        raise Refusal(Reason.IMPURE_CALL, describe(function))


def takes_arrays(function: Any) -> bool:
    """Whether it computes with its arguments, rather than only moving them around."""
    if isinstance(function, type) and not module_of(function).startswith("jax."):
        return False
    moves = module_of(function).startswith(("jax._src.tree", "jax.tree"))
    moves = moves or getattr(function, "__name__", "") in _MOVERS
    return package_of(function) in (*ARRAY_LIBRARIES, "dy2st") and not moves
