"""Where the costs of a card's calls come from: a named preset, or a file of measurements."""

import json
from dataclasses import asdict, astuple, dataclass, fields, replace
from pathlib import Path
from statistics import fmean

import msgspec

from vllm_spyre.config.limits.memory_budget import weight_bytes
from vllm_spyre.config.limits.profiles import Positive
from vllm_spyre.deployment import Costs, Placement
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.shapes import BLOCK_SIZE, Limits, PagedLimits

logger = get_logger(__name__)

FILE_VERSIONS = (1, 2)  # the first has no term for attention, and does not say what it measured


@dataclass(frozen=True)
class Preset:
    """A card of a given speed. The evidence for each is given where it is defined."""

    name: str
    about: str
    bytes_per_second: float
    flops: float
    prices_attention: bool = True

    def costs_on(self, placement: Placement, prefill_tokens: int) -> Costs:
        model, cards = placement.model, placement.tensor_parallel
        # An encoder only looks its vocabulary up. A decoder multiplies by it, in its head.
        used = model.parameters - model.layer_embedding_parameters
        if not placement.mode.generates:
            used -= model.vocab_size * model.hidden_size
        read = weight_bytes(placement) * cards * used / model.parameters
        weights = float(f"{read:.3g}") / cards / self.bytes_per_second  # as in 16.3 GB
        flop = prefill_tokens / cards / self.flops  # the time of one for each token of a call
        per_key = 4 * model.layers * model.heads * fmean(c.head_size for c in placement.caches)
        return Costs(
            max(weights, 2 * used * flop),
            weights,
            placement.block_bytes / BLOCK_SIZE / self.bytes_per_second,
            per_key * flop if self.prices_attention else 0.0,
        )


# The card's published bandwidth and peak arithmetic. All evidence puts cards 1.6 to 6 times
# slower, most of all in prefill. Nobody has timed a chunk's attention, which only the others price.
ROOFLINE = Preset("roofline", "the roofline, a best case", 204.8e9, 98.3e12, prices_attention=False)
# An IBM developer's informal timings of one Granite 8B MLP under sendnn: 2.1, 2.3, 2.9 and 5.9 ms
# at 64, 128, 256 and 512 tokens. Under another compiler, sglang-spyre's benchmark of one card
# agrees: 1.9 times the roofline for a decode, and 3.2 times for a chunk.
KERNEL_TIMINGS = Preset("kernel-timings", "inferred from kernel timings", 128e9, 27.5e12)
# Logs in reports 995 and 1030 of sendnn-inference's tracker: 2.2 to 3.3 times the roofline for a
# decode, with inferred counts of cards. The chunk is slowed in the same proportion.
FIELD_LOGS = Preset("field-logs", "inferred from field logs", 81.9e9, 17.4e12)
PRESETS = {preset.name: preset for preset in (ROOFLINE, KERNEL_TIMINGS, FIELD_LOGS)}


