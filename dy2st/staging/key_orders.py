"""The order of a dict's keys, which `jax.tree.map` changes and few functions depend on.

A caller's dict is held to its order only once something has needed that. So a training step is not
compiled again for the sorted dicts that it has returned.

Dicts that paths leave in different orders are merged into one. A traced *tag* numbers its true
order, which the host restores in results. Meanwhile its keys stand in descending order, which tells
a library's copy of it from what JAX rebuilds. Whatever could see that order raises `OrderMatters`,
and the function is traced again with such dicts kept apart.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax

from dy2st.errors import Escape
from dy2st.state.shadows import Shadows
from dy2st.values.choices import may_be_missing
from dy2st.values.lazy import Lazy, force
from dy2st.values.protocol import Contents

Keys = frozenset[Hashable]
Path = TypeVar("Path")


class OrderMatters(Escape):
    """The function depends on the order of these keys."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys


def descending(contents: Contents) -> Contents:
    return {key: contents[key] for key in sorted(contents, reverse=True)}


def _runs(keys: Iterable[Hashable], in_order: Callable[[Any, Any], bool]) -> bool:
    return all(itertools.starmap(in_order, itertools.pairwise(keys)))


def _among(obj: Any, keys: Keys) -> list[Hashable]:
    """Those of them that it has, if that is enough to have an order."""
    shared = [key for key in dict.keys(obj) if key in keys]
    return shared if shared[1:] else []


class KeyOrders:
    """What one trace knows of the order of its dicts' keys."""

    def __init__(self, shadows: Shadows, kept_apart: Collection[Keys] | None) -> None:
        """Dicts with the keys that are `kept_apart` merge only if in one order. None means all."""
        self._shadows, self._journal, self._kept_apart = shadows, shadows.journal, kept_apart
        self.merged: set[Keys] = set()
        """The keys of each dict that has a tag."""
        self.tags: dict[int, jax.Array | Lazy] = {}
        """By the id of their dicts."""
        self.by_tag: list[tuple[Hashable, ...]] = []
        self._behind_tags: list[object] = []
        self._foreign: dict[int, Keys | None] = {}
        """For each dict from a library, the keys of the merged dict that it may be a copy of."""

    def may_merge(self, obj: object, contents: Contents) -> bool:
        if type(obj) is not dict or self._kept_apart is None or id(obj) in self._journal.owners:
            return False
        can_be_sorted = {*map(type, contents)} in ({str}, {int})
        has_gaps = any(map(may_be_missing, contents.values()))
        return can_be_sorted and not has_gaps and frozenset(contents) not in self._kept_apart

    def tags_to_merge(
        self, dicts: Mapping[Path, object], contents: Mapping[Path, Contents]
    ) -> dict[Path, jax.Array | int] | None:
        """The tag of each path's dict, or None if they have one order that is known."""
        orders = {path: tuple(parts) for path, parts in contents.items()}
        traced = {path: self._tag(obj) for path, obj in dicts.items()}
        is_known = len({*orders.values()}) == 1 and all(tag is None for tag in traced.values())
        if is_known or not all(self.may_merge(dicts[path], contents[path]) for path in dicts):
            for obj in dicts.values():
                self.hold(obj)
            return None
        self._behind_tags += dicts.values()
        self.by_tag += {*orders.values()} - {*self.by_tag}
        return {
            path: self.by_tag.index(orders[path]) if tag is None else tag
            for path, tag in traced.items()
        }

    def give_tag(self, obj: dict[Any, Any], tag: jax.Array | Lazy) -> None:
        self.tags[id(obj)] = tag
        self.merged.add(frozenset(obj))

    def tag_of_result(self, obj: object) -> jax.Array | None:
        """None if its keys are in their true order.

        No tag is used for a dict of the caller's, which the host gives back itself.
        """
        self._hold_originals(obj)
        tag = self._tag(obj)
        while tag is not None and self._behind_tags:
            self._hold_originals(self._behind_tags.pop())
        return tag

    def need(self, obj: Any) -> None:
        """Call before a use of `obj` that shows or changes the order of its keys, or copies it."""
        if isinstance(obj, dict):
            if self._tag(obj) is not None:
                raise OrderMatters(frozenset(obj))
            self._hold_originals(obj)

    def hold(self, obj: object) -> None:
        """The same for a use that does not guard the keys of a caller's dict by itself."""
        if isinstance(obj, dict):
            self.need(obj)
            self._shadows.guard_keys(obj)

    def note_foreign(self, obj: object) -> None:
        """For what a library has made or changed."""
        if isinstance(obj, dict):
            self._foreign[id(obj)] = self._copied_keys(obj)

    def _tag(self, obj: object) -> jax.Array | None:
        if not self.merged or not isinstance(obj, dict):
            return None
        is_known = self._journal.is_known(obj)
        if keys := self._foreign.get(id(obj)) if is_known else self._copied_keys(obj):
            raise OrderMatters(keys)
        tag: jax.Array | None = force(self.tags.get(id(obj)))
        return tag

    def _copied_keys(self, obj: object) -> Keys | None:
        found = (k for k in self.merged if (own := _among(obj, k)) and _runs(own, operator.gt))
        return next(found, None)

    def _hold_originals(self, obj: object) -> None:
        """Guard the order of each dict of the caller's that a library may have copied to this."""
        if not isinstance(obj, dict):
            return
        if id(obj) not in self._foreign and self._journal.is_known(obj):
            return
        for order, shadows in self._shadows.in_any_order.items():
            own = _among(obj, frozenset(order)) if shadows else []
            is_rebuilt = _runs(own, operator.lt) and own != [key for key in order if key in own]
            while own and shadows and not is_rebuilt:
                self._shadows.guard_keys(shadows.pop())
