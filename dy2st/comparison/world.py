"""All the state that a call can reach, saved so that it can be listed and put back."""

import copy
import functools
import io
import random
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from dy2st.function.writes import set_variable
from dy2st.inspection import print_counts
from dy2st.rewrite.build import cells_of
from dy2st.rewrite.source import nested_code
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Attribute
from dy2st.state.adapters.callables import VALUE
from dy2st.state.adapters.instances import has_default
from dy2st.state.provenance import Wrapper, is_users
from dy2st.state.wrappers import leads_to_user
from dy2st.values.plain import PLAIN, UNBOUND, Marker

Undo = Callable[[], None]


class World:
    """What `roots` lead to: through containers, attributes, closures, globals and classes."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self._undos: list[Undo] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
            *filter(None, [_saved(print_counts)]),
        ]
        self.holders: list[tuple[str, Any, Any, Any]] = []
        """Each JAX array in a mutable object: its path, the object, its key and itself."""
        self.initial = dict(self._walk(self.roots, saves=True))

    def restore(self) -> None:
        for undo in self._undos:
            undo()

    def leaves(self, extra: dict[str, Any] | None = None) -> dict[str, Any]:
        """Each value without parts, by path. A second path to an object names the first."""
        return dict(self._walk(self.roots | (extra or {}), saves=False))

    def _walk(self, roots: dict[str, Any], saves: bool) -> Iterator[tuple[str, Any]]:
        seen: dict[int, str] = {}
        names: set[str] = set()
        namespaces: dict[int, tuple[str, Any]] = {}
        visited: set[tuple[int, str]] = set()
        pending = list(roots.items())
        for path, value in pending:
            value = value.__wrapped__ if isinstance(value, Wrapper) else value
            adapter = adapter_for(value)
            has_identity = isinstance(value, np.ndarray) or (adapter and adapter.mutable)
            is_code = isinstance(value, FunctionType | type | ModuleType)
            if id(value) in seen:
                yield path, _describe(value) if is_code else Shared(seen[id(value)])
                continue
            if has_identity or is_code:
                seen[id(value)] = path
            if saves and (undo := _saved(value)):
                self._undos.append(undo)
            if isinstance(value, FunctionType) and leads_to_user(value):
                pending += [(f"{path}: {name}", cell) for name, cell in cells_of(value).items()]
                pending += [
                    (f"{path} defaults", (value.__defaults__, value.__kwdefaults__, vars(value)))
                ]
                if is_users(value):
                    names.update(
                        name for code in nested_code(value.__code__) for name in code.co_names
                    )
                    namespaces[id(value.__globals__)] = "", value.__globals__
            elif isinstance(value, type | ModuleType) and is_users(value):
                holder = value if isinstance(value, type) else vars(value)
                namespaces.setdefault(id(holder), (value.__name__ + ".", holder))
                pending += [(base.__name__, base) for base in getattr(value, "__bases__", ())]
            elif adapter and not is_code:
                contents = adapter.read(value)
                if is_users(type(value)) and id(type(value)) not in seen:
                    pending.append((type(value).__name__, type(value)))
                pending += [(path + _step(key), part) for key, part in contents.items()]
                if saves and adapter.mutable:
                    arrays = [(k, v) for k, v in contents.items() if isinstance(v, jax.Array)]
                    self.holders += [(path + _step(k), value, k, v) for k, v in arrays]
                if type(value).__name__ != "cell":
                    yield path + " (layout)", _layout(value, contents)
                continue
            yield path, _describe(value)
            # Globals and class attributes matter only if some code names them.
            for prefix, holder in list(namespaces.values()) if is_code else ():
                entries = holder if type(holder) is dict else vars(holder)
                wanted = (
                    names
                    if type(holder) is dict
                    else names | {n for n in entries if callable(entries[n])}
                )
                for name in sorted(wanted):
                    if (id(holder), name) not in visited and name not in ("__dict__", "__class__"):
                        visited.add((id(holder), name))
                        if saves:
                            self._undos.append(
                                functools.partial(_put, holder, name, entries.get(name, UNBOUND))
                            )
                        if name in entries:
                            pending.append((prefix + name, entries[name]))


class Shared(str):
    """Stands for an object that was already listed under this path."""


def _step(key: Any) -> str:
    if type(key) is Attribute:
        return "" if key is VALUE else f".{key.name}"
    return f"[{key!r}]" if type(key) in (*PLAIN, tuple) else f"[<{type(key).__name__}>]"


def _layout(value: Any, contents: dict[Any, Any]) -> str:
    name = type(value).__name__
    items = [_step(key) for key in contents if type(key) is not Attribute]
    if isinstance(value, dict | set):
        return (
            f"{name} of {''.join(items if isinstance(value, dict) else sorted(items)) or 'nothing'}"
        )
    return f"{name} of {len(items)}" if isinstance(value, list | tuple) or items else name


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
        return value.getvalue()
    if isinstance(value, FunctionType | type | ModuleType):
        return f"<{getattr(value, '__qualname__', value.__name__)}>"
    has_value = (
        not has_default(type(value), "__eq__") or type(value) in PLAIN or isinstance(value, Marker)
    )
    return value if has_value or hasattr(value, "name") else f"<{type(value).__name__}>"


def _put(holder: Any, name: str, value: Any) -> None:
    entries = holder if type(holder) is dict else vars(holder)
    if entries.get(name, UNBOUND) is not value:
        set_variable(holder, name, value)


def _saved(value: Any) -> Undo | None:
    """How to put one object back as it is now."""
    if isinstance(value, np.ndarray):
        return functools.partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return functools.partial(setattr, bits, "state", copy.deepcopy(bits.state))
    if type(value) in (io.StringIO, io.BytesIO) and not value.closed:
        return functools.partial(value.__setstate__, value.__getstate__())
    adapter = adapter_for(value)
    if not (adapter and adapter.mutable):
        return None
    contents = adapter.read(value)

    def undo() -> None:
        now = adapter.read(value)
        if list(now) != list(contents) or any(now[key] is not contents[key] for key in now):
            adapter.write(value, contents)

    return undo
