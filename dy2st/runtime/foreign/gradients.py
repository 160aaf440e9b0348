"""Making a function into one graph before a library differentiates it.

The passes then see all of it. `staging/inner_gradients.py` says when that is needed.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.foreign import library, purity
from dy2st.runtime.objects import tracking
from dy2st.runtime.statements.frames import lambda_body
from dy2st.runtime.statements.loops import while_
from dy2st.staging import inner_gradients
from dy2st.staging.branches import as_one_graph
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters.callables import cell_value
from dy2st.state.wrappers import leads_to_user
from dy2st.values import operations
from dy2st.values.lazy import force
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank

_IN_REVERSE = frozenset(
    "grad value_and_grad vjp jacrev filter_grad filter_value_and_grad filter_vjp".split()
)
"""What JAX, Flax and Equinox call the functions that differentiate their first argument."""


@operations.call_with.rule(FunctionType, Rank.USERS)
def _differentiate(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if getattr(function, "__name__", "") not in _IN_REVERSE or not args:
        return DECLINED
    if type(args[0]) is FunctionType and while_.__name__ in args[0].__code__.co_names:
        inner_gradients.expect_a_loop()
    if not inner_gradients.is_recorded() or not callable(args[0]) or not leads_to_user(args[0]):
        return DECLINED
    recorded = _recorded(args[0])
    trace.journal.register(recorded)
    is_numeric = purity.takes_arrays(function)
    return library.call_library(trace, function, (recorded, *args[1:]), kwargs, is_numeric)


def as_held_by(code: CodeType, cell: CellType) -> CellType:
    """A cell of a library's closure. One that was made outside, by `jax.grad(loss)`, is changed."""
    maker = code.co_qualname.partition(".")[0]
    is_reverse = "custom" not in maker and not _IN_REVERSE.isdisjoint(maker.split("_"))
    if not (is_reverse and inner_gradients.is_recorded()):
        return cell
    held = force(cell_value(cell))
    is_callers = callable(held) and (type(held) is not FunctionType or is_rewritten(held.__code__))
    return tracking.new(CellType(tracking.new(_recorded(held)))) if is_callers else cell


def _recorded(differentiated: Callable[..., Any]) -> Callable[..., Any]:
    def recorded(*args: Any, **kwargs: Any) -> Any:
        function = differentiated  # The frame takes the cells of its thunk for its own.
        return lambda_body(lambda: _call(function, args, kwargs))

    with contextlib.suppress(TypeError, ValueError):
        vars(recorded)["__signature__"] = inspect.signature(differentiated)
    return recorded


def _call(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if (trace := current()) is None:
        return function(*args, **kwargs)
    if not inner_gradients.is_differentiating():
        return operations.call(function, args, kwargs)
    return as_one_graph(trace, lambda: operations.call(function, args, kwargs))
