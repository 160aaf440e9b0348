"""NumPy and SciPy. The staged forms of their functions are in the folder `numpy`."""

from typing import Any

from dy2st.host.streams import STREAM_TYPES
from dy2st.state.libraries import PureLibrary
from dy2st.state.provenance import module_of
from dy2st.values.protocol import Contents


class Numpy(PureLibrary):
    """All is pure but its files, its options, its random streams and iterators that write."""

    packages = ("numpy",)
    impure = tuple(
        "fromfile tofile memmap dump seterr printoptions set_printoptions "
        "nditer nested_iters".split()
    )
    takes_numbers = has_open_objects = True

    def is_pure(self, function: object) -> bool:
        is_outside = module_of(function).startswith(("numpy.random", "numpy.lib._npyio_impl"))
        return not is_outside and super().is_pure(function)


class Scipy(PureLibrary):
    """Its solvers and distributions are objects that a call may change."""

    packages = ("scipy",)
    impure = tuple(
        "rvs random random_array rand resample differential_evolution basinhopping dual_annealing "
        "bootstrap permutation_test monte_carlo_test kmeans kmeans2".split()
    )
    has_stateful_objects = has_open_objects = may_reach_outside = True

    def is_pure(self, function: object) -> bool:
        is_outside = module_of(function).startswith(("scipy.io", "scipy.stats._qmc"))
        return not is_outside and super().is_pure(function)

    def state_of(self, obj: object) -> Contents | None:
        """Its attributes, but for the random stream that each distribution has."""
        if not (hasattr(obj, "__dict__") or hasattr(obj, "__slots__")):
            return None
        state: Any = object.__getstate__(obj)
        tables = state if isinstance(state, tuple) else [state]  # The second has the slots.
        parts = {name: part for table in tables if table for name, part in table.items()}
        return {name: part for name, part in parts.items() if type(part) not in STREAM_TYPES}
