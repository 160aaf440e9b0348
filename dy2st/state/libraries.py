"""The record of what dy2st knows of one library, and the registry of such records.

The records are in `dy2st/libraries/`. Code with no record is the user's, and is rewritten.
"""

import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import NamedTuple

from dy2st.errors import Advice, Reason, Refusal
from dy2st.state.adapters.base import Adapter
from dy2st.values.protocol import Contents

OWN_PACKAGE = __name__.partition(".")[0]


class Versions(NamedTuple):
    """A range of releases, from `first` up to but not including `beyond`."""

    first: str
    beyond: str

    def holds(self, version: str) -> bool:
        return _numbers(self.first) <= _numbers(version) < _numbers(self.beyond)


@functools.cache
def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


class Library:
    """One library. A subclass states only where it differs from these defaults, which are safe:
    its code is not rewritten, each of its functions may be impure, and its objects are opaque."""

    packages: Sequence[str] = ()
    """The names by which it is imported."""
    tested: Versions | None = None
    """If the record uses its internals, the releases that are known to have them."""
    is_steady = True
    """Whether its modules' attributes stay the same, and its context managers only set options."""
    takes_arrays = False
    """Whether it is written for JAX's arrays, and so for tracers."""
    takes_numbers = False
    """Whether its functions give a number for numbers, as those of `math` do."""
    tells_numbers_from_arrays = False
    """Whether it treats a Python number otherwise than an array that holds the same."""
    goes_by_types = False
    """Whether it would take a number's stand-in for some other object, and not fail."""
    has_inert_objects = False
    """Whether those of its objects that have no adapter never change."""
    has_stateful_objects = False
    """Whether a call may change one of its objects that has no adapter, such as a cache."""
    has_open_objects = False
    """Whether those that have no adapter keep their state in attributes, which can be watched."""
    has_inert_bases = False
    """Whether a user's object stays just its attributes if it extends one of its classes."""
    may_reach_outside = False
    """Whether a function that passes for pure may open a file or draw, and is watched."""
    is_watched = False
    """Whether nothing is known of it but what a watch finds, which follows its globals too."""
    is_standard = False
    """Whether it comes with Python. What it does is then taken for the doing of its caller."""
    sees_only_trees = False
    """Whether it takes objects apart as pytrees, and never asks which object one is."""
    can_be_rewritten = False
    """Whether it may be taken for the user's code, where eager mode uses it on NumPy's arrays."""
    keeps_books = False
    """Whether it reaches outside only for its own logs and caches, but for what is `impure`."""

    def untested_version(self) -> str | None:
        """The release that is loaded, if it is outside `tested`."""
        version = self.tested and getattr(sys.modules.get(self.packages[0]), "__version__", None)
        return version if self.tested and version and not self.tested.holds(version) else None

    def is_pure(self, function: object) -> bool:
        """Whether a trace may run it once, for all calls to come."""
        return False

    def is_question(self, function: object) -> bool:
        """Whether it only looks at the outside world, so that each call can ask it beforehand."""
        return False

    def computes(self, function: object) -> bool:
        """Whether it computes with its arguments, rather than only moving them around."""
        moves = getattr(function, "__name__", "") in ("__init__", "__setattr__", "replace")
        return self.takes_arrays and not moves and not isinstance(function, type)

    def is_one_operation(self, function: object) -> bool:
        """Whether eager mode runs it about as quickly as a program would, as `jnp.tanh`."""
        return False

    def converts_numpy(self, function: object) -> bool:
        """Whether it is known never to give back a NumPy array that it was given."""
        return False

    def hands_through(self, function: object) -> bool:
        """Whether a value that comes back from it unchanged was not made a JAX array on the way."""
        return False

    def calls_on_items(self, function: object, place: int | str) -> bool:
        """Whether it only calls the argument at this position or keyword, on the others' items."""
        return False

    def sorts_leaves(self, function: object) -> bool:
        """Whether it splits a tree into arrays and the rest, to which a Python number belongs."""
        return False

    def wraps_stand_in(self, obj: object) -> bool:
        """Whether it is a box around a stand-in, to which its methods pass Python's operations."""
        return False

    def converts(self, function: FunctionType) -> bool:
        """Whether this one function is rewritten all the same, like the user's."""
        return False

    def is_layer_code(self, function: object) -> bool:
        """Whether it gives the same for an object with shared parts as for one with equal parts."""
        return False

    def ignores_key_order(self, function: object, is_option_table: bool) -> bool:
        """Whether the order of a dict's keys shows in nothing that it does but copies of that."""
        return self.sees_only_trees

    def is_transparent(self, hook: FunctionType) -> bool:
        """Whether this `__getattribute__` finds what Python's own would."""
        return False

    def is_housekeeping(self, module: str) -> bool:
        """Whether nothing that this module does, or calls, has a bearing on a result."""
        return False

    def adapter(self, cls: type) -> Adapter | None:
        """For one of its classes, or a subclass of one, that needs an adapter of its own."""
        return None

    def is_plain(self, cls: type) -> bool:
        """Whether an instance of this class of its is just its attributes."""
        return False

    def is_record(self, cls: type) -> bool:
        """Whether such an object holds the user's data, such as a step count, and no settings."""
        return False

    def state_of(self, obj: object) -> Contents | None:
        """For an object that has no adapter, what it holds. A change to that is then noticed."""
        return None

    def is_untrackable(self, cls: type) -> bool:
        """Whether a trace that meets such an object must give up."""
        return False

    def compared_by(self, cls: type) -> str | None:
        """The attribute that is all its `==` looks at, for a setting whose own is slow."""
        return None

    def option_tables(self, cls: type) -> Sequence[str] | None:
        """Not None if it goes only by the values of such an object's options, so that one guard can
        hold them all. The names are of the attributes that are dicts of more options."""
        return None

    def keeps_its_trace(self, function: object) -> bool:
        """Whether it is traced once for all calls to come, as what `jax.jit` gives is."""
        return False

    def error_behind(self, failure: Exception) -> Exception | None:
        """If a program failed in one of its callbacks, the error that it makes of that eagerly."""
        return None

    def public_name(self, function: object) -> str | None:
        """What a user would call it, if its own names do not tell."""
        return None

    def set_up_lazily(
        self,
        function: object,
        args: Sequence[object],
        before: Mapping[int, tuple[object, Contents]],
    ) -> Iterable[object]:
        """After a call, the objects that it may as well find as they were, and set up again.

        `before` has, by id, each object that it was handed, with the parts that this had.
        """
        return ()

    def settings(self) -> Callable[[], Hashable] | None:
        """If its calls depend on something outside their arguments, a function that reads that."""
        return None

    def running(self) -> list[object]:
        """Its hidden arguments: the objects that it now keeps on a stack, for calls to find."""
        return []

    def uses_running(self, function: object, args: Sequence[object]) -> bool:
        """Whether this call may read or change what `running` gives."""
        return False


