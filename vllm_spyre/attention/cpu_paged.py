"""Paged attention for the tuned back end."""

from fms.modules.attention import register_attention_op

from vllm_spyre.attention.torch_paged import allocate_layer, attend, store

__all__ = ["allocate_layer"]

register_attention_op("cpu_paged", store, attend)
