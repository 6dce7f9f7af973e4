"""The limits of continuous batching."""

from dataclasses import replace

from packaging.version import Version

from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits.cache_groups import group_layers
from vllm_spyre.config.limits.machine import UNRELEASED, Machine
from vllm_spyre.config.limits.memory_budget import memory_budget, memory_of_a_rank
from vllm_spyre.config.limits.profiles import ContinuousEntry, Profile, continuous_entries
from vllm_spyre.config.limits.sizing import CARD_MAX_CONTEXT, Sizing, report_unread_limits
from vllm_spyre.deployment import FP8, Placement
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.settings import COMPILER_LIMITS, read_compiler_limit
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, round_up

logger = get_logger(__name__)

DEFAULT_CHUNK_SIZE = 512
DEFAULT_MAX_NUM_SEQS = 32
DEFAULT_HOST_KV_BYTES = 4 * 2**30
UNLISTED_VOLUME = 131072
# For a model or a count of cards that no profile lists.
DEFAULT_ENTRY = ContinuousEntry(1, CARD_MAX_CONTEXT, max_batch=32, max_volume=UNLISTED_VOLUME)
OLD_SENDNN_BLOCKS = 2080  # all that torch_sendnn held before 1.0.3


def size_paged(
    base: Placement, flags: Flags, machine: Machine, profile: Profile | None
) -> Sizing[PagedLimits]:
    """Take the length that was asked for, or else the longest at which everything fits."""
    if flags.enable_chunked_prefill is False:
        raise ConfigError(
            "--no-enable-chunked-prefill cannot be served: continuous batching always prefills in "
            "chunks. Remove the flag. --max-num-batched-tokens sets their size."
        )
    report_unread_limits(machine.environ, *COMPILER_LIMITS)
    entry, origin = _card_entry(base, flags, profile)
    length, source = _default_length(base, flags, entry, origin)
    return _longest_that_fits(_Sizer(base, flags, machine, entry, origin), length, source)


def _longest_that_fits(sizer: "_Sizer", length: int, source: str) -> Sizing[PagedLimits]:
    try:
        return sizer.at(length, source)
    except _TooLong as error:
        shorter = (sizer.try_at(shorter, "what fits") for shorter in _shorter_lengths(length))
        fitting = next(filter(None, shorter), None)
        if fitting is None:
            raise ConfigError(f"{error} No shorter --max-model-len fits either.") from None
        longest = fitting.limits.max_model_len
        if sizer.flags.max_model_len is not None:
            raise ConfigError(f"{error} Or use --max-model-len {longest}, which fits.") from None
        logger.warning("Serving %d tokens of context, not %d. %s", longest, length, error)
        return fitting


class _TooLong(ConfigError):
    """A fault that a shorter context may cure."""


def _shorter_lengths(length: int) -> list[int]:
    """Descending, in whole blocks while short and in whole default chunks beyond."""
    fine = range(BLOCK_SIZE, DEFAULT_CHUNK_SIZE, BLOCK_SIZE)
    coarse = range(DEFAULT_CHUNK_SIZE, length, DEFAULT_CHUNK_SIZE)
    return [shorter for shorter in (*fine, *coarse) if shorter < length][::-1]


def _card_entry(
    base: Placement, flags: Flags, profile: Profile | None
) -> tuple[ContinuousEntry | None, str]:
    """The profile's first entry that holds the flags. One with too few rows will do, as a step
    can make several calls."""
    if not base.backend.compiles:
        return None, "default"
    if (flags.max_model_len or 0) > CARD_MAX_CONTEXT:
        raise ConfigError(
            f"--max-model-len {flags.max_model_len} is beyond the card's compiler. "
            f"Use {CARD_MAX_CONTEXT} or less."
        )
    listed = continuous_entries(profile, base.tensor_parallel)
    entries = [entry for entry in listed if entry.max_model_len >= (flags.max_model_len or 0)]
    if profile and entries:
        entry = min(entries, key=lambda entry: entry.max_batch < (flags.max_num_seqs or 0))
        return entry, f"profile {profile.name}"
    return DEFAULT_ENTRY, "default"


def _default_length(
    base: Placement, flags: Flags, entry: ContinuousEntry | None, origin: str
) -> tuple[int, str]:
    if flags.max_model_len is not None:
        return flags.max_model_len, "--max-model-len"
    # Past its window, a model without sinks has another graph than IBM's, so the default stops
    # there. --max-model-len can go further.
    keeps_to_window = base.backend.compiles and not base.model.has_sinks
    caps = [
        (flags.longest_context, "the model"),
        (base.model.sliding_window if keeps_to_window else None, "the model's sliding window"),
        (entry and entry.max_model_len, origin),
    ]
    return min(((cap, source) for cap, source in caps if cap), key=lambda pair: pair[0])


