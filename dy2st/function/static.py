"""What `to_static` returns: a static function, one bound to an instance, or a static object."""

import copy
import functools
import inspect
import sys
from types import FunctionType, MethodType
from typing import Any

import jax

from dy2st.errors import ConversionError, Refusal
from dy2st.function.fallback import FunctionCache
from dy2st.function.generators import GeneratorCache
from dy2st.function.programs import Options, Program
from dy2st.function.switch import local_flag, process_flag
from dy2st.function.tracing import Invocation, Tracing, python_function
from dy2st.input_spec import CallCheck
from dy2st.ir import widths
from dy2st.rewrite.source import NotRewritable
from dy2st.staging.records import FIRST_CAPACITY, TraceOptions
from dy2st.state.provenance import Wrapper, is_users

_is_enabled = local_flag.get


class Static(Wrapper):
    """A callable that runs as a compiled program, with the ways to look into it."""

    __slots__ = ()
    _cache: FunctionCache

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        raise NotImplementedError

    @property
    def trace_count(self) -> int:
        """How many programs have been built."""
        return self._cache.trace_count

    @property
    def code(self) -> str:
        """The source with its control flow rewritten."""
        from dy2st.rewrite.display import rewritten_source  # astor is slow to import.

        function = python_function(self._invocation((), {}).target)
        while function and not is_users(function) and hasattr(function, "__wrapped__"):
            function = python_function(function.__wrapped__)
        try:
            if function is None:
                raise NotRewritable("is not written in Python")
            return rewritten_source(function)
        except NotRewritable as why:
            raise ConversionError(f"{self._cache.name} {why}, so it is not rewritten") from None

    def explain(self) -> str:
        """Why each program was built, and what became of each branch and loop."""
        return self._cache.explain()

    def jaxpr(self, /, *args: Any, **kwargs: Any) -> Any:
        """The graph for these arguments. Its inputs are all the outside arrays that it reads."""
        program, inputs = self._inspect(args, kwargs)
        return jax.make_jaxpr(program.flat)(*inputs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """JAX's lowering of that graph."""
        program, inputs = self._inspect(args, kwargs)
        return program.jitted.lower(*inputs)

    def _inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, list[Any]]:
        capacity = self._cache.options.max_list_length or FIRST_CAPACITY
        tracing = Tracing(self._invocation(args, kwargs), TraceOptions(capacity=capacity))
        try:
            program = Program(tracing, self._cache.options.whole())
        except Refusal as refusal:
            raise ConversionError(f"{self._cache.name}: {refusal}") from None
        inputs = tracing.trace.shadows.inputs.values()
        return program, [widths.exact(entry.real, jax.typeof(entry.tracer)) for entry in inputs]


class StaticFunction(Static):
    """A decorated function, with its cache of programs."""

    def __init__(self, target: Any, options: Options) -> None:
        functools.update_wrapper(self, target, updated=())
        if isinstance(target, FunctionType):
            vars(self).update({k: v for k, v in vars(target).items() if k not in vars(self)})
        name = getattr(target, "__qualname__", None) or type(target).__qualname__
        kind = GeneratorCache if inspect.isgeneratorfunction(target) else FunctionCache
        self._cache = kind(name.rpartition("<locals>.")[2], options)
        self._check = _call_check(target, options)
        self._binds = hasattr(type(target), "__get__") and type(target) is not MethodType

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self.__wrapped__
        if self._check is not None:
            self._check(args, kwargs)
        if not _is_enabled(process_flag[0]):
            return target(*args, **kwargs)
        return self._cache.run(target, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not self._binds:
            return self
        method = _new(StaticMethod)
        method._function, method.__self__ = self, instance
        return method

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return Invocation(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is self:
            return self.__qualname__
        return StaticFunction, (self.__wrapped__, self._cache.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StaticFunction":
        target = copy.deepcopy(self.__wrapped__, memo)
        return self if target is self.__wrapped__ else StaticFunction(target, self._cache.options)

    def __repr__(self) -> str:
        return f"<static function {self._cache.name}>"


_new = object.__new__


def _call_check(target: Any, options: Options) -> CallCheck | None:
    return None if options.input_spec is None else CallCheck(options.input_spec, target)


class _FunctionsModule(str):
    """A `__module__` that is this module's for the class, and the function's for an instance."""

    def __get__(self, method: "StaticMethod | None", owner: type | None = None) -> str:
        return self if method is None else method._function.__module__

    def __reduce__(self) -> Any:
        return str, (str(self),)


class StaticMethod(Static):
    """A static function reached through an instance. All instances share its programs."""

    __module__ = _FunctionsModule(__name__)
    __slots__ = ("__self__", "_function")
    __self__: Any
    _function: StaticFunction

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        if function._check is not None:
            function._check((self.__self__, *args), kwargs, bound=True)
        if not _is_enabled(process_flag[0]):
            return function.__wrapped__(self.__self__, *args, **kwargs)
        return function._cache.run(function.__wrapped__, (self.__self__, *args), kwargs)

    @property
    def __wrapped__(self) -> Any:
        return MethodType(self._function.__wrapped__, self.__self__)

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self._function.__doc__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return Invocation(self._function.__wrapped__, (self.__self__, *args), kwargs)

    def __reduce__(self) -> Any:
        return StaticFunction.__get__, (self._function, self.__self__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticMethod) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash((self._function, id(self.__self__)))

    def __repr__(self) -> str:
        return f"<static method {self._cache.name}>"


class StaticObject(Static):
    """A model whose `__call__` and `forward` are static. All else is the model's own."""

    __slots__ = ("__wrapped__", "_cache", "_check", "_forward")
    _check: CallCheck | None
    _forward: StaticFunction | None

    def __init__(self, model: Any, options: Options) -> None:
        forward = getattr(model, "forward", None)
        static = StaticFunction(forward, options) if callable(forward) else None
        cache = FunctionCache(type(model).__name__, options)
        object.__setattr__(self, "__wrapped__", model)
        object.__setattr__(self, "_forward", static)
        object.__setattr__(self, "_cache", static._cache if static else cache)
        # A `__call__` that only hands its arguments on to `forward` has no names for them.
        check = static._check if static else _call_check(model, options)
        object.__setattr__(self, "_check", check)

    def _target(self) -> Any:
        model = self.__wrapped__
        return model if callable(model) else model.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._check is not None:
            self._check(args, kwargs)
        if not _is_enabled(process_flag[0]):
            return self._target()(*args, **kwargs)
        return self._cache.run(self._target(), args, kwargs)

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return Invocation(self._target(), args, kwargs)

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__wrapped__.__doc__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return (
            self._forward
            if name == "forward" and self._forward
            else getattr(self.__wrapped__, name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return StaticObject, (self.__wrapped__, self._cache.options)

    def __repr__(self) -> str:
        return f"<static {self.__wrapped__!r}>"
