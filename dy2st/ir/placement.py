"""Keeping small NumPy work on the CPU, where JAX's default device is an accelerator.

There each operation is a kernel launch, and each trip of a loop waits for the host. A loop over
single items then takes hundreds of times as long as in Python.
"""

import math
from typing import Any

import jax

from dy2st.ir import jaxprs
from dy2st.ir.jaxprs import Equation, Jaxpr, product_sizes, size_of

_ELEMENTS_PER_LAUNCH = 2**13
"""About how many a CPU gets through while a GPU starts one kernel."""
_PRODUCTS_PER_ELEMENT, _TRIPS_IF_UNKNOWN = 16, 100
_CALL, _TRIP = 32, 4
"""In launches: the transfers of a call, and the wait for a loop's condition."""
_FREE = frozenset("broadcast_in_dim reshape select_n squeeze stop_gradient transpose".split())


def cpu_if_better(jaxpr: Jaxpr) -> Any:
    """The CPU device for a program of the host's values, or None to leave it to JAX."""
    if jax.default_backend() == "cpu":
        return None
    launches, elements = work_of(jaxpr)
    return None if elements > _ELEMENTS_PER_LAUNCH * (_CALL + launches) else cpu_device()


def cpu_device() -> Any:
    """None if `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def work_of(jaxpr: Jaxpr, trips_if_unknown: int = _TRIPS_IF_UNKNOWN) -> tuple[float, float]:
    """How many kernels one run launches, and how many elements they go through."""
    launches = elements = 0.0
    for equation in jaxpr.eqns:
        inner = [work_of(body, trips_if_unknown) for body in jaxprs.inner_jaxprs(equation)]
        if not inner:
            # About four operations are fused into one kernel.
            launches, elements = launches + 0.25, elements + _elements(equation)
            continue
        is_loop = "length" in equation.params or equation.primitive.name == "while"
        length = equation.params.get("length")
        trips = (length if type(length) is int else trips_if_unknown) if is_loop else 1
        launches += trips * (sum(count for count, _ in inner) + _TRIP * is_loop)
        elements += trips * sum(size for _, size in inner)
    return launches, elements


def _elements(equation: Equation) -> float:
    """Indexing and selecting cost what they move, and not the size of their array."""
    name = equation.primitive.name
    if name == "dot_general":
        products = math.prod(product_sizes(equation)) / _PRODUCTS_PER_ELEMENT
        return max(products, *map(size_of, equation.invars))
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return max(map(size_of, equation.invars[1:]), default=0)
    if name in _FREE or name.startswith("dy2st_"):
        return 0
    reads_all = "slice" not in name and name != "gather"
    return max(map(size_of, [*equation.outvars, *equation.invars[:reads_all]]), default=0)
