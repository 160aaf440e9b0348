"""Registered pytrees that no other adapter understands, such as `jax.experimental.sparse.BCOO`."""

from collections.abc import Hashable
from typing import Any

import jax

from dy2st.host.expressions import Code, Source
from dy2st.state.adapters.base import Adapter
from dy2st.values.protocol import Contents


def _one_level(obj: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(obj, is_leaf=lambda part: part is not obj)


class PytreeAdapter(Adapter):
    """Takes an object apart, one level deep, by its own flattening rule."""

    mutable = False

    def layout(self, obj: Any) -> Hashable:
        return _one_level(obj)[1]  # type: ignore[no-any-return]

    def read(self, obj: Any) -> Contents:
        return dict(enumerate(_one_level(obj)[0]))

    def create(self, layout: Any, contents: Contents) -> Any:
        return layout.unflatten(contents.values())

    def keys_guard(self, obj: Any, holder: Source) -> Code | None:
        return Code("{}({}) == {}", self.layout, holder, self.layout(obj))


def pytree_adapter(value: Any) -> Adapter | None:
    return PytreeAdapter() if jax.tree_util.is_tree_node(type(value)) else None
