"""Finding the axes of a call's arrays that its `input_spec` leaves free."""

from collections.abc import Iterator
from typing import Any

from dy2st.function.tracing import Invocation
from dy2st.input_spec import InputSpec, has_specs, match_parameters, takes_self


def free_axes(input_spec: Any, invocation: Invocation) -> set[tuple[int, int]]:
    """Each after the id of its array. The call has been checked against the spec."""
    if input_spec is None:
        return set()
    target, args, found = invocation.target, invocation.args, set[tuple[int, int]]()
    try:
        arguments = match_parameters(input_spec, target, int(takes_self(target)))
    except (TypeError, ValueError):  # The spec is that of the method that a model's call leads to.
        return found
    for argument in arguments:
        if argument.position is not None and argument.position < len(args):
            found.update(_free_in(argument.spec, args[argument.position]))
        elif argument.name in invocation.kwargs:
            found.update(_free_in(argument.spec, invocation.kwargs[argument.name]))
    return found


def _free_in(spec: Any, value: Any) -> Iterator[tuple[int, int]]:
    if isinstance(spec, InputSpec):
        yield from ((id(value), axis) for axis, n in enumerate(spec.shape) if type(n) is not int)
    elif has_specs(spec) and isinstance(value, dict if isinstance(spec, dict) else list | tuple):
        for key in spec if isinstance(spec, dict) else range(min(len(spec), len(value))):
            yield from _free_in(spec[key], value[key])
