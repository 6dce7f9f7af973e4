"""The shapes and limits of static batching."""

from dataclasses import replace

from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.limits.memory_budget import memory_budget, memory_of_a_rank
from vllm_spyre.config.limits.profiles import Profile, static_entries
from vllm_spyre.config.limits.sizing import CARD_MAX_CONTEXT, Sizing, report_unread_limits
from vllm_spyre.deployment import Placement
from vllm_spyre.errors import ConfigError
from vllm_spyre.settings import Settings, read_compiler_limit
from vllm_spyre.shapes import BLOCK_SIZE, ShapeLimits, StaticShape, round_up

VOLUME = "VLLM_DT_MAX_BATCH_TKV_LIMIT"
DEFAULT_SHAPE = StaticShape(prompt_len=64, new_tokens=20, batch_size=1)


def size_static(
    base: Placement, flags: Flags, machine: Machine, profile: Profile | None
) -> Sizing[ShapeLimits]:
    settings = base.settings
    shapes = shapes_from_variables(
        PROMPT_LENS=(settings.warmup_prompt_lens, DEFAULT_SHAPE.prompt_len),
        NEW_TOKENS=(settings.warmup_new_tokens, DEFAULT_SHAPE.new_tokens),
        BATCH_SIZES=(settings.warmup_batch_sizes, DEFAULT_SHAPE.batch_size),
    )
    longest = min(flags.longest_context, CARD_MAX_CONTEXT if base.backend.compiles else 2**31)
    for shape in shapes:
        if shape.new_tokens < 2:
            raise ConfigError(
                "VLLM_SPYRE_WARMUP_NEW_TOKENS must be at least 2: the compiler needs a decode."
            )
        if shape.prompt_len + shape.new_tokens > longest:
            raise ConfigError(
                f"The static shape {shape} is longer than the {longest} tokens that the model, the "
                "back end or --max-model-len allows. Shorten the shape, or raise that flag."
            )
    source = "VLLM_SPYRE_WARMUP_*" if sets_shapes(settings) else "default"
    return with_shapes(base, shapes, source, flags, machine, profile)


def sets_shapes(settings: Settings) -> bool:
    return any(
        (settings.warmup_prompt_lens, settings.warmup_new_tokens, settings.warmup_batch_sizes)
    )


def shapes_from_variables(**lists: tuple[tuple[int, ...] | None, int]) -> tuple[StaticShape, ...]:
    """Zip each variable's list, or its default where it is unset."""
    counts = {name: len(values) for name, (values, _) in lists.items() if values}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"VLLM_SPYRE_WARMUP_{name} has {n}" for name, n in counts.items())
        raise ConfigError(f"The warm-up lists need one entry for each shape, but {found}.")
    count = max(counts.values(), default=1)
    columns = [values or (default,) * count for values, default in lists.values()]
    shapes = tuple(dict.fromkeys(StaticShape(*row) for row in zip(*columns, strict=True)))
    for shape in shapes:
        if shape.prompt_len % BLOCK_SIZE:
            raise ConfigError(
                f"VLLM_SPYRE_WARMUP_PROMPT_LENS holds {shape.prompt_len}, which is no multiple of "
                f"{BLOCK_SIZE}. Use {round_up(shape.prompt_len, BLOCK_SIZE)}."
            )
    return shapes


def with_shapes(
    base: Placement,
    shapes: tuple[StaticShape, ...],
    source: str,
    flags: Flags,
    machine: Machine,
    profile: Profile | None,
) -> Sizing[ShapeLimits]:
    """Derive the limits from the shapes, and check them against the flags and the memory."""
    limits = ShapeLimits.of(*shapes)
    _refuse_paged_flags(base, limits, flags)
    _check_memory(base, limits)
    _check_volume(shapes, machine)
    sources = {"static_shapes": source, "max_model_len": "static_shapes"}
    sources["max_num_seqs"] = "--max-num-seqs" if flags.max_num_seqs else "static_shapes"
    entries = static_entries(profile, base.tensor_parallel)
    variables = {name: str(value) for entry in entries for name, value in entry.variables.items()}
    limits = replace(limits, max_num_seqs=flags.max_num_seqs or limits.max_num_seqs)
    return Sizing(limits, sources, variables)


def _check_volume(shapes: tuple[StaticShape, ...], machine: Machine) -> None:
    """Shapes set their own limits, so the compiler's variable is only a ceiling."""
    report_unread_limits(machine.environ, VOLUME)
    most = read_compiler_limit(VOLUME, machine.environ)
    for shape in shapes:
        if most and shape.volume > most:
            raise ConfigError(
                f"The shape {shape} has a volume of {shape.volume}, over {VOLUME}={most}. "
                "Raise the variable, or use a smaller shape."
            )


def _refuse_paged_flags(base: Placement, limits: ShapeLimits, flags: Flags) -> None:
    paged_only = {
        "--enable-prefix-caching": flags.enable_prefix_caching,
        "--enable-chunked-prefill": flags.enable_chunked_prefill,
        "--num-gpu-blocks-override": flags.num_gpu_blocks_override,
        "--kv-cache-memory-bytes": flags.kv_cache_memory_bytes,
        "--speculative-config": flags.num_speculative_tokens,
    }
    for flag, value in paged_only.items():
        if value:
            other_fix = ", or set VLLM_SPYRE_USE_CB=1" if base.mode.generates else ""
            raise ConfigError(
                f"{flag} needs the paged KV cache of continuous batching, and this deployment's "
                f"mode is {base.mode}. Remove the flag{other_fix}."
            )
    tokens = limits.max_prefill_tokens
    if (flags.max_num_batched_tokens or tokens) < tokens:
        raise ConfigError(
            f"--max-num-batched-tokens {flags.max_num_batched_tokens} is less than the {tokens} "
            "prompt tokens of the largest static shape. Remove the flag, or use smaller shapes."
        )


def _check_memory(base: Placement, limits: ShapeLimits) -> None:
    def fits(shape: StaticShape) -> bool:
        return memory_budget(base, ShapeLimits.of(shape)).total <= base.memory

    if memory_budget(base, limits).total <= base.memory:
        return
    shape = max(limits.static_shapes, key=lambda shape: (not fits(shape), shape.volume))
    fewer_rows = (replace(shape, batch_size=rows) for rows in range(shape.batch_size - 1, 0, -1))
    lengths = range(shape.prompt_len - BLOCK_SIZE, 0, -BLOCK_SIZE)
    shorter = (replace(shape, prompt_len=length, batch_size=1) for length in lengths)
    smaller = next(filter(fits, (*fewer_rows, *shorter)), None)
    fix = f"The shape {smaller} would fit." if smaller else "No smaller shape fits: add memory."
    raise ConfigError(
        f"With the shape {shape}, each rank needs {memory_budget(base, limits)}, but has "
        f"{memory_of_a_rank(base)}. {fix}"
    )
