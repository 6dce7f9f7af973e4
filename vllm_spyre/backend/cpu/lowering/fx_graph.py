"""Records what an FMS decoder does to its tokens, by running its own `forward` on placeholders."""

from functools import cache
from typing import Any

import torch
from fms.modules.attention import MultiHeadAttention, register_attention_op
from fms.modules.layernorm import LayerNormParameterized
from fms.modules.positions import CachedYarnRotaryEmbedding, PositionEncoder, RotaryEmbedding
from torch import fx, nn

from vllm_spyre.backend.cpu.kernels import attention, kv_cache, rowwise
from vllm_spyre.backend.cpu.lowering.modules import PLAIN_LINEARS
from vllm_spyre.backend.cpu.lowering.plan import NoKernelError
from vllm_spyre.models.mixture import Experts

_ROWS, _TOKENS = object(), object()


def trace(model: nn.Module, layers: int, positions: int) -> fx.Graph:
    """Each node's value is a matrix with a row for each token. A module's node targets the module.

    RoPE and attention, which FMS lets us replace, appear as calls of their kernels.
    """
    attentions = [module for module in model.modules() if isinstance(module, MultiHeadAttention)]
    encoders = [module.position_encoder for module in attentions]
    recorded = cache(_RecordedRope)  # layers share their tables
    try:
        for module, encoder in zip(attentions, encoders, strict=True):
            if encoder is not None:
                module.position_encoder = recorded(encoder, module.emb_kq_per_head, positions)
        root = _Step(model, layers)
        graph = _Tracer().trace(root)
    except (fx.proxy.TraceError, NotImplementedError) as error:
        raise NoKernelError(f"all of {type(model).__name__}") from error
    finally:
        for module, encoder in zip(attentions, encoders, strict=True):
            module.position_encoder = encoder
    for node in graph.nodes:
        if node.op == "call_module":
            node.target = root.get_submodule(node.target)
    return graph


class _Step(nn.Module):
    def __init__(self, model: nn.Module, layers: int) -> None:
        super().__init__()
        self.model = model
        self.caches = [(2 * layer, 2 * layer + 1) for layer in range(layers)]  # numbers stand in

    def forward(self, tokens: fx.Proxy, positions: fx.Proxy, features: fx.Proxy) -> Any:
        # A model with no deepstack layers never reads the features.
        options = {"use_cache": True, "attn_name": "cpu_trace", "deepstack_features": features}
        return self.model(tokens, positions, self.caches, **options)[0]


class _Matrix(fx.Proxy):
    """Answers FMS's questions about shapes. Splitting a row into heads moves nothing."""

    shape = (_ROWS, _TOKENS, -1)

    def size(self) -> tuple[object, ...]:
        return self.shape

    def dim(self) -> int:
        return 2  # asked of the tokens only: they are ids

    def view(self, *shape: object) -> "_Matrix":
        if shape[:2] != (_ROWS, _TOKENS):
            raise NoKernelError("a view across tokens")
        return self

    def record(self, kernel: Any, *arguments: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", kernel, (self, *arguments), {})


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Matrix(node, self)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        ours = type(module) in (LayerNormParameterized, Experts, *PLAIN_LINEARS)
        return ours or super().is_leaf_module(module, name)

    def getattr(self, name: str, value: Any, proxies: dict[str, Any]) -> Any:
        return value  # a parameter stays a tensor

    def create_arg(self, argument: Any) -> Any:
        return argument if torch.is_tensor(argument) else super().create_arg(argument)


class _RecordedRope(PositionEncoder):
    def __init__(self, rope: PositionEncoder, head_size: int, positions: int) -> None:
        self._tables = [table.float().contiguous() for table in _rope_tables(rope, positions)]
        self._head_size = head_size
        if any(len(table) < positions or 2 * table.shape[1] != head_size for table in self._tables):
            raise NoKernelError("a RoPE table that leaves out columns or positions")

    def adjusted_qk(self, queries: Any, keys: Any, *_: Any) -> Any:
        return [
            each.record(rowwise.rotate, table, self._head_size)
            for each, table in zip((queries, keys), self._tables, strict=True)
        ]


def _rope_tables(rope: PositionEncoder, positions: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotations of the queries, and of the keys."""
    cpu = torch.device("cpu")
    if isinstance(rope, CachedYarnRotaryEmbedding):  # it also scales queries by their position
        rope.compute_freqs_cis(cpu, positions)
        table = rope.cached_freqs[cpu.index]
        scales = rope._get_llama_4_attn_scale(torch.arange(len(table)))
        return table * scales[:, None, None, None], table
    if not isinstance(rope, RotaryEmbedding) or rope.rope_type in ("ntk", "yarn"):
        raise NoKernelError("its position encoding")
    alpha = rope.compute_freqs_cis(cpu, positions)
    return (rope.cached_freqs[cpu.index][alpha],) * 2


def _store(keys: _Matrix, values: _Matrix, *caches: int, **_: Any) -> tuple[int, ...]:
    keys.record(kv_cache.store, values, *caches)
    return caches * 2


def _attend(queries: _Matrix, *arguments: Any, **options: Any) -> fx.Proxy:
    key_cache, value_cache, _heads, kv_heads, _dropout, scale = arguments
    sinks, window = options.get("sinks"), options.get("sliding_window") or 0
    sinks = None if sinks is None else sinks.detach().float()
    return queries.record(attention.attend, key_cache, value_cache, kv_heads, scale, sinks, window)


register_attention_op("cpu_trace", _store, _attend)  # type: ignore[arg-type]
