"""What fair shares give a light client, and what they cost, on the real scheduler.

    python -m benchmarks.fairness MODEL TRACE [-tp 4 ...]

The trace gives the lengths, and is replayed as `vllm-spyre plan` does it. All times are modelled.
`benchmarks.fairness_served` measures the same on a real server.
"""

import argparse
import random
from itertools import accumulate, cycle

import numpy as np

from harness.cards import modelled_card
from vllm_spyre.config.limits.costs import ROOFLINE
from vllm_spyre.tools.planner.replay import Replay, frozen_heap, max_tokens_of
from vllm_spyre.tools.planner.senders import Sender
from vllm_spyre.tools.planner.trace import Entry, read_trace

BATCH, CHATS = 2000, 200  # requests


def sent_by(senders, entries):
    return [entry._replace(sender=s) for entry, s in zip(entries, cycle(senders), strict=False)]


def replay(card, costs, trace, until=None):
    with frozen_heap():
        run = Replay(card, costs, trace)
        for done in run.run():
            if until and done >= until:
                break
    return run.record


def card_seconds(record):
    return record.columns()["seconds"].sum()


def light_client(card, costs, batch, chats, name):
    """The chats arrive at random, all within the first half of the batch's time."""
    rng, span = random.Random(0), card_seconds(replay(card, costs, batch)) / 2
    arrivals = accumulate(rng.expovariate(len(chats) / span) for _ in chats)
    chats = [chat._replace(arrival=at) for chat, at in zip(chats, arrivals, strict=True)]
    idle = replay(card, costs, chats)
    as_one = replay(card, costs, batch + chats)
    fair = replay(card, costs, sent_by([Sender("batch")], batch) + sent_by([Sender("chat")], chats))
    alone, queued, shared = (
        np.percentile(record.first_token_waits[-len(chats) :], 99)
        for record in (idle, as_one, fair)
    )
    target = 2 * alone + costs.prefill_seconds(card.deployment.limits.chunk_size)
    print(
        f"{name}: p99 to the first token {shared:.3f} s (idle {alone:.3f}, target {target:.3f}, "
        f"as one client {queued:.0f}). Card time {card_seconds(fair):.1f} s, "
        f"{card_seconds(fair) / card_seconds(as_one) - 1:+.1%} on one client's. "
        f"{fair.preemptions} preemptions.",
        flush=True,
    )


def weighted(card, costs, first, second, name):
    """Over the first 500 requests to end, while both tenants still have many waiting."""
    trace = sent_by([Sender("three", 3)], first) + sent_by([Sender("one", 1)], second)
    usage = replay(card, costs, trace, until=500).tenants
    print(f"Weights 3 and 1, {name}: {usage['three'].seconds / usage['one'].seconds:.3f} to 1.")


def split(card, costs, trace):
    one = card_seconds(replay(card, costs, trace))
    print(f"The first {len(trace)} requests, at once, at the roofline: {one:.1f} s for one client.")
    for name, tenants in {
        "Two tenants in turn": "ab",
        "Two tenants, 9 to 1": "a" * 9 + "b",
        "Five tenants in turn": "abcde",
        "Each its own client": map(str, range(len(trace))),
    }.items():
        seconds = card_seconds(replay(card, costs, sent_by(map(Sender, tenants), trace)))
        print(f"  {name}: {seconds:.1f} s ({seconds / one - 1:+.1%})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("trace")
    args, flags = parser.parse_known_args()
    card, costs = modelled_card(args.model, *flags)
    trace = [e for e in read_trace(args.trace, 2 * BATCH) if max_tokens_of(e, card) is not None]
    batch, later = trace[:BATCH], trace[BATCH:]
    light_client(card, costs, batch, [Entry(50, 4)] * CHATS, "Chats of 50 tokens and 4")
    light_client(card, costs, batch, later[:CHATS], "Chats from the trace")
    weighted(card, costs, batch, later, "alike")
    weighted(card, costs, batch, [e._replace(output_tokens=8) for e in later], "short answers")
    deployment = card.deployment
    split(card, ROOFLINE.costs_on(deployment, deployment.limits.chunk_size), trace[:500])


if __name__ == "__main__":
    main()
