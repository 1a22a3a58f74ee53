"""`torch.compile(model, backend="tch_ops")`: our fused operators where they fit, and Inductor for the rest."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_for_memory_format
from torch.fx import GraphModule, map_arg
from torch.utils._pytree import tree_map_only

from . import functional
from ._acceleration import acceleration
from ._arguments import ints, padded
from ._buffers import write_buffers
from ._patterns import Chain, chain_from, example


def _fused(
    conv: dict[str, Any],
    norm: dict[str, Any] | None,
    residual: Tensor | None,
    activation: str,
    memory_format: torch.memory_format,
) -> tuple[Tensor, ...]:
    """What a chain becomes: its result, and any new running statistics.

    It is traced, so Inductor compiles the arithmetic on the parameters.
    """
    # The model may view the result as it was laid out before.
    x, weight, bias = conv["input"].contiguous(memory_format=memory_format), conv["weight"], conv["bias"]
    window = {name: conv[name] for name in ("stride", "padding", "dilation", "groups")}
    if norm is None:
        return (functional.conv(x, weight, bias, **window, residual=residual, activation=activation),)

    running_mean, running_var, eps = norm["running_mean"], norm["running_var"], norm["eps"]
    if not norm["training"]:
        rest = weight, bias, norm["weight"], norm["bias"], running_mean, running_var
        asks = (tensor is not None and tensor.requires_grad for tensor in (x, residual, *rest))
        if x.dim() == 4 and not (torch.is_grad_enabled() and any(asks)):
            stride, dilation = ints(conv["stride"]), ints(conv["dilation"])
            x, padding = padded(x, list(weight.shape[2:]), stride, conv["padding"], dilation)
            pairs = ([values[0], values[-1]] for values in (stride, padding, dilation))
            settings = *pairs, conv["groups"], eps, residual, activation
            return (torch.ops.tch_ops._conv_batch_norm_eval(x, *rest, *settings),)
        scale = (running_var.to(torch.promote_types(running_var.dtype, torch.float32)) + eps).rsqrt()
        scale = scale if norm["weight"] is None else scale * norm["weight"]
        offset = (-running_mean if bias is None else bias - running_mean) * scale
        offset = offset if norm["bias"] is None else offset + norm["bias"]
        folded = (weight * scale.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)
        offset = offset.to(weight.dtype)
        return (functional.conv(x, folded, offset, **window, residual=residual, activation=activation),)

    ending: dict[str, Any] = {"eps": eps, "residual": residual, "activation": activation}
    if bias is None:
        y, mean, var = functional.conv_batch_norm(x, weight, norm["weight"], norm["bias"], **window, **ending)
    else:
        y = functional.conv(x, weight, bias, **window)
        y, mean, var = functional.batch_norm_act(y, norm["weight"], norm["bias"], **ending)
    if running_mean is None:
        return (y,)
    count, momentum = y.numel() // y.size(1), norm["momentum"]
    statistics = (running_mean, mean), (running_var, var * count / (count - 1))
    return y, *(running * (1 - momentum) + batch * momentum for running, batch in statistics)


def _is_faster(chain: Chain, memory_format: torch.memory_format) -> bool:
    """The rule's verdict, at the sizes of the call that is compiled."""
    y = example(chain.nodes[0])
    conv: dict[str, Any] = {name: map_arg(value, example) for name, value in chain.conv.items()}
    conv = tree_map_only(Tensor, lambda tensor: [*tensor.shape], conv)
    conv = tree_map_only(torch.SymInt, lambda size: size.node.hint, conv)
    x, weight = (
        torch.empty(conv[name], dtype=y.dtype, device="meta", memory_format=memory_format)
        for name in ("input", "weight")
    )
    stride, dilation = ints(conv["stride"], 1), ints(conv["dilation"], 1)
    x, padding = padded(x, conv["weight"][2:], stride, conv["padding"], dilation)
    # Inductor makes one pass of all that follows. Before a batch's norm we spare only that of its statistics.
    has_bias, takes_statistics = conv["bias"] is not None, chain.norm and chain.norm["training"]
    endings = int(len(chain.nodes) > 1 and not (takes_statistics and has_bias))
    settings = stride, padding, dilation, conv["groups"], has_bias, endings, y.requires_grad
    return bool(torch.ops.tch_ops._is_conv_faster(x, weight, *settings, torch.empty(0, device=y.device)))


def _memory_format(y: Tensor) -> torch.memory_format | None:
    formats = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(y.dim(), [])
    # A tensor's own `is_contiguous` may deny it where a size is symbolic.
    fitting = (f for f in [torch.contiguous_format, *formats] if is_contiguous_for_memory_format(y, memory_format=f))
    return next(fitting, None)


def rewrite(module: GraphModule, everything: bool) -> None:
    """Replaces the chains that gain, and with `everything` all of two nodes or more.

    A sum of two convolutions joins one chain, with the other as residual.
    """
    graph, updates = module.graph, {}
    for conv in list(graph.nodes):
        if (chain := chain_from(conv)) is None:
            continue
        last = chain.nodes[-1]
        if (memory_format := _memory_format(example(last))) is None:
            continue
        if not ((everything and last is not conv) or _is_faster(chain, memory_format)):
            continue
        norm = chain.norm and {name: value for name, value in chain.norm.items() if name != "input"}
        with graph.inserting_before(last):
            fused = graph.call_function(_fused, (chain.conv, norm, chain.residual, chain.activation, memory_format))
            result = graph.call_function(operator.getitem, (fused, 0))
        last.replace_all_uses_with(result, propagate_meta=True)
        fused.meta["example_value"] = (example(last),)
        if norm and norm["training"] and norm["running_mean"] is not None:
            updates[fused] = [norm["running_mean"], norm["running_var"]]
        for node in reversed(chain.nodes):
            graph.erase_node(node)
    write_buffers(graph, updates)
    module.recompile()


def compile_graph(module: GraphModule, example_inputs: list[Any], **settings: Any) -> Any:
    """The backend. `settings` are the `mode` and `options` of `torch.compile`, which go to Inductor."""
    rewrite(module, acceleration() == "always")
    inductor = torch._TorchCompileInductorWrapper(settings.get("mode"), settings.get("options"), None)  # type: ignore[no-untyped-call]
    return inductor(module, example_inputs)
