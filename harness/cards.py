"""Modelled cards, on which benchmarks replay traces as `vllm-spyre plan` does."""

from vllm_spyre.config.limits.costs import KERNEL_TIMINGS
from vllm_spyre.tools.cli import plan
from vllm_spyre.tools.cli.card_config import planned_config, quiet
from vllm_spyre.tools.cli.engine_args import VerbParser


def modelled_card(model, *flags):
    """The deployment for these flags, and its costs by the kernel timings."""
    parser = VerbParser()
    plan.add_arguments(parser)
    args = parser.parse_verb([model, *flags])
    with quiet(args):
        card = planned_config(args)
    return card, KERNEL_TIMINGS.costs_on(card.deployment, card.deployment.limits.max_prefill_tokens)
