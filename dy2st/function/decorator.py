"""`to_static`."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax

from dy2st.function.programs import Options
from dy2st.function.static import Static, StaticFunction, StaticObject
from dy2st.staging.bounded_lists import checked_bound
from dy2st.state.wrappers import unwrapped

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
C = TypeVar("C", bound=type)

_ENTRY_POINTS = ("__call__", "forward")

if TYPE_CHECKING:

    class Compiled(Protocol[P, R_co]):
        """How a type checker sees a decorated function: with its own signature."""

        @property
        def code(self) -> str: ...
        @property
        def trace_count(self) -> int: ...
        @property
        def __wrapped__(self) -> Callable[P, R_co]: ...
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
        def jaxpr(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
        def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered: ...
        def explain(self) -> str: ...
        @overload
        def __get__(self, instance: None, owner: type | None = None) -> Self: ...
        @overload
        def __get__(
            self: "Compiled[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
        ) -> "Compiled[Q, R]": ...

    class Decorator(Protocol):
        @overload
        def __call__(self, target: C) -> C: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(self, target: Callable[P, R]) -> Compiled[P, R]: ...
        @overload
        def __call__(self, target: object) -> Any: ...


@overload
def to_static(target: None = None, **options: Any) -> "Decorator": ...
@overload
def to_static(target: C, **options: Any) -> C: ...
@overload
def to_static(target: Callable[P, R], **options: Any) -> "Compiled[P, R]": ...
@overload
def to_static(target: object, **options: Any) -> Any: ...
def to_static(  # type: ignore[misc]
    target: Any = None,
    *,
    input_spec: Any = None,
    full_graph: bool = False,
    donate_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    max_list_length: int | None = None,
) -> Any:
    """Make a function, method, class or model run as one XLA program, with its Python meaning.

    >>> @to_static
    ... def halve_until_small(x):
    ...     while x.max() > 1:
    ...         x = x / 2
    ...     return x

    What cannot be compiled runs in Python with a `FallbackWarning`, or with `full_graph=True` is a
    `ConversionError`. Each call is checked against `input_spec`, a list of `InputSpec`, if there is
    one. Donation and shardings work as they do in `jax.jit`. Under a caller's `jit` or `vmap`, a
    list that grows in a loop needs a `max_list_length`.
    """
    donated = [donate_argnames] if isinstance(donate_argnames, str) else donate_argnames or ()
    bound = checked_bound(max_list_length)
    options = Options(input_spec, full_graph, tuple(donated), in_shardings, out_shardings, bound)
    return (
        functools.partial(_decorate, options=options)
        if target is None
        else _decorate(target, options)
    )


def _decorate(target: Any, options: Options) -> Any:
    target = unwrapped(target) if isinstance(target, Static) else target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_decorate(target.__func__, options))
    if isinstance(target, property) and target.fget:
        return target.getter(_decorate(target.fget, options))
    if isinstance(target, functools.cached_property):
        return type(target)(_decorate(target.func, options))
    if isinstance(target, type):
        return _decorate_class(target, options)
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        _check_donated(target, options)
        return StaticFunction(target, options)
    if callable(target) or callable(getattr(target, "forward", None)):
        _check_donated(target if callable(target) else target.forward, options)
        return StaticObject(target, options)
    raise TypeError(
        "to_static needs a function, a class, or an object with __call__ or forward, "
        f"but the given {type(target).__name__} is not callable"
    )


def _decorate_class(cls: type, options: Options) -> type:
    entries = {
        name: next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        for name in _ENTRY_POINTS
    }
    if not any(entries.values()):
        raise TypeError(
            f"instances of {cls.__name__} are not callable: to_static needs a class with "
            "__call__ or forward, or else goes on its methods"
        )
    for name, entry in entries.items():
        if entry:
            type.__setattr__(cls, name, _decorate(entry, options))
    return cls


def _check_donated(target: Any, options: Options) -> None:
    parameters = inspect.signature(target).parameters if options.donate_argnames else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and (unknown := [n for n in options.donate_argnames if n not in parameters]):
        raise ValueError(f"donate_argnames has {unknown}, but the arguments are {list(parameters)}")