class PureLibrary(Library):
    """A library whose functions are pure, but for those that it names."""

    impure: Sequence[str] = ()

    def is_pure(self, function: object) -> bool:
        return getattr(function, "__name__", "") not in self.impure


class ArrayLibrary(PureLibrary):
    """A library that is written for JAX, and whose objects are just their attributes."""

    takes_arrays = has_inert_objects = has_inert_bases = True

    def is_plain(self, cls: type) -> bool:
        return True


BY_PACKAGE: dict[str, Library] = {}
ALL: list[Library] = []


def register(*records: Library) -> None:
    """Do it before a trace meets the library, as what a class is taken for is remembered."""
    ALL.extend(records)
    BY_PACKAGE.update({package: record for record in records for package in record.packages})


def usable() -> list[Library]:
    """The records that fit the release that is loaded. A trace that meets another is refused."""
    return [library for library in ALL if not library.untested_version()]


def settings() -> dict[Library, tuple[Callable[[], Hashable], Hashable]]:
    """For each library that has settings, the function that reads them, and what it gives now."""
    return {library: (read, read()) for library in usable() if (read := library.settings())}


def check_version(library: Library) -> None:
    if library.tested and (version := library.untested_version()):
        name, (first, beyond) = library.packages[0], library.tested
        subject = f"{name} {version}, which is outside the tested {name}>={first},<{beyond},"
        raise Refusal(Reason.UNSUPPORTED, subject, None, Advice.VERSION)
