"""Memory that a call has made, and whose writes the journal is not told of.

That is a NumPy array with no stand-in (of text, objects or records, masked, a matrix), and what an
object of NumPy's or SciPy's holds. Such code runs for real while tracing, and so cannot be made to
depend on a branch or to repeat in a loop. Its writes are found by comparing, and then refused.
"""

import gc
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dy2st.errors import Reason, Refusal
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.journal import Journal
from dy2st.state.provenance import describe, library_of
from dy2st.state.walk import reachable
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer, NumpyView
from dy2st.values.plain import PLAIN
from dy2st.values.protocol import Contents

_VIEWS = np.ndarray | np.void
"""One record of an array is a view of it."""
_MOST_PARTS = 2000


def memory_of(array: Any) -> Any:
    return memory_of(array.base) if isinstance(array.base, _VIEWS) else array


def objects_in(value: object) -> list[object]:
    """The items of an array of objects, but for plain values."""
    items = value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
    return [item for item in items if type(item) not in PLAIN]


def kept_by(value: object) -> Iterator[object]:
    """What one of NumPy's or SciPy's objects holds, also in fields that are written in C."""

    def read(part: object) -> Contents | None:
        is_open = type(part) in (tuple, list, dict) or library_of(type(part)).has_open_objects
        return dict(enumerate([*gc.get_referents(part), *objects_in(part)])) if is_open else None

    is_holder = library_of(type(value)).has_open_objects and not isinstance(value, np.generic)
    return itertools.islice(reachable([value], read), 1, _MOST_PARTS if is_holder else 1)


def what_is_kept(holder: object) -> str:
    return f"a value that {describe(type(holder))} has kept"


def _contents(array: NDArray[Any]) -> object:
    """The bytes of NumPy's strings of any length only say where they are."""
    plain = np.asarray(array)
    return plain.shape, plain.tolist() if plain.dtype.kind == "T" else plain.tobytes()


@dataclass(eq=False)
class _Watched:
    """An array that owns its memory, or an object's attributes, as they were seen last."""

    obj: Any
    born: int
    parts: list[object] = field(default_factory=list)
    """The arrays and objects among its attributes."""
    changed: int = 0
    """A time before its last change."""
    is_in_use: bool = False
    """Whether the graph or a stand-in relies on what it holds now."""
    is_borrowed: bool = False
    """Whether in eager mode it is the memory of an array that has a stand-in."""

    def __post_init__(self) -> None:
        self.save()

    def save(self) -> None:
        is_owner = isinstance(self.obj, np.ndarray) and memory_of(self.obj) is self.obj
        self.data = np.array(self.obj, subok=False) if is_owner else None
        self.contents = _contents(self.obj) if is_owner else None
        self.attributes = dict(instance_dict(self.obj) or {})

    def has_changed(self) -> bool:
        """An object's attribute that was missing or None is taken to be worked out on demand."""
        now, is_array = instance_dict(self.obj) or {}, isinstance(self.obj, np.ndarray)
        known = (
            (name, old) for name, old in self.attributes.items() if is_array or old is not None
        )
        if any(now.get(name) is not old for name, old in known):
            return True
        return self.data is not None and self.contents != _contents(self.obj)

    def restore(self) -> None:
        if self.attributes:
            vars(self.obj).update(self.attributes)
        if self.data is not None and self.obj.flags.writeable:
            if self.obj.shape != self.data.shape:
                self.obj.resize(self.data.shape, refcheck=False)
            np.asarray(self.obj)[...] = self.data


