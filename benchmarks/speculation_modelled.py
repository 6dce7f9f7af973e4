"""What a draft model gives each user of a card, on the real scheduler.

    python -m benchmarks.speculation_modelled MODEL

Requests are replayed as `vllm-spyre plan` does it, at the kernel timings. All times are modelled.
"""

import argparse
import json
from itertools import product

from harness.cards import modelled_card
from vllm_spyre.tools.planner.replay import Replay, frozen_heap
from vllm_spyre.tools.planner.report import Report
from vllm_spyre.tools.planner.trace import Entry

CARDS, USERS = (1, 4), (1, 4, 16, 32)
SPEEDS, ACCEPTANCES = (67, 250), (0.7, 0.8)
DRAFTS = {"method": "draft_model", "model": "any", "num_speculative_tokens": 4}
REQUEST, TURNS = Entry(prompt_tokens=256, output_tokens=256), 8


def tokens_per_second(model, cards, users, *flags):
    """Of each user, who sends a request as soon as the last has ended. Prefills count."""
    sizes = "--tensor-parallel-size", cards, "--max-num-seqs", users, "--max-model-len", 2048
    card, costs = modelled_card(model, *map(str, (*sizes, *flags)))
    trace = [REQUEST] * (users * TURNS)
    replay = Replay(card, costs, trace)
    for _ in replay.run():
        pass
    report = Report.of(replay.record, trace)
    return report.generated_tokens / report.modelled_elapsed_seconds / users


@frozen_heap()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="A folder with config.json, or a hub name.")
    model = parser.parse_args().model
    drafters = list(product(SPEEDS, ACCEPTANCES))
    titles = ["Cards", "Users", "No drafts", *(f"{s} a second, at {a}" for s, a in drafters)]
    print(f"| {' | '.join(titles)} |\n|{'--:|' * len(titles)}")
    for cards, users in product(CARDS, USERS):
        plain = tokens_per_second(model, cards, users)
        cells = [str(cards), str(users), f"{plain:.1f}"]
        for speed, acceptance in drafters:
            flags = ["--speculative-config", json.dumps(DRAFTS), "--draft-acceptance", acceptance]
            flags += ["--draft-tokens-per-second", speed]
            drafted = tokens_per_second(model, cards, users, *flags)
            cells.append(f"{drafted:.1f} ({drafted / plain:.2f}x)")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
