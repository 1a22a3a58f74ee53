"""Writes all of a graph's running statistics at its end. Inductor would launch three kernels for each batch norm."""

import operator
from collections import Counter

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ._patterns import example, storages


def _write(buffers: list[Tensor], values: list[Tensor]) -> None:
    torch._foreach_copy_(buffers, values)


def _private_inputs(graph: Graph) -> set[Node]:
    """Those that one node reads, under any name."""
    inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    names = Counter(storage for node in inputs for storage in storages([node]))
    return {node for node in inputs if len(node.users) == 1 and all(names[own] == 1 for own in storages([node]))}


def write_buffers(graph: Graph, updates: dict[Node, list[Node]]) -> None:
    """Each key gives its result, and then new values for these buffers. The batch counters join them."""
    private, last_buffers, last_values = _private_inputs(graph), [], []
    for node, buffers in updates.items():
        with graph.inserting_before(node.next):
            values = [graph.call_function(operator.getitem, (node, 1 + i)) for i in range(len(buffers))]
            if private.issuperset(buffers):
                last_buffers += buffers
                last_values += values
            else:
                graph.call_function(_write, (buffers, values))
    if not last_buffers:
        return
    for node in graph.find_nodes(op="call_method", target="add_"):
        counter, *terms = node.args
        is_counter = counter in private and example(counter).dtype == torch.long
        if is_counter and terms == [1] and not (node.users or node.kwargs):
            node.target = "add"
            last_buffers.append(counter)
            last_values.append(node)
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_write, (last_buffers, last_values))
