"""What the user asked for: one of the inputs of `resolve`."""

from dataclasses import dataclass

GIVEN_KEY = "spyre_given_flags"  # in vLLM's additional_config
OFFLINE_KEY = "spyre_offline"  # there too, if the config is for LLM(...)
ABSENT_CARDS_KEY = "spyre_absent_cards"  # there too, if the config is for another host's cards


@dataclass(frozen=True)
class LoRAFlags:
    max_lora_rank: int
    max_loras: int | None
    max_cpu_loras: int | None
    modules: dict[str, str]  # by name: each one's stamp
    highest_rank: int  # among those
    on_vocabulary: bool = False  # whether any of those adapts the embedding or the head


@dataclass(frozen=True)
class Flags:
    """Named as vLLM names them. None means that the flag was not given."""

    longest_context: int  # the model's own, or --max-model-len
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    encoder_cache_size: int | None = None
    gpu_memory_utilization: float | None = None
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    disable_hybrid_kv_cache_manager: bool = False
    block_size: int | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    tensor_parallel_size: int = 1
    data_parallel_size_local: int = 1
    num_speculative_tokens: int = 0
    pooling: bool = False
    lora: LoRAFlags | None = None
