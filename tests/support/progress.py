"""Random traffic of every feature that can meet in one engine, on a scheduler with no model.

    python -m tests.support.progress --steps 1000000

The rig checks that each step is legal. This checks that the engine never stands still with nothing
to wait for, that every request ends with its own answer, and that everything is given back.
"""

import harness.environment  # noqa: F401  # isort: skip

import argparse
import itertools
import logging
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from harness.engines import make_config, static_shapes
from tests.support.background import BAD, HUGE, Compiles
from tests.support.scheduler_rig import Rig, drafts
from vllm_spyre.deployment import Costs, Deployment
from vllm_spyre.grammars import limits

FEATURES = ("images", "adapters", "grammars")
IDLE_STEPS = 3  # one may carry news, and one may find that blocks are short
STEPS_FOR_A_REQUEST = 2000


class Storm:
    """One engine's life: bursts of arrivals, and whatever may befall them."""

    def __init__(self, models, seed, features=FEATURES, requests=60):
        self.rng = rng = random.Random(seed)
        self.is_static = features == FEATURES and rng.random() < 0.1
        self.features = [f for f in features if features != FEATURES or rng.random() < 0.75]
        if self.is_static:
            self.features = ["grammars"]
        self.rig = Rig(self._static(models) if self.is_static else self._continuous(models))
        self.scheduler = self.rig.scheduler
        self.compiles = Compiles(self.scheduler.grammars)
        self.counts, self._requests, self._cut_off = Counter(), requests, set()
        self._rates = {feature: rng.choice([0.2, 0.6, 1]) for feature in self.features}
        self._variety = rng.choice([3, 30, 10_000])  # of images, and of grammars
        self._burst, self._arrivals = rng.choice([1, 5, 60]), rng.choice([0.02, 0.1, 0.5])
        self._paces = rng.choice([0.1, 0.5, 1]), rng.choice([0.1, 0.5, 1])
        # One client, a few tenants, or a crowd in which most clients send one request.
        self._weights = [rng.choice([1, 1, 3, 0.1]) for _ in range(rng.choice([1, 2, 4, 500]))]
        self._idle_steps = 0

    def run(self):
        with self.compiles.in_place_of_threads:
            while len(self.rig.answers) < self._requests or self.scheduler.requests:
                assert len(self.rig.steps) < STEPS_FOR_A_REQUEST * self._requests, "a livelock"
                self._before_a_step()
                self._step()
            while self.compiles.unfinished:
                self.compiles.finish()
            self.rig.finish(self._cut_off)
        self._check_all_is_given_back()
        self.counts.update(steps=len(self.rig.steps), requests=self._requests)
        return self.counts

    def _continuous(self, models):
        rng = self.rng
        self.length, rows = rng.choice([256, 512]), rng.choice([2, 4])
        policy, max_drafts = rng.choice(["fcfs", "fcfs", "priority"]), rng.choice([0, 0, 2])
        flags = {
            "max_model_len": self.length,
            "max_num_seqs": rng.choice([1, 2, 4, 8]),
            "max_num_batched_tokens": rng.choice([64, 128]),
            "num_gpu_blocks_override": (self.length // 64 + 4) * rng.choice([1, 1, 2, 8]),
            "scheduling_policy": policy,
            "enable_prefix_caching": rng.random() < 0.8,
            "speculative_config": drafts(max_drafts) if max_drafts else None,
            "cache_aware_admission_window": rng.choice([0, 0, 0, 4]) if policy == "fcfs" else 0,
        }
        if "adapters" in self.features:
            flags |= {"enable_lora": True, "max_loras": rng.choice([1, 1, 2])}
        env = {"VLLM_DT_MAX_BATCH_SIZE": str(rows), "VLLM_SPYRE_CP_INTERLEAVE_STEPS": "1"}
        if rng.random() < 0.15:
            env["VLLM_SPYRE_CP_INTERLEAVE_STEPS"] = "0"
        if "images" in self.features:
            config = make_config(models["vision"], "eager", env, **flags)
        else:
            config = make_config(models["text"], "eager", env, skip_tokenizer_init=True, **flags)
        deployment = Deployment.stored_in(config.additional_config)
        if deployment.limits.interleave and rng.random() < 0.25:
            settings = replace(deployment.settings, token_gap_seconds=rng.choice([1, 2.2, 6]))
            deployment = replace(deployment, settings=settings, costs=Costs(1, 1, 0.0005, 0.001))
            deployment.store_in(config.additional_config)
        return config

    def _static(self, models):
        self.length = 128
        env = static_shapes((128, 80, self.rng.choice([1, 4])), (64, 80, 2))
        policy = self.rng.choice(["fcfs", "priority"])
        return make_config(
            models["text"], "emulator", env, skip_tokenizer_init=True, scheduling_policy=policy
        )

    def _has(self, feature):
        return self.rng.random() < self._rates.get(feature, 0)

    def _arrive(self):
        rng, number = self.rng, len(self.rig.answers)
        name, room = f"r{number}", self.length - 1
        prompt, images, fields = [rng.choice([10, 11])] * rng.choice([0, 5, 64]), [], {}
        for _ in range(rng.choice([1, 1, 3]) if self._has("images") else 0):
            image = rng.randrange(self._variety)
            if len(prompt) + (size := (20, 64, 100, 180)[image % 4]) < room:
                images.append((f"image {image}", len(prompt), size))
                prompt += [20_000 + image] * size
        prompt += [rng.choice([12, 100 + number])] * rng.randint(1, room - len(prompt))
        if self._has("adapters"):
            adapter = rng.choice([1, 1, 1, 1, 2, 3])
            fields["lora_request"] = LoRARequest(f"adapter {adapter}", adapter, f"/{adapter}")
        if self._has("grammars"):
            kind = rng.choices(["plain", BAD, HUGE], [20, 1, 2])[0]
            fields["regex"] = f"{kind} {rng.randrange(self._variety)}"
            if kind == BAD:
                self._cut_off.add(name)
        if len(self._weights) > 1:
            tenant = rng.choice([0, rng.randrange(len(self._weights))])
            fields |= {"client": f"tenant {tenant}", "weight": self._weights[tenant]}
        new_tokens = min(rng.choice([1, 3, 10, 70]), self.length - len(prompt))
        self.rig.add(name, prompt, new_tokens, images=images, priority=rng.randrange(3), **fields)
        self.counts.update(
            images=len(images), adapted="lora_request" in fields, grammars="regex" in fields
        )

    def _before_a_step(self):
        rng, scheduler = self.rng, self.scheduler
        if rng.random() < self._arrivals or not scheduler.requests:
            for _ in range(min(self._burst, self._requests - len(self.rig.answers))):
                self._arrive()
        if rng.random() < (0.002 if scheduler.pause_state == PauseState.UNPAUSED else 0.3):
            scheduler.set_pause_state(rng.choice(list(PauseState)))
        if rng.random() < 0.003 and not self.is_static:
            scheduler.reset_prefix_cache(reset_running_requests=rng.random() < 0.5)
        if rng.random() < 0.003:
            scheduler.reset_encoder_cache()
            self.rig.tower.reset()
        self._sometimes_abort()

    def _sometimes_abort(self):
        if self.scheduler.requests and self.rng.random() < 0.004:
            self._cut_off.add(name := self.rng.choice(list(self.scheduler.requests)))
            self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
            self.counts.update(aborts=1)

    def _during_a_step(self):
        rng, tower = self.rng, self.rig.tower
        is_waiting_rightly = self.compiles.unfinished or tower.unfinished
        if is_waiting_rightly or self.scheduler.pause_state != PauseState.UNPAUSED:
            self._idle_steps = 0
        if self.compiles.unfinished and rng.random() < self._paces[0]:
            self.compiles.finish(rng.randrange(len(self.compiles.unfinished)))
        if tower.unfinished and rng.random() < self._paces[1]:
            name = tower.finish(succeeds := rng.random() > 0.01)
            if not succeeds:
                self._cut_off |= self.scheduler.encoder_cache_manager.cached.get(name, set())
        self._sometimes_abort()

    def _step(self):
        rng, scheduler, rig = self.rng, self.scheduler, self.rig
        ended = len(rig.endings)
        step = rig.step(self._during_a_step)
        has_moved = step.spans or len(rig.endings) > ended or not scheduler.requests
        self._idle_steps = 0 if has_moved else self._idle_steps + 1
        assert self._idle_steps <= IDLE_STEPS, f"a deadlock of {len(scheduler.requests)} requests"
        self.counts.update(preemptions=len(step.preempted))
        self.counts.update(evictions=len(step.preempted) if step.kind == "prefill" else 0)
        self.counts.update(crowded_steps=len(scheduler.running) > rig.limits.max_num_seqs)
        if config := scheduler.lora_config:
            adapters = {r.lora_request.lora_int_id for r in scheduler.running if r.lora_request}
            assert len(adapters) <= config.max_loras
        assert len(self.compiles.unfinished) <= limits.COMPILES_AT_ONCE
        places = rig.limits.max_num_seqs + 2 * limits.COMPILES_AT_ONCE + limits.KEPT_GRAMMARS
        assert sum(process.is_alive for process in self.compiles.processes) <= places
        for name in step.spans if getattr(rig.limits, "max_drafts", 0) else ():
            if name in scheduler.requests:
                right = rng.randint(0, rig.limits.max_drafts)
                rig.propose(name, right, wrong=rng.randint(0, rig.limits.max_drafts - right))

    def _check_all_is_given_back(self):
        """The rig has counted the blocks."""
        grammars, images = self.scheduler.grammars, self.scheduler.encoder_cache_manager
        assert not (grammars._by_request or grammars._busy or grammars._compiling)
        assert sum(process.is_alive for process in self.compiles.processes) == len(grammars._kept)
        assert images.num_freeable_slots == images.cache_size and not images.request_cached_ids
        assert not (self.scheduler.queue.tickets or self.scheduler.queue.has_rivals)
        assert not self.rig.tower.unfinished
        assert self.rig.tower.encoded <= images.cached.keys()


def main():
    from harness import shortcuts
    from harness.tiny_models import save_decoder
    from harness.vision import save_docling

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES)
    args = parser.parse_args()
    shortcuts.inspect_architectures_in_process()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        models = {
            "text": save_decoder(Path(folder, "text")),
            "vision": save_docling(Path(folder, "vision")),
        }
        counts = Counter()
        for seed in itertools.count(args.first_seed):
            try:
                counts += Storm(models, seed, tuple(args.only), requests=200).run()
            except Exception as error:
                error.add_note(f"The seed was {seed}, after {counts['steps']} steps.")
                raise
            counts.update(engines=1)
            if counts["steps"] >= args.steps:
                break
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
