"""The record of writes, from which a branch or a loop body is undone and its changes are read."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from dy2st.errors import Reason, Refusal
from dy2st.state.adapters import adapter_for
from dy2st.state.provenance import describe
from dy2st.values.plain import Marker
from dy2st.values.protocol import Contents

_PART = Marker("PART")
SPOILED = Marker("SPOILED")
"""A key of `Contents` whose value says why the rest can no longer be trusted. Most such objects
are never used again, so the refusal waits for a use."""


_never_finalized: list[object] = []
GiveUp = Callable[[str], NoReturn]
"""Has a rolled loop unrolled, for the reason given."""
CHANGES_ITS_ITEMS = "it changes the objects that it goes through"


class Proxy(NamedTuple):
    """What an object stands for: one of the `originals` on each trip. See `kinds/layers.py`."""

    originals: Sequence[object]
    give_up: GiveUp


@dataclass(eq=False)
class Snapshot:
    """The state at one moment, filled in lazily: an object is saved just before it changes."""

    time: int
    saved: dict[int, tuple[Any, Contents]] = field(default_factory=dict)
    fixed: dict[int, GiveUp] = field(default_factory=dict)
    """The objects that must not change while it is in force, by id."""


class Journal:
    """Knows when each object was born, and saves it before it changes.

    An object born after a snapshot needs no saving for it. A merged copy has *twins*: the objects
    that it may be at run time. Writing to one spoils the others.
    """

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._births: dict[int, tuple[Any, int]] = {}
        self._spoiled: dict[int, Refusal] = {}
        self._origins: dict[int, set[Hashable]] = {}
        self._twins: dict[Hashable, dict[int, Any]] = {}
        self.owners: dict[int, Any] = {}
        """The object of each `__dict__` that the user's code has got hold of."""
        self.made_anew: set[int] = set()
        """The ids of atoms that are known only because each call makes its own."""
        self.snapshots: list[Snapshot] = []
        self.last_read: dict[int, int] = {}
        self.prepends: dict[int, list[tuple[int, object]]] = {}
        """When, and in which region, each list got an item in front."""
        self._copies_with_finalizers: list[object] = []
        self._iterators: dict[int, None] = {}
        self._frozen: dict[int, object] = {}
        self.unwritable: dict[int, tuple[object, str]] = {}
        """By id, each object whose change the trace could not follow, and what to call it."""
        self.taken_out: set[int] = set()
        """The ids of the frozen objects that were put together from a buffer, and so are copies."""
        self._tags: dict[Hashable, tuple[int, object]] = {}
        self.put_off: dict[int, Any] = {}
        """For an object with changes that wait beside it, what will `settle` them."""
        self.has_parts = False
        """Whether any copy stands for a part of another object."""
        self.proxies: dict[int, Proxy] = {}

    def now(self) -> int:
        return next(self._clock)

    def register(self, obj: Any, time: int = 0) -> bool:
        """Note that `obj` was made at that time, or just now. Returns False if it was known."""
        if id(obj) in self._births:
            return False
        self._births[id(obj)] = obj, time or self.now()
        if hasattr(type(obj), "__next__"):
            self._iterators[id(obj)] = None
        return True

    def iterators(self) -> list[Any]:
        return [self._births[key][0] for key in self._iterators]

    def unreferenced_iterators(self) -> list[Any]:
        """Those that nothing but the journal holds, and that Python would have freed."""
        # One reference is the journal's, and one is the argument.
        keys = [key for key in self._iterators if sys.getrefcount(self._births[key][0]) == 2]
        return [self._births[key][0] for key in keys]

    def forget(self, iterator: object) -> None:
        del self._births[id(iterator)], self._iterators[id(iterator)]
        for table in (self._spoiled, self._origins, self.last_read, self.prepends):
            table.pop(id(iterator), None)

    def register_outside(self, obj: Any) -> None:
        self._births[id(obj)] = obj, 0

    def register_copy(self, obj: object) -> None:
        """Note that dy2st made `obj` as a copy. It shares its original's resources, so its
        `__del__` must never run."""
        if hasattr(type(obj), "__del__"):
            self._copies_with_finalizers.append(obj)
            _never_finalized.append(obj)

    def close(self) -> None:
        """Empty the copies that live for ever, which would keep the caller's objects alive."""
        for obj in self._copies_with_finalizers:
            self.restore(obj, {})

    def is_known(self, obj: Any) -> bool:
        return id(obj) in self._births

    def birth(self, obj: Any) -> int:
        return self._births.get(id(obj), (None, 0))[1]

    def owner(self, value: object) -> Any:
        """The object whose `__dict__` it is, if any."""
        return self.owners.get(id(value))

    def objects(self) -> list[Any]:
        return [obj for obj, _ in self._births.values()]

    def read(self, obj: Any, snapshot: Snapshot | None = None) -> Contents:
        if snapshot and id(obj) in snapshot.saved:
            return snapshot.saved[id(obj)][1]
        self.need_original(obj, "it keeps one of the objects that it goes through")
        adapter = adapter_for(obj)
        contents = adapter.read(obj) if adapter else {}
        if id(obj) in self._spoiled:
            contents[SPOILED] = self._spoiled[id(obj)]
        return contents

    def restore(self, obj: Any, contents: Contents) -> None:
        """Set the contents without recording it."""
        self._spoiled.pop(id(obj), None)
        if SPOILED in contents:
            contents = dict(contents)
            self._spoiled[id(obj)] = contents.pop(SPOILED)
        if adapter := adapter_for(obj):
            adapter.write(obj, contents)

    def protect(self, obj: Any) -> None:
        """Save `obj`, which may be about to change, in each snapshot that needs it."""
        obj = self.owners.get(id(obj), obj)
        birth, contents = self.birth(obj), None
        for snapshot in () if id(obj) in self.proxies else self.snapshots:
            if id(obj) in snapshot.fixed:
                snapshot.fixed[id(obj)](CHANGES_ITS_ITEMS)
            if birth < snapshot.time and id(obj) not in snapshot.saved:
                contents = self.read(obj) if contents is None else contents
                snapshot.saved[id(obj)] = obj, contents

    def need_original(self, obj: object, why: str = "it asks which object an item is") -> None:
        """Call before a use of `obj` for which a proxy would not do."""
        if id(obj) in self.proxies:
            self.proxies[id(obj)].give_up(why)

    def behind(self, obj: object) -> Sequence[object]:
        """The objects that it is a proxy for, if any."""
        return self.proxies[id(obj)].originals if id(obj) in self.proxies else ()

    def freeze(self, obj: object) -> None:
        """A buffer holds a copy of its contents, which a write to it would not reach."""
        self.need_original(obj)
        self._frozen[id(obj)] = obj

    def tag_of(self, value: object) -> int:
        """A number that stands for the value throughout the trace."""
        self.need_original(value)
        key = (type(value), value) if type(value) in (str, bytes) else id(value)
        return self._tags.setdefault(key, (len(self._tags), value))[0]

    def check_writable(self, obj: object) -> None:
        if id(obj) in self.unwritable:
            raise Refusal(Reason.UNSUPPORTED, f"writing to {self.unwritable[id(obj)][1]}")

    def before_write(self, obj: Any) -> None:
        self.check(obj)
        self.need_original(obj, CHANGES_ITS_ITEMS)
        self.check_writable(obj)
        if id(obj) in self._frozen:
            subject = f"{describe(obj)} in a list that arrays grow or reorder"
            raise Refusal(Reason.UNCERTAIN_ALIAS, subject)
        self.protect(obj)
        for origin in self._origins.get(id(obj), ()):
            for twin in self._twins[origin].values():
                if twin is not obj and id(twin) not in self._spoiled:
                    self.spoil(twin, Refusal(Reason.UNCERTAIN_ALIAS, describe(twin)))

    def spoil(self, obj: Any, refusal: Refusal) -> None:
        self.protect(obj)
        self._spoiled.setdefault(id(obj), refusal)

    def check(self, obj: Any) -> None:
        """Call before any use of `obj`."""
        if id(obj) in self.put_off:
            self.put_off[id(obj)].settle()
        if id(obj) in self._spoiled:
            raise self._spoiled[id(obj)]

    def link(self, copy: Any, kept: Iterable[Any], replaced: Iterable[Any], path: Hashable) -> None:
        """Note that at run time `copy` may be the very same object as one of the others.

        `kept` objects live on beside it. `replaced` ones live on only in their copies on `path`.
        """
        origins = self._origins.setdefault(id(copy), set())
        kept, replaced = list(kept), list(replaced)
        if any(id(obj) in self._frozen for obj in (*kept, *replaced)):
            self.freeze(copy)
        for obj in (obj for obj in (*kept, *replaced) if id(obj) in self.unwritable):
            self.unwritable[id(copy)] = copy, self.unwritable[id(obj)][1]
        if any(id(obj) in self.taken_out for obj in (*kept, *replaced)):
            self.taken_out.add(id(copy))
        for obj in (obj for obj in kept if id(obj) in self.put_off):
            self._spoiled[id(copy)] = Refusal(Reason.UNKNOWN_CONTENTS, describe(obj))
        for obj in kept:
            self._origins.setdefault(id(obj), set()).add(id(obj))
            self._twins.setdefault(id(obj), {})[id(obj)] = obj
            origins |= self._origins[id(obj)]
        for obj in replaced:
            origins |= {(id(obj), path), *self._origins.get(id(obj), ())}
        for origin in origins:
            self._twins.setdefault(origin, {})[id(copy)] = copy

    def link_part(self, copy: object, wholes: list[Any]) -> None:
        """Note that `copy` stands for a part of one of the others, which live on beside it."""
        self.has_parts = True
        self.link(copy, wholes, (), None)
        self._origins[id(copy)].add(mark := (_PART, id(copy)))
        self._twins[mark] = {id(copy): copy}

    def may_be_part(self, obj: object) -> bool:
        return any(type(origin) is tuple and origin[0] is _PART for origin in self.origins(obj))

    def origins(self, obj: object) -> set[Hashable]:
        """Twins have one of these in common. That of an object which lives on is its id."""
        return self._origins.get(id(obj), set())

    def twins(self, obj: Any) -> set[int]:
        """The ids of the other objects that `obj` may be."""
        found = {key for origin in self._origins.get(id(obj), ()) for key in self._twins[origin]}
        return found - {id(obj)}

    def may_alias(self, a: Any, b: Any) -> bool:
        if id(a) in self._frozen and id(b) in self._frozen and type(a) is type(b):
            return True
        return not self.origins(a).isdisjoint(self.origins(b))
