"""How far a deployment is from what IBM lists as working on a card, in limits and in graphs."""

from collections.abc import Iterator
from dataclasses import astuple

from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.limits.profiles import (
    HOSTS,
    ContinuousEntry,
    Profile,
    continuous_entries,
    static_entries,
)
from vllm_spyre.deployment import (
    FP8,
    NARROW_HEAD,
    WIDE_HEAD,
    Deployment,
    Evidence,
    Mode,
    ModelSpec,
    Placement,
)
from vllm_spyre.errors import ConfigError
from vllm_spyre.shapes import Limits, PagedLimits, ShapeLimits, pick_shape

ADVISED_CHUNKS = range(512, 4096 + 1)


def find_unlisted(
    placement: Placement, limits: Limits, profile: Profile | None, machine: Machine
) -> tuple[str, ...]:
    """A warning for each. Limits that exceed the profile's may be refused instead."""
    if isinstance(limits, PagedLimits):
        findings = [*_paged_limits(placement, limits, profile), *_batching(limits)]
    else:
        findings = [*_shapes(placement, limits, profile)]
    return (*findings, *_graphs(placement, limits), *_real_card(placement, profile, machine))


def _exceeds_profile(placement: Placement, what: str) -> str:
    if placement.settings.require_known_config:
        raise ConfigError(
            f"No profile lists {what}, and VLLM_SPYRE_REQUIRE_KNOWN_CONFIG is set. Choose listed "
            "limits, add a profile through VLLM_SPYRE_MODEL_CONFIG_FILE, or unset the variable."
        )
    return f"No profile lists {what}, so it is not known to work on a card."


def _paged_limits(
    placement: Placement, limits: PagedLimits, profile: Profile | None
) -> Iterator[str]:
    model = f"this model on {placement.tensor_parallel} card(s)"
    entries = continuous_entries(profile, placement.tensor_parallel)
    holding = [entry for entry in entries if entry.max_model_len >= limits.max_model_len]
    listed = sorted({(entry.max_model_len, entry.max_batch) for entry in entries})
    if not holding:
        yield _exceeds_profile(placement, f"{model} with a context of {limits.max_model_len}")
    elif over := min((_excess(limits, entry) for entry in holding), key=len):
        yield _exceeds_profile(placement, f"this model with {' and '.join(over)}")
    elif (limits.max_tkv, limits.max_batch) not in listed:
        pairs = ", ".join(f"{context} x {rows}" for context, rows in listed)
        yield (
            f"IBM has not listed a context of {limits.max_tkv} with {limits.max_batch} rows for "
            f"{model}, and its compiler has failed on contexts shorter than listed ones. Listed, "
            f"as context x rows: {pairs}."
        )


def _excess(limits: PagedLimits, entry: ContinuousEntry) -> list[str]:
    known = {
        "max_batch": entry.max_batch,
        "max_volume": entry.max_volume or entry.max_batch * entry.max_model_len,
        "num_blocks": entry.known_blocks,
    }
    return [f"{name} over {most}" for name, most in known.items() if vars(limits)[name] > most]


def _shapes(placement: Placement, limits: ShapeLimits, profile: Profile | None) -> Iterator[str]:
    model = f"this model on {placement.tensor_parallel} card(s)"
    listed = [entry.shape for entry in static_entries(profile, placement.tensor_parallel)]
    others = [shape for shape in limits.static_shapes if shape not in listed]
    if larger := [shape for shape in others if not pick_shape(listed, *astuple(shape))]:
        yield _exceeds_profile(placement, f"{model} with shape {', '.join(map(str, larger))}")
    elif others:
        yield (
            f"IBM has not listed the shape {', '.join(map(str, others))} for {model}. "
            f"Listed: {', '.join(map(str, listed))}."
        )


