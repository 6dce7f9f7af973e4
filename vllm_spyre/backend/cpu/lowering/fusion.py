"""Turns a traced decoder into a list of kernel calls, fusing what one kernel can do."""

import operator
from functools import cache
from typing import Any

from fms.modules.layernorm import LayerNormParameterized
from torch import fx, nn

from vllm_spyre.backend.cpu.kernels import attention, kv_cache, rowwise
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.kernels.weights import format_of
from vllm_spyre.backend.cpu.lowering.experts import plan_experts
from vllm_spyre.backend.cpu.lowering.modules import PLAIN_LINEARS
from vllm_spyre.backend.cpu.lowering.plan import Cache, Columns, Layers, NoKernelError, Place, Plan
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.models.loading.deepstack import add_features
from vllm_spyre.models.mixture import Experts


class Fusion(Plan):
    """`embedded` holds `embedding(tokens) * input_scale`."""

    def __init__(self, graph: fx.Graph, head_size: int) -> None:
        super().__init__()
        self._scratch = cache(attention.scratch)  # layers share it
        self.input_scale = 1.0
        self._head_size = head_size
        self._values: dict[fx.Node, Columns] = {}
        self._absorbed: set[fx.Node] = set()
        for node in graph.nodes:
            if node not in self._absorbed and node.op != "placeholder":
                self._lower(node)

    def _lower(self, node: fx.Node) -> None:
        target: Any = node.target
        arguments: list[Any] = [
            self._values.get(each) if isinstance(each, fx.Node) else each for each in node.args
        ]
        if node.op == "output":
            self.result = arguments[0]
        elif type(target) is nn.Embedding and not self._values:
            node, self.input_scale = self._absorb_scale(node)
            self.embedded = self._new(node, target.embedding_dim)
        elif type(target) in PLAIN_LINEARS:
            self._linear(node, arguments[0])
        elif type(target) is Experts:
            node, addend = self._absorb_residual(node)  # a shared expert's result, if there is one
            node, scale = self._absorb_scale(node)
            node, residual = self._absorb_residual(node)
            source, for_router = arguments
            mixed = self._new(node, source.width)
            plan_experts(self, target, source, for_router, mixed, addend, scale, residual)
        elif _is_rms_norm(target):
            weight, size = target.weight.detach().float(), target.normalized_shape
            self._rowwise(rowwise.rms_norm, node, *arguments, weight, size, target.eps)
        elif target is rowwise.rotate:
            self._rowwise(target, node, *arguments)
        elif target is add_features:
            hidden, _, level = arguments
            self.deepstack_features[level] = features = Columns.new(hidden.width)
            self._rowwise(rowwise.add, node, hidden, features)
        elif target is kv_cache.store:
            keys, values, *caches = arguments
            self.call(target, keys, values, *map(Cache, caches), self._head_size, Place(caches[0]))
        elif target is attention.attend:
            queries, keys, values, kv_heads, *options = arguments
            scratch = self._scratch(queries.width // self._head_size // kv_heads, self._head_size)
            options = [Cache(keys), Cache(values), kv_heads, *options, self._head_size, *scratch]
            self._rowwise(target, node, queries, *options, Place(keys))
        else:
            raise NoKernelError(node.name if node.op != "call_module" else type(target).__name__)

    def _linear(self, node: fx.Node, source: Columns) -> None:
        siblings = [user for user in node.all_input_nodes[0].users if _is(user, *PLAIN_LINEARS)]
        modules: Any = tuple(sibling.target for sibling in siblings)
        self._absorbed.update(siblings)
        if len(set(map(format_of, modules))) == 1 and (product := self._absorb_gate(siblings)):
            target = self._new(product, modules[0].out_features)
            self.linear(Layers(modules, Activation.SWIGLU), source, target)
        elif len(siblings) > 1:
            self._values.update(zip(siblings, self.side_by_side(modules, source), strict=True))
        else:
            node, scale = self._absorb_scale(node)
            node, residual = self._absorb_residual(node)
            target = self._new(node, modules[0].out_features)
            self.linear(Layers(modules), source, target, scale, residual)

    def _absorb_gate(self, linears: list[fx.Node]) -> fx.Node | None:
        """silu(first) * second"""
        gate, product = _only_user(linears[0]), _only_user(linears[-1])
        if len(linears) != 2 or gate is None or product is None or not _is(gate, nn.SiLU):
            return None
        if product.target is not operator.mul or _only_user(gate) is not product:
            return None
        self._absorbed.update((gate, product))
        return product

    def _absorb_scale(self, node: fx.Node) -> tuple[fx.Node, float]:
        user = _only_user(node)
        if user is not None and user.target in (operator.mul, operator.truediv):
            factor = user.args[1]
            if isinstance(factor, int | float):
                self._absorbed.add(user)
                return user, float(factor if user.target is operator.mul else 1 / factor)
        return node, 1.0

    def _absorb_residual(self, node: fx.Node) -> tuple[fx.Node, Columns | None]:
        user = _only_user(node)
        if user is not None and user.target is operator.add:
            for residual in self._values.keys() & user.all_input_nodes:
                self._absorbed.add(user)
                return user, self._values[residual]
        return node, None

    def _rowwise(self, kernel: Any, node: fx.Node, source: Columns, *arguments: Any) -> None:
        self.call(kernel, source, self._new(node, source.width), *arguments)

    def _new(self, node: fx.Node, width: int) -> Columns:
        readers: Any = [user.target for user in node.users]
        only_linears = readers and all(type(reader) in PLAIN_LINEARS for reader in readers)
        self._values[node] = Columns.only_for(readers) if only_linears else Columns.new(width)
        return self._values[node]


def _is(node: fx.Node, *module_types: type) -> bool:
    return type(node.target) in module_types


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_rms_norm(module: Any) -> bool:
    return (
        type(module) is LayerNormParameterized
        and module.elementwise_scale
        and not (module.use_mean or module.elementwise_shift)
        and module.normalized_shape % processor().lanes == 0
    )
