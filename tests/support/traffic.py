"""Random traffic against a real engine. The driver checks every step, and then every answer.

The long form:  python -m tests.support.traffic --steps 200000
"""

import argparse
import random
import tempfile
from collections import Counter

import harness.environment  # noqa: F401  (it sets variables before torch loads)

# isort: split
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from harness.adapters import lora_requests
from harness.reference import random_tokens
from tests.support.driver import Driver, Solo
from tests.support.stressed_engines import KINDS, POISON, save_poisonable_decoder, start_engine
from vllm_spyre.scheduler.clients import Client
from vllm_spyre.shapes import ShapeLimits

EPISODE_STEPS = 150  # with arrivals; the engine then drains
TENANTS = [Client.for_tenant("busy")] * 4 + [Client.for_tenant("a", 3), Client.for_tenant("b")]
GRAMMARS = [
    {"regex": r"[a-c]{3,30}"},
    {"regex": r"(12|345)+\."},
    {"choice": ["yes", "no", "perhaps"]},
    {"json": {"type": "array", "items": {"type": "boolean"}}},
]
# Each setting's chance, and its values.
SETTINGS = {
    "top_k": (0.2, [1, 3, 40]),
    "top_p": (0.2, [0.3, 0.9]),
    "min_p": (0.1, [0.05, 0.5]),
    "repetition_penalty": (0.2, [0.6, 1.3]),
    "frequency_penalty": (0.1, [-1.0, 0.5]),
    "presence_penalty": (0.1, [-1.0, 1.5]),
    "logit_bias": (0.1, [{7: 4.0}, {7: -100.0, 256: 3.0}]),
    "logprobs": (0.7, [0, 3]),
    "prompt_logprobs": (0.2, [0, 2]),
    "extra_args": (0.03, [{"fail": "add"}, {"fail": "apply"}, {"fail": "nan"}]),
}


class Traffic:
    def __init__(self, llm, solo, seed):
        self.seen = Counter()  # how often each situation came up
        self._llm, self._solo = llm, solo
        self._random = random.Random(seed)
        self._stems = [random_tokens(1024, seed=f"{seed} {stem}") for stem in range(3)]
        self._requests = []
        config = llm.llm_engine.vllm_config
        self._loras = lora_requests(config.additional_config.get("lora_modules", {}))

    def run(self, steps):
        while self.seen["steps"] < steps:
            driver = Driver(self._llm, self._solo)
            self._episode(driver)
            driver.finish()
            self._count(driver)
        return self.seen

    def _episode(self, driver):
        rng = self._random
        pace = rng.choice([0.08, 0.2, 0.4])
        has_priorities = driver.scheduler.scheduler_config.policy == "priority"
        clients = rng.choice([[None], TENANTS, TENANTS])
        for _ in range(EPISODE_STEPS):
            while rng.random() < (pace if driver.live else 0.9) and len(driver.live) < 12:
                priority = rng.randrange(3) * has_priorities
                request, grammar_steps = self._request(driver.limits), rng.choice([0, 0, 1, 5])
                lora = rng.choice([None, *self._loras]) if self._loras else None
                driver.add(*request, priority, grammar_steps, lora, rng.choice(clients))
            if driver.live and rng.random() < pace / 5:
                jobs = list(driver.live.values())
                victims = rng.sample(jobs, min(len(jobs), rng.choice([1, 1, 3])))
                driver.abort(*victims, during_step=rng.random() < 0.5)
            driver.step()

    def _request(self, limits):
        """Most have been sent before, which saves solo runs and finds the prefix cache."""
        rng = self._random
        if len(self._requests) < 8 or rng.random() < 0.25:
            length, new_tokens = self._lengths(limits)
            self._requests.append((self._prompt(length), self._params(new_tokens)))
            return self._requests[-1]
        return rng.choice(self._requests[-40:])

    def _lengths(self, limits):
        rng = self._random
        if isinstance(limits, ShapeLimits):
            shape = rng.choice(limits.static_shapes)
            longest, most = shape.prompt_len, shape.new_tokens
        else:
            longest, most = limits.max_model_len - 1, rng.choice([4, 16, 16, 70])
        near_an_edge = 64 * rng.randint(0, 3) + rng.randint(-4, 2)
        length = rng.choice([near_an_edge, near_an_edge, rng.randint(1, longest + 8)])
        length = min(max(length, 1), longest)
        return length, min(rng.choice([most, rng.randint(1, most)]), limits.max_model_len - length)

    def _prompt(self, length):
        rng = self._random
        shared = rng.choice([0, length, rng.randint(0, length)])
        tail = rng.choices(range(1, rng.choice([4, 256])), k=length - shared)
        prompt = rng.choice(self._stems)[:shared] + tail
        if rng.random() < 0.05:
            prompt[rng.randrange(length)] = POISON
        return prompt

    def _params(self, max_tokens):
        rng = self._random
        settings = {
            name: rng.choice(values)
            for name, (chance, values) in SETTINGS.items()
            if rng.random() < chance
        }
        temperature = rng.choice([0, 0, 0.7, 1.0])
        seed = rng.randrange(2**32) if temperature and rng.random() < 0.9 else None
        if (style := rng.random()) < 0.15:
            settings["structured_outputs"] = StructuredOutputsParams(**rng.choice(GRAMMARS))
        elif style < 0.4:  # so few tokens that drafts often hit
            settings["allowed_token_ids"] = [1, 2, 3]
        elif style < 0.55:
            settings["stop_token_ids"] = rng.sample(range(256), 30)
            settings["min_tokens"] = rng.randint(0, max_tokens)
        return SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed, **settings)

    def _count(self, driver):
        for step in driver.steps:
            self.seen.update(
                steps=bool(step.calls),
                preemptions=len(step.preempted),
                evictions=len(step.preempted) * bool(step.started),
                prefix_hits=sum(map(bool, step.started.values())),
                split_steps=len(step.decodes) > 1 and not step.started,
                batched_steps=len(step.scheduled) > 1,
                drafts=step.drafts,
            )
        for job in driver.jobs:
            self.seen.update(
                requests=1,
                adapted=bool(job.lora and job.tokens),
                aborts=job.aborted,
                failures=job.ending == "error",
                grammars=bool(job.params.structured_outputs and job.tokens),
                scored_prompts=bool(job.tokens and job.output.prompt_logprobs),
                accepted_drafts=max(len(job.tokens) - len(job.heard), 0),
            )


def main():
    kinds = [kind for kind in KINDS if kind not in ("roomy", "short", "solo")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000, help="over all kinds of engine")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", default=kinds)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_poisonable_decoder(folder, num_hidden_layers=1)
        solo = Solo(start_engine(model, "solo", "eager"))
        total = Counter()
        for kind in args.kinds:
            traffic = Traffic(start_engine(model, kind), solo, f"{kind} {args.seed}")
            total += (seen := traffic.run(args.steps / len(args.kinds)))
            print(f"Passed, {kind}: {dict(seen)}", flush=True)
        print(f"Passed in all: {dict(total)}. {solo.ties} answers parted at a tie.")


if __name__ == "__main__":
    main()