def _graphs(placement: Placement, limits: Limits) -> Iterator[str]:
    """Settings that give the compiler something that IBM's plugin never gives it."""
    model = placement.model
    unproven = "IBM's plugin has no such graph, so it is unproven on a card."
    if model.evidence is not Evidence.IBM_GRAPHS:
        yield f"This {model.architecture} is unproven on a card. Its evidence: {model.evidence}."
    if placement.dtype != model.card_dtype:
        yield f"--dtype {placement.dtype} casts this {model.card_dtype} reranker. {unproven}"
    if not placement.mode.generates:
        return
    if placement.head_size != model.card_head_size:
        yield (
            "This model's heads are widened from 64 to 128, since the card's compiler has refused "
            "heads of 64. IBM's plugin does so only for Granite Vision 3, so for this model it is "
            "unproven on a card. VLLM_SPYRE_WIDEN_HEADS=0 turns it off."
        )
    elif placement.head_size == NARROW_HEAD:
        fix = "unset VLLM_SPYRE_WIDEN_HEADS" if model.can_widen_heads else "choose another model"
        yield f"The card's compiler has refused heads of 64, as these are. If it does here: {fix}."
    elif placement.head_size != WIDE_HEAD:
        yield f"IBM lists no decoder with heads of {placement.head_size}, only of {WIDE_HEAD}."
    if placement.masks_experts:
        yield f"Under VLLM_SPYRE_MASKED_EXPERTS, {masking_cost(model)}. {unproven}"
    if placement.refuses_images:
        yield "Only text is served: the card has no attention in both directions, for its images."
    if placement.adapters:
        yield (
            "--enable-lora adds an input and matmuls to the graphs, and nobody has compiled them "
            "for a card. `vllm-spyre check --run` tests each adapter."
        )
    if model.outgrows_window(limits.max_model_len) and not model.has_sinks:
        yield f"A context over {model.sliding_window} takes Granite SWA's attention. {unproven}"
    if (placement.kv_dtype == FP8) != model.fp8_weights:
        yield f"--kv-cache-dtype gives the KV cache another format than the weights. {unproven}"


def masking_cost(model: ModelSpec) -> str:
    assert model.experts
    used = model.parameters - model.experts.unused_parameters(model.hidden_size)
    return (
        f"each token passes through all {model.experts.count} experts in place of "
        f"{model.experts.chosen}, which is {model.parameters / used:.1f} times the arithmetic"
    )


def _batching(limits: PagedLimits) -> Iterator[str]:
    if limits.max_drafts:
        yield "IBM has not listed speculative decoding. Start-up tests that drafts are exact."
    if limits.chunk_size not in ADVISED_CHUNKS:
        yield f"IBM has not listed chunks of {limits.chunk_size}. It advises 512 to 4096."


def _real_card(placement: Placement, profile: Profile | None, machine: Machine) -> Iterator[str]:
    """Findings that do not apply to the emulator."""
    if not placement.backend.needs_sendnn:
        return
    if placement.mode is Mode.STATIC:
        yield (
            "IBM's plugin has dropped static decoding, so today's compiler may not take it. Set "
            "VLLM_SPYRE_USE_CB=1 for continuous batching, which IBM runs."
        )
    hosts = profile.hosts if profile else HOSTS
    if machine.architecture not in hosts:
        yield (
            f"IBM has not listed this model on {machine.architecture} hosts. "
            f"Listed: {', '.join(hosts)}."
        )


def evidence_for(deployment: Deployment) -> Evidence:
    """The family's, unless a setting leads away from the graphs that were compared."""
    model = deployment.model
    if deployment.mode is Mode.STATIC:
        return Evidence.NEW_OPERATORS  # today's plugin compiles no such attention
    departures = (
        deployment.adapters is not None,
        model.outgrows_window(deployment.limits.max_model_len) and not model.has_sinks,
        deployment.head_size != model.card_head_size,
        deployment.mode.generates and (deployment.kv_dtype == FP8) != model.fp8_weights,
        deployment.dtype != model.card_dtype,
    )
    if model.evidence is Evidence.IBM_GRAPHS and deployment.backend.compiles and any(departures):
        return Evidence.IBM_OPERATORS
    return model.evidence
