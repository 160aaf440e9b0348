"""Registered pytrees that no other adapter understands, such as `jax.experimental.sparse.BCOO`."""

from collections.abc import Hashable
from typing import Any

import jax

from dy2st.state.adapters.base import Adapter, Contents, Quote


def _one_level(obj: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(obj, is_leaf=lambda part: part is not obj)


class PytreeAdapter(Adapter):
    mutable = False

    def layout(self, obj: Any) -> Hashable:
        return _one_level(obj)[1]  # type: ignore[no-any-return]

    def read(self, obj: Any) -> Contents:
        return dict(enumerate(_one_level(obj)[0]))

    def create(self, layout: Any, contents: Contents) -> Any:
        return layout.unflatten(contents.values())

    def keys_guard(self, obj: Any, name: str, quote: Quote) -> str | None:
        return f"{quote(self.layout)}({name}) == {quote(self.layout(obj))}"


def pytree_adapter(value: Any) -> Adapter | None:
    return PytreeAdapter() if jax.tree_util.is_tree_node(type(value)) else None