class Untracked:
    """All such memory of one trace."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._looked = journal, 0
        self._watched: dict[int, _Watched] = {}
        self._stand_ins: dict[int, tuple[object, NumpyBuffer]] = {}

    def note(self, value: Any, holder: object = None) -> None:
        """Watch a value of that kind, which was made just now or together with its `holder`."""
        value = _subject(value)
        is_array = isinstance(value, np.ndarray)
        has_state = instance_dict(value) and library_of(type(value)).has_open_objects
        if id(value) in self._watched or not (is_array or has_state):
            return
        known = self._watched.get(id(holder))
        watched = _Watched(value, known.born if known else self._journal.now())
        self._watched[id(value)] = watched
        held = [*watched.attributes.values(), value.base if is_array else None]
        for part in held:
            self.note(part, value)
        watched.parts += [p for part in held if id(p := _subject(part)) in self._watched]
        self._note_items(watched)
        if known:
            known.parts.append(value)

    def _note_items(self, watched: _Watched) -> None:
        """A library may have made the lists and arrays in an array of objects."""
        for part in reachable(objects_in(watched.obj)):
            if (adapter := adapter_for(part)) and adapter.mutable:
                self._journal.register(part)
            elif isinstance(part, np.ndarray):
                self.note(part, watched.obj)

    def has(self, value: object) -> bool:
        is_view = isinstance(value, _VIEWS) and id(memory_of(value)) in self._watched
        return is_view or id(value) in self._watched

    def stand_in(self, view: NDArray[Any]) -> NumpyBuffer:
        """For a plain array in this memory. Once it is written to, the memory cannot be used."""
        self.use(view, keeps_it=True)
        if id(view) not in self._stand_ins:
            memory, journal = self._watched[id(memory_of(view))], self._journal
            buffer = NumpyBuffer.like(view, view.copy("K"))
            journal.register(memory.obj, memory.born)
            journal.register(buffer, memory.born)
            journal.link(buffer, [memory.obj], (), None)
            if memory.is_borrowed:
                journal.unwritable[id(buffer)] = buffer, "an array that an object has kept"
            self._stand_ins[id(view)] = view, buffer
        return self._stand_ins[id(view)][1]

    def note_kept(self, holder: object, given: Iterable[tuple[NumpyArray, Any]]) -> None:
        """An object such as a `poly1d` keeps the real array that it was given for a stand-in, which
        no later write to that would reach."""
        held = [part for part in kept_by(holder) if isinstance(part, np.ndarray)]
        for array, real in given if held else ():
            while isinstance(array, NumpyView):
                array = array.base
            for part in (part for part in held if np.may_share_memory(part, real)):
                self._journal.unwritable[id(array)] = array, what_is_kept(holder)
                self.note(part)
                memory = self._watched[id(memory_of(part))]
                memory.is_borrowed = memory.is_in_use = True

    def use(self, value: object, keeps_it: bool = False) -> None:
        """Call before it is read. If the graph `keeps_it`, it must not change afterwards."""
        if not self._watched or not self.has(value):
            return
        self.note(value := _subject(value))
        reached, seen = [self._watched[id(value)]], {id(value)}
        for watched in reached:
            self._journal.check(watched.obj)
            if keeps_it and not watched.is_in_use:
                self._look_at(watched, 0)
                watched.is_in_use = True
            reached += [self._watched[id(part)] for part in watched.parts if id(part) not in seen]
            seen.update(map(id, watched.parts))

    def look(self, since: int, may_refuse: bool = True) -> None:
        """Find the changes. One to what is older than `since` is undone and refused."""
        refusals = []
        for watched in [*self._watched.values()]:
            try:
                self._look_at(watched, since)
            except Refusal as refusal:
                refusals.append(refusal)
        if self._watched:
            self._looked = self._journal.now()
        if refusals and may_refuse:
            raise refusals[0]

    def _look_at(self, watched: _Watched, since: int) -> None:
        if not watched.has_changed():
            return
        if watched.born < since or watched.is_in_use:
            watched.restore()
            raise _refusal(watched)
        watched.changed = max(self._looked, watched.born)
        watched.save()
        self._note_items(watched)

    def check_unchanged(self, time: int) -> None:
        """For a path that left at that time, and now goes on."""
        for watched in self._watched.values():
            if watched.born < time < watched.changed:
                raise _refusal(watched)


def _subject(value: object) -> Any:
    """What to watch for it. A view with no attributes is nothing but its memory."""
    return memory_of(value) if isinstance(value, _VIEWS) and not instance_dict(value) else value


def _refusal(watched: _Watched) -> Refusal:
    return Refusal(Reason.OPAQUE_OBJECT, f"{describe(watched.obj)}, which is written to,")
