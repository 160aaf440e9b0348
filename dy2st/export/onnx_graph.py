"""Edits to the graph that jax2onnx writes."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

_MAX_POOLED_AXES = 3


def _node(operation: str, inputs: list[str], output: str, **attributes: Any) -> Any:
    helper = importlib.import_module("onnx.helper")
    return helper.make_node(operation, inputs, [output], **attributes)


def _graphs(graph: Any) -> Iterator[Any]:
    """A graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _set_nodes(graph: Any, nodes: list[Any]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def rename(graph: Any, input_names: list[str], output_names: list[str]) -> None:
    """Name the inputs and outputs through `Identity` nodes, as one value may be several of them."""
    for inner in _graphs(graph):  # First move jax2onnx's own names out of the way.
        for value in (*inner.input, *inner.output, *inner.value_info, *inner.initializer):
            value.name = "/" + value.name
        for node in inner.node:
            for names in (node.input, node.output):
                names[:] = ["/" + name if name else "" for name in names]
    first, last = [], []
    for value, name in zip(graph.input, input_names, strict=True):
        first.append(_node("Identity", [name], value.name))
        value.name = name
    for value, name in zip(graph.output, output_names, strict=True):
        last.append(_node("Identity", [value.name], name))
        value.name = name
    _set_nodes(graph, [*first, *graph.node, *last])


def lower_pooling_rank(graph: Any) -> None:
    """jax2onnx pools an image over all four of its axes, and runtimes pool over three at most."""
    for inner in reversed(list(_graphs(graph))):
        _set_nodes(inner, [new for node in inner.node for new in _pooling(node) or [node]])


def _pooling(node: Any) -> list[Any] | None:
    """The input is `[1, 1, *shape]`. Two axes that are not pooled take the place of the ones."""
    if node.op_type != "MaxPool":
        return None
    given = {attribute.name: list(attribute.ints) for attribute in node.attribute}
    kernel = given.get("kernel_shape", [])
    rank = len(kernel)
    if rank <= _MAX_POOLED_AXES:
        return None
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = np.reshape(given.get("pads", [0] * 2 * rank), (2, rank))
    idle = [a for a in range(rank) if kernel[a] == strides[a] == 1 and not pads[:, a].any()][:2]
    if len(idle) < 2:
        return None
    pooled = [axis for axis in range(rank) if axis not in idle]
    source, result = node.input[0], node.output[0]
    axes, bare, moved, done, back = (f"{result}/{step}" for step in range(5))
    return [
        _node("Constant", [], axes, value_ints=[0, 1]),
        _node("Squeeze", [source, axes], bare),
        _node("Transpose", [bare], moved, perm=idle + pooled),
        _node(
            "MaxPool",
            [moved],
            done,
            kernel_shape=[kernel[axis] for axis in pooled],
            strides=[strides[axis] for axis in pooled],
            dilations=[dilations[axis] for axis in pooled],
            pads=pads[:, pooled].ravel().tolist(),
        ),
        _node("Transpose", [done], back, perm=np.argsort(idle + pooled).tolist()),
        _node("Unsqueeze", [back, axes], result),
    ]