class _Sizer:
    """Works out every other limit from a context length."""

    def __init__(
        self,
        base: Placement,
        flags: Flags,
        machine: Machine,
        entry: ContinuousEntry | None,
        origin: str,
    ) -> None:
        self.base, self.flags, self.machine = base, flags, machine
        self.entry, self.origin = entry, origin
        # The card's FP8 programs cannot decode a single row.
        self.min_batch = 2 if base.backend.compiles and base.kv_dtype == FP8 else 1

    def try_at(self, length: int, source: str) -> Sizing[PagedLimits] | None:
        try:
            return self.at(length, source)
        except _TooLong:
            return None

    def at(self, length: int, source: str) -> Sizing[PagedLimits]:
        sources = {"max_model_len": source}
        chunk_size, sources["chunk_size"] = self._chunk_size(length)
        max_num_seqs, sources["max_num_seqs"] = _first_set(
            (self.flags.max_num_seqs, "--max-num-seqs"),
            (self.entry.max_batch if self.entry else DEFAULT_MAX_NUM_SEQS, self.origin),
        )
        max_batch, sources["max_batch"] = self._max_batch(max_num_seqs)
        listed_volume = self._listed_volume(length, max_batch)
        max_volume, sources["max_volume"] = self._max_volume(
            length, chunk_size, max_batch, listed_volume
        )
        limits = PagedLimits(
            max_model_len=length,
            max_num_seqs=max_num_seqs,
            max_batch=max_batch,
            max_volume=max_volume,
            num_blocks=0,
            chunk_size=chunk_size,
            listed_volume=listed_volume,
            min_batch=self.min_batch,
            max_drafts=self.flags.num_speculative_tokens,
            call_cost=_call_cost(self.base),
            interleave=self.base.settings.cp_interleave_steps,
        )
        if not self.flags.disable_hybrid_kv_cache_manager:
            limits = replace(limits, groups=group_layers(self.base, limits))
        num_blocks, sources["num_blocks"] = self._num_blocks(limits)
        variables = self.entry.variables if self.entry else {}
        card_variables = {name: str(value) for name, value in variables.items()}
        return Sizing(replace(limits, num_blocks=num_blocks), sources, card_variables)

    def _variable(self, name: str) -> tuple[int | None, str]:
        return read_compiler_limit(name, self.machine.environ), name

    def _chunk_size(self, length: int) -> tuple[int, str]:
        flag = self.flags.max_num_batched_tokens
        size, source = _first_set(
            self._variable("VLLM_DT_CHUNK_LEN"),
            (flag, "--max-num-batched-tokens"),
            (min(DEFAULT_CHUNK_SIZE, round_up(length, BLOCK_SIZE)), "default"),
        )
        if flag not in (None, size):
            raise ConfigError(
                f"VLLM_DT_CHUNK_LEN={size} and --max-num-batched-tokens {flag} both set the chunk "
                "size, but disagree. Remove one."
            )
        if size % BLOCK_SIZE:
            raise ConfigError(
                f"The chunk size is {size} (from {source}), but must be a multiple of "
                f"{BLOCK_SIZE}. Use {round_up(size, BLOCK_SIZE)}."
            )
        if self.base.backend.compiles and round_up(length, size) > CARD_MAX_CONTEXT:
            raise _TooLong(
                f"Chunks of {size} pad {length} tokens past the card's {CARD_MAX_CONTEXT}. "
                f"Give {source} a power of two."
            )
        return size, source

    def _max_batch(self, max_num_seqs: int) -> tuple[int, str]:
        rows = max(max_num_seqs * (1 + self.flags.num_speculative_tokens), self.min_batch)
        max_batch, source = _first_set(
            self._variable("VLLM_DT_MAX_BATCH_SIZE"),
            (
                self.entry.max_batch if self.entry and self.entry.max_batch < rows else None,
                self.origin,
            ),
            (rows, "max_num_seqs"),
        )
        if max_batch < self.min_batch:
            raise ConfigError(f"FP8 decodes two rows at least, but {source} allows one. Use 2.")
        return max_batch, source

    def _listed_volume(self, length: int, max_batch: int) -> int:
        """The limit that IBM's plugin compiles for. It is part of the graph cache's key."""
        if (entry := self.entry) is None:
            return 0
        if (length, max_batch) == (entry.max_model_len, entry.max_batch):
            return entry.max_volume or 0
        return entry.max_volume or UNLISTED_VOLUME

    def _max_volume(
        self, length: int, chunk_size: int, max_batch: int, listed: int
    ) -> tuple[int, str]:
        whole = max_batch * round_up(length, chunk_size)
        volume, source = _first_set(
            self._variable("VLLM_DT_MAX_BATCH_TKV_LIMIT"),
            (listed if listed and listed < whole else None, self.origin),
            (whole, "max_batch x max_model_len"),
        )
        needed = max(self.min_batch * round_up(length, BLOCK_SIZE), round_up(length, chunk_size))
        if volume < needed:
            raise _TooLong(
                f"One request of {length} tokens needs a volume of {needed}, but {source} allows "
                f"{volume}. Raise VLLM_DT_MAX_BATCH_TKV_LIMIT."
            )
        return volume, source

    def _num_blocks(self, limits: PagedLimits) -> tuple[int, str]:
        base, flags = self.base, self.flags
        # The compiler wants a multiple of its largest batch, which is never below 2.
        step = max(limits.max_batch, 2) if base.backend.compiles else 1
        # Warm-up fills a batch.
        fewest = round_up(max(_blocks_to_hold(1, limits), 1 + limits.min_batch), step)
        block_bytes = base.block_bytes + limits.groups.padding
        budget = memory_budget(base, limits)
        room = max(base.memory - budget.total, 0) // block_bytes // step * step

        by_bytes = flags.kv_cache_memory_bytes and flags.kv_cache_memory_bytes // block_bytes
        asked, source = _first_set(
            (flags.num_gpu_blocks_override, "--num-gpu-blocks-override"),
            (by_bytes, "--kv-cache-memory-bytes"),
            self._default_blocks(limits, step, fewest),
        )
        blocks = asked // step * step
        if blocks != asked:
            source += f": {asked}, rounded down to a multiple of the largest batch"
        if blocks < fewest:
            raise _TooLong(
                f"One request of {limits.max_model_len} tokens needs a KV cache of {fewest} blocks "
                f"({fewest * block_bytes} bytes), but there are {blocks} (from {source}). "
                "Raise that."
            )
        if flags.num_gpu_blocks_override is None and flags.kv_cache_memory_bytes is None:
            cap = room
            if not base.backend.has_own_memory and flags.gpu_memory_utilization is None:
                cap = min(room, DEFAULT_HOST_KV_BYTES // block_bytes)
            if cap < blocks:
                blocks, source = max(cap, fewest), "memory"
        if blocks > room:
            needed = replace(budget, kv_cache=blocks * block_bytes)
            fix = f"Use --num-gpu-blocks-override {room}" if room >= fewest else "Add memory"
            if base.encoder_cache_size > limits.max_model_len:
                fix += ", lower --encoder-cache-size"
            if budget.weights < base.memory:
                fix += ", or lower --max-num-seqs or --max-num-batched-tokens"
            raise _TooLong(
                f"Each rank needs {needed} for {limits.max_model_len} tokens of context, but has "
                f"{memory_of_a_rank(base)}. {fix}."
            )
        return blocks, source

    def _default_blocks(self, limits: PagedLimits, step: int, fewest: int) -> tuple[int, str]:
        wanted = round_up(_blocks_to_hold(limits.max_num_seqs, limits), step)
        if self.entry:
            release = Version(self.machine.sendnn_version or UNRELEASED).release
            known = self.entry.known_blocks
            if (0, 0, 0) < release < (1, 0, 3):
                known = min(known, OLD_SENDNN_BLOCKS)
            if self.entry.num_blocks or known < wanted:
                return max(known // step * step, fewest), self.origin
        return max(wanted, fewest), "max_num_seqs x max_model_len"


def _blocks_to_hold(requests: int, limits: PagedLimits) -> int:
    """At their full length, beside the pad block."""
    return -(-(1 + requests * limits.blocks_of_a_request) // len(limits.groups))


def _call_cost(base: Placement) -> int:
    """The card's price on every back end, so that all of them get the card's schedule."""
    model, ranks = base.model, base.tensor_parallel
    if base.backend.compiles:
        head_size, has_fp8_cache = base.head_size, base.kv_dtype == FP8
    else:
        head_size, has_fp8_cache = model.card_head_size, model.fp8_weights or base.kv_dtype == FP8
    read = model.parameters - model.layer_embedding_parameters
    weights = read * (1 if model.fp8_weights else 2) // ranks
    width = sum(layer.width for layer in model.caches_on(ranks, head_size))
    token = 2 * width * (1 if has_fp8_cache else 2)
    return weights // token


def _first_set(*candidates: tuple[int | None, str]) -> tuple[int, str]:
    """The first value that is set, and where it came from."""
    return next((value, source) for value, source in candidates if value is not None)