class Setup(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a measurement was taken on."""

    tensor_parallel_size: Positive
    prefill_tokens: Positive

    @classmethod
    def of(cls, placement: Placement, limits: Limits) -> "Setup":
        return cls(placement.tensor_parallel, limits.max_prefill_tokens)


@dataclass(frozen=True)
class Measurement:
    name: str
    costs: Costs
    setup: Setup | None = None  # None is taken to be whatever it is used for

    @property
    def about(self) -> str:
        return f"from {self.name}"

    def costs_on(self, placement: Placement, prefill_tokens: int) -> Costs:
        """Other cards and other sizes of call are scaled as the kernel timings scale."""
        if self.setup is None:
            return self.costs
        measured_on = replace(placement, tensor_parallel=self.setup.tensor_parallel_size)
        then = KERNEL_TIMINGS.costs_on(measured_on, self.setup.prefill_tokens)
        now = KERNEL_TIMINGS.costs_on(placement, prefill_tokens)
        terms = zip(astuple(self.costs), astuple(now), astuple(then), strict=True)
        return Costs(*(seconds * (new / old) for seconds, new, old in terms))


CostSource = Preset | Measurement


def read_costs(name: str) -> CostSource:
    """`name` is a preset's, or a file's."""
    if name in PRESETS:
        return PRESETS[name]
    try:
        contents = msgspec.convert(json.loads(Path(name).expanduser().read_bytes()), dict)
        version = msgspec.convert(contents.pop("version", None), int | None, strict=False)
        if version not in FILE_VERSIONS:
            raise ValueError(f'its "version" is {version!r}, and only 1 and 2 are known')
        setup = msgspec.convert(contents.pop("measured_on", None), Setup | None, strict=False)
        if unknown := contents.keys() - {cost.name for cost in fields(Costs)}:
            raise ValueError(f"{', '.join(sorted(unknown))} is not one of the costs")
        return Measurement(name, msgspec.convert(contents, Costs, strict=False), setup)
    except OSError as error:
        raise ConfigError(
            f"The costs {name} cannot be read: {error.strerror}. Name a file from `vllm-spyre "
            f"check --run --save-costs`, or a preset: {', '.join(PRESETS)}."
        ) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{name} is not a costs file, in JSON: {error}") from None


def save_costs(costs: Costs, setup: Setup, path: Path) -> None:
    contents = {"version": FILE_VERSIONS[-1], **asdict(costs), "measured_on": setup}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(contents)) + b"\n")


def scheduler_costs(placement: Placement, limits: Limits) -> Costs | None:
    """Those that the operator gave, if any. A target for the gap cannot do without some."""
    settings = placement.settings
    if not (settings.costs or settings.token_gap_seconds):
        return None
    source = read_costs(settings.costs or KERNEL_TIMINGS.name)
    costs = source.costs_on(placement, limits.max_prefill_tokens)
    if not isinstance(limits, PagedLimits):
        logger.warning(
            "VLLM_SPYRE_COSTS and VLLM_SPYRE_TOKEN_GAP_SECONDS do not change the schedule: they "
            "are for continuous batching."
        )
        return costs
    if isinstance(source, Preset) and not placement.backend.compiles:
        logger.warning(
            "The costs %s are a card's, and not this host's. Set VLLM_SPYRE_COSTS to a file from "
            "`vllm-spyre check --run --save-costs`.",
            source.name,
        )
    if target := settings.token_gap_seconds:
        _check_target(target, source, costs, limits)
    return costs


def emulator_costs(placement: Placement, limits: Limits) -> Costs | None:
    if not (name := placement.settings.emulator_costs):
        return None
    if not placement.backend.paces_calls:
        raise ConfigError(
            "VLLM_SPYRE_EMULATOR_COSTS is for the emulator, and the back end is "
            f"{placement.backend.name}. Unset it, or set VLLM_SPYRE_DYNAMO_BACKEND=emulator."
        )
    try:
        return read_costs(name).costs_on(placement, limits.max_prefill_tokens)
    except ConfigError as error:
        raise ConfigError(f"VLLM_SPYRE_EMULATOR_COSTS: {error}") from None


def share_costs(placement: Placement, limits: Limits, given: Costs | None) -> Costs:
    """Only their ratios matter for fair shares, so a card's serve on any back end."""
    if given and given.prefill_call_seconds and given.decode_call_seconds:
        return given
    return KERNEL_TIMINGS.costs_on(placement, limits.max_prefill_tokens)


def priced(limits: Limits, costs: Costs | None) -> Limits:
    """The limits with which decode batches are cut into calls at these costs."""
    if costs is None or not isinstance(limits, PagedLimits):
        return limits
    most = limits.max_sampled_rows * limits.max_tkv  # more than any step's padding
    tokens = costs.decode_call_seconds / costs.kv_token_seconds if costs.kv_token_seconds else most
    return replace(limits, call_cost=round(min(tokens, most)))


def _check_target(target: float, source: CostSource, costs: Costs, limits: PagedLimits) -> None:
    if not limits.interleave:
        raise ConfigError(
            "VLLM_SPYRE_TOKEN_GAP_SECONDS needs decode steps between chunks, and "
            "VLLM_SPYRE_CP_INTERLEAVE_STEPS=0 forbids them. Unset one."
        )
    least = costs.prefill_seconds(limits.chunk_size) + costs.decode_seconds([BLOCK_SIZE])
    if least > target:
        logger.warning(
            "VLLM_SPYRE_TOKEN_GAP_SECONDS=%g cannot be held while a prompt is prefilled: one chunk "
            "and one decode call take %.3f s, at costs %s.",
            target,
            least,
            source.about,
        )
