"""Operations on a `Choice`: each is staged once for each of its options."""

from collections.abc import Callable, Iterator
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.logic import as_bool
from dy2st.staging.branches import for_each_option, split
from dy2st.staging.trace import Trace
from dy2st.state.provenance import package_of
from dy2st.state.walk import copied, parts_of, reachable
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.lazy import Lazy, peek
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, FIRST_TWO, Args, Kwargs, Operation, Rank
from dy2st.values.protocol import Contents


def _for_each_option(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda trace, *operands: for_each_option(trace, operands, operation)


_operation: Operation[..., Any]
for _operation in (
    operations.get_attribute,
    operations.set_attribute,
    operations.binary,
    operations.unary,
    operations.length,
    operations.convert,
    operations.call,
):
    _operation.rule(Choice, Rank.CHOICE)(_for_each_option(_operation))
for _operation in (operations.get_item, operations.set_item, operations.contains):
    _operation.rule(Choice, Rank.CHOICE, FIRST_TWO)(_for_each_option(_operation))


@operations.set_item.rule(NumpyArray, Rank.CHOICE)
def _into_an_array(trace: Trace, array: NumpyArray, index: object, value: object) -> Any:
    """A list would keep the choice, but an array converts each option."""
    if not isinstance(value, Choice):
        return DECLINED
    return split(trace, value, lambda option: operations.set_item(array, index, option))


@operations.truth.rule(Choice, Rank.CHOICE)
def _truth(trace: Trace, choice: Choice) -> Any:
    return operations.truth(split(trace, choice, as_bool))


@operations.iterate.rule(Choice, Rank.CHOICE)
def _iterate(trace: Trace, choice: Choice) -> Iterator[Any]:
    merged = split(trace, choice, lambda option: tuple(operations.iterate(option)))
    if isinstance(merged, Choice):
        raise Refusal(Reason.UNKNOWN_CONTENTS, "an iterable")
    return operations.iterate(merged)


@operations.call_with.rule((list, tuple, dict), Rank.CHOICE)
def _in_a_pytree(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """JAX would take a choice between `None` and an array for one leaf."""

    def read(value: Any) -> Contents | None:
        if isinstance(value, Lazy):
            return {0: peek(value)}
        return parts_of(value) if isinstance(value, list | tuple | dict) else None

    values = reachable([args, kwargs], read) if package_of(function) == "jax" else ()
    if (choice := next((v for v in values if isinstance(v, Choice)), None)) is None:
        return DECLINED

    def opened(value: object) -> Contents | None:
        return (
            read(tracking.opened(trace, value)) if isinstance(value, list | tuple | dict) else None
        )

    def call(option: object) -> Any:
        operands = copied(
            (args, kwargs), lambda v: option if v is choice else v, opened, tracking.new
        )
        return operations.call(function, *operands)

    return split(trace, choice, call)
