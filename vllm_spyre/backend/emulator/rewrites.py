"""Changes to the emulator's own copy of a graph."""

from typing import Any

import torch
from torch import fx

from vllm_spyre.backend.emulator import matrices

DEVICE_METHODS = {
    "spyre.paged_attn_store": "store",
    "spyre.paged_attn_compute": "attend",
    "spyre.paged_attn_compute_with_sinks": "attend",
    "spyre.scaled_paged_attn_store": "store_scaled",
    "spyre.scaled_paged_attn_compute": "attend_scaled",
}


def use_packed(graph: fx.Graph, weight: fx.Node) -> bool:
    """Give the weight's linear layers one more argument in its place. Return whether it has any."""
    layers = [
        node
        for node in weight.users
        if node.target is torch.nn.functional.linear and node.args[1:2] == (weight,)
    ]
    if layers:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            packed = graph.placeholder(f"packed_{weight.name}")
        for node in layers:
            node.target = matrices.linear
            node.update_arg(1, packed)
    return bool(layers)


def hand_attention_to_device(graph: fx.Graph) -> bool:
    """Return whether the graph had any paged operator."""
    with graph.inserting_before():
        device = graph.placeholder("emulated_device")
    for node in graph.nodes:
        if node.op == "call_function" and (method := DEVICE_METHODS.get(str(node.target))):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method(method, (device, *node.args)))
            graph.erase_node(node)
    return bool(device.users)


def compute_in_float32(graph: fx.Graph) -> None:
    """On a CPU, fp16 is slower, and rounds differently from the card's own 16-bit format anyway."""

    def widen(argument: Any) -> Any:
        return torch.float32 if argument is torch.float16 else argument

    for node in graph.nodes:
        node.args = fx.node.map_aggregate(node.args, widen)
        node.kwargs = fx.node.map_aggregate(node.kwargs, widen)


def speed_up_rotations(graph: fx.Graph) -> None:
    """FMS's RoPE is `a.mul(b).sum(5)` over a last dimension of 2, at which torch is slow."""
    for node in graph.find_nodes(op="call_method", target="sum"):
        product: Any = node.args[0]
        is_rope = product.target == "mul" and node.args[1:] == (5,) and not node.kwargs
        if is_rope and all(each.meta["example_value"].shape[5:] == (2,) for each in product.args):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(_dot_of_pairs, product.args))
            graph.erase_node(node)
            graph.erase_node(product)


def _dot_of_pairs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a[..., 0] * b[..., 0]).add_(a[..., 1] * b[..., 1])
