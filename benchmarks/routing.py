"""What routing by prefix gains over vLLM's balancer, which sees only load.

    python -m benchmarks.routing MODEL TRACE

The trace is replayed on the real scheduler, as `vllm-spyre plan` does it. All times are modelled.
"""

import argparse
from unittest import mock

from harness.cards import modelled_card
from vllm_spyre.tools.planner.arrivals import at_rate
from vllm_spyre.tools.planner.replay import Replay, frozen_heap, max_tokens_of
from vllm_spyre.tools.planner.report import Report
from vllm_spyre.tools.planner.times import Clock
from vllm_spyre.tools.planner.trace import read_trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("trace", help="With arrival times and shared prefixes.")
    parser.add_argument("--limit", type=int, default=2000, help="Take so many of its requests.")
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 2], help="Requests a second.")
    args = parser.parse_args()
    card, costs = modelled_card(args.model, "-tp", "4")
    requests = read_trace(args.trace, args.limit, Clock(is_rescaled=True))
    served = [entry for entry in requests if max_tokens_of(entry, card) is not None]
    prompt_tokens = sum(entry.prompt_tokens for entry in served)
    print(f"{len(served):,} of {len(requests):,} requests fit, on {args.replicas} replicas.")
    print("Rate  Balancer  Hit rate  Chunks  Card s  First token s: p50    p90    p99", flush=True)
    for rate in args.rates:
        trace = at_rate(requests, rate)
        for name, by_prefix in (("load", False), ("prefix", True)):
            with mock.patch.object(Replay, "routes_by_prefix", by_prefix), frozen_heap():
                replay = Replay(card, costs, trace, args.replicas)
                for _ in replay.run():
                    pass
            report = Report.of(replay.record, trace)
            waits = report.modelled_first_token_seconds
            print(
                f"{rate:4g}  {name:8}  {report.cached_prompt_tokens / prompt_tokens:8.1%}"
                f"  {report.prefill_calls:6,}  {report.modelled_seconds:6,.0f}"
                f"  {waits['p50']:18.2f}  {waits['p90']:5.1f}  {waits['p99']:5.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
