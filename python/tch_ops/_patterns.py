"""Finds convolution + batch norm + residual + activation in the graphs that Dynamo captures."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
ADDITIONS = (operator.add, torch.add, "add")
ADDITIONS_IN_PLACE = (operator.iadd, "add_")
ACTIVATIONS = {
    "relu": (F.relu, torch.relu, torch.relu_, "relu", "relu_"),
    "relu6": (F.relu6,),
    "silu": (F.silu,),
    "hardswish": (F.hardswish,),
}


@dataclass
class Chain:
    """Nodes of which each but the last is used by the next alone."""

    nodes: list[Node]
    conv: dict[str, Any]
    norm: dict[str, Any] | None = None
    residual: Node | None = None
    activation: str = "none"
    inputs: list[Node] = field(default_factory=list)


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def _has_sizes_from_values(node: Node) -> bool:
    """Nothing can be asked of such a size, as after a mask or a non-maximum suppression."""
    return any(has_free_unbacked_symbols(example(own)) for own in [node, *node.all_input_nodes])


def _conv_signature(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> None:
    """That of PyTorch's convolutions, which as built-ins have none to inspect."""


def _arguments(function: Callable[..., Any], node: Node) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _next(chain: Chain) -> Node | None:
    users = list(chain.nodes[-1].users)
    return users[0] if len(users) == 1 and users[0].op in ("call_function", "call_method") else None


def _residual(node: Node, y: Node) -> Node | None:
    """The other term, if `node` adds one like `y` to it and writes to nothing else."""
    is_sum = node.target in ADDITIONS or (node.target in ADDITIONS_IN_PLACE and node.args[0] is y)
    others = [term for term in node.args if term is not y]
    if not is_sum or node.kwargs or len(node.args) != 2 or len(others) != 1 or not isinstance(others[0], Node):
        return None
    if _has_sizes_from_values(node):
        return None
    term, own = example(others[0]), example(y)
    is_alike = torch.is_tensor(term) and (term.dtype, term.device, term.shape) == (own.dtype, own.device, own.shape)
    return others[0] if is_alike else None


def _activation(node: Node) -> str | None:
    if node.target is F.hardtanh:
        bounds = _arguments(F.hardtanh, node)
        return "relu6" if (bounds["min_val"], bounds["max_val"]) == (0, 6) else None
    if node.target is F.gelu:
        return "gelu" if node.kwargs in ({}, {"approximate": "none"}) else None
    return next((name for name, targets in ACTIVATIONS.items() if node.target in targets), None)


def storages(nodes: list[Node]) -> set[StorageWeakRef]:
    values = torch.utils._pytree.tree_leaves([example(node) for node in nodes])
    return {StorageWeakRef(value.untyped_storage()) for value in values if torch.is_tensor(value)}  # type: ignore[no-untyped-call]


def _can_wait_for(chain: Chain, last: Node) -> bool:
    """Whether the chain gives the same when all of it runs at `last`: no mode changes and no input is written to."""
    node, read = chain.nodes[-1].next, storages(chain.inputs)
    while node is not last:
        if node.op.startswith("call_"):
            may_write = node.target not in CONVOLUTIONS
            if example(node) is None or (may_write and read & storages(node.all_input_nodes)):
                return False
        node = node.next
    return True


def _extend(chain: Chain, node: Node) -> bool:
    if not _can_wait_for(chain, node):
        return False
    chain.inputs += [other for other in node.all_input_nodes if other is not chain.nodes[-1]]
    chain.nodes.append(node)
    return True


def chain_from(conv: Node) -> Chain | None:
    """The longest chain that starts at this node, if it is a convolution of a batch that our operators take."""
    if conv.op != "call_function" or conv.target not in CONVOLUTIONS or _has_sizes_from_values(conv):
        return None
    chain, y = Chain([conv], _arguments(_conv_signature, conv), inputs=conv.all_input_nodes), example(conv)
    is_plain = type(y) is torch._subclasses.FakeTensor and y.is_floating_point() and y.device.type in ("cpu", "cuda")
    if not is_plain or y.dim() != example(chain.conv["weight"]).dim() or y.numel() == 0:
        return None

    if (node := _next(chain)) and node.target is F.batch_norm and node.args[:1] == (conv,) and _extend(chain, node):
        chain.norm = _arguments(F.batch_norm, node)
    if (node := _next(chain)) and (residual := _residual(node, chain.nodes[-1])) and _extend(chain, node):
        chain.residual = residual
    if (node := _next(chain)) and (activation := _activation(node)) and _extend(chain, node):
        chain.activation = activation
    return chain
