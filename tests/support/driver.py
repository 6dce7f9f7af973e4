"""Steps a real engine by hand, and checks after every step what must always hold."""

from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from unittest import mock

import pytest
from torch._dynamo.utils import counters
from vllm import SamplingParams

from harness.engines import core_of, generate, worker_of
from vllm_spyre.shapes import PAD_BLOCK

ROUNDING = 0.002  # how far two ways of adding up may move a logit
_numbers = count()


@dataclass(eq=False)
class Job:
    id: str
    prompt: list[int]
    params: SamplingParams
    arrived: int
    lora: object = None
    output: object = None
    heard: list[int] = field(default_factory=list)  # the steps that brought it news
    aborted: bool = False

    @property
    def tokens(self):
        return list(self.output.outputs[0].token_ids) if self.output else []

    @property
    def text(self):
        """A tiny model's token is a printable character's place after "!", or else dropped."""
        return "".join(chr(33 + token) for token in self.tokens if token < 94)

    @property
    def ending(self):
        return self.output and self.output.outputs[0].finish_reason


@dataclass
class Step:
    scheduled: dict[str, int]
    started: dict[str, int]  # each newly admitted request's first token to compute
    preempted: set[str]
    drafts: int
    calls: list

    @property
    def decodes(self):
        return [call for call in self.calls if call.phase == "decode"]


class Driver:
    def __init__(self, llm, solo):
        self.llm, self.solo = llm, solo
        self.engine, self.core, self.worker = llm.llm_engine, core_of(llm), worker_of(llm)
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.limits = self.worker.deployment.limits
        self.jobs, self.steps, self.live = [], [], {}
        self._slow_grammars = []
        self._empty_steps = 0
        # A test that failed may have left requests behind.
        self.engine.abort_request(list(self.scheduler.requests), internal=True)
        self.engine.step()
        assert self.scheduler.reset_prefix_cache()
        self.worker.take_served_calls()

    def add(self, prompt, params, priority=0, grammar_steps=0, lora=None, client=None):
        """A grammar takes `grammar_steps` steps to compile, so that every run is the same."""
        name = str(next(_numbers))
        inputs = {"prompt_token_ids": prompt}
        request_id = self.engine.add_request(
            name,
            inputs,
            params.clone(),
            priority=priority,
            lora_request=lora,
            trace_headers=client and client.as_headers(),
        )
        job = self.live[name] = Job(request_id, prompt, params, len(self.steps), lora)
        self.jobs.append(job)
        if structured := self.scheduler.requests[request_id].structured_output_request:
            self.scheduler.grammars.add(self.scheduler.requests[request_id])  # ahead of admission
            compiling, structured.grammar = structured._grammar, Future()
            due = len(self.steps) + grammar_steps
            self._slow_grammars.append((due, job, compiling, structured._grammar))
        return job

    def abort(self, *jobs, during_step=False):
        """A server also takes aborts while the device is at work, before it reads the results."""
        ids = [job.id for job in jobs]
        if during_step:
            self.engine.output_processor.abort_requests(ids, internal=True)
            self.core.aborts_queue.put(ids)
        else:
            self.engine.abort_request(ids, internal=True)
        for job in jobs:
            job.aborted = True
        self.live = {name: job for name, job in self.live.items() if not job.aborted}

    def step(self):
        self._release_grammars()
        compiling = {job for _, job, *_ in self._slow_grammars}
        has_work = any(job not in compiling for job in self.live.values())
        before = self._programs()
        step, outputs = self._spy_on_step()
        self.steps.append(step)
        for output in outputs:
            job = self.live[output.request_id]
            job.output = output
            job.heard.append(len(self.steps))
            if output.finished:
                del self.live[output.request_id]

        assert self._programs() == before, "something was compiled or loaded after start-up"
        self._check_calls(step)
        self._check_blocks(step)
        # One step may find that a prompt has no room. The next must then decode.
        self._empty_steps = self._empty_steps + 1 if has_work and not step.calls else 0
        assert self._empty_steps < 2, "no progress"
        return step

    def run_until(self, condition, patience=5000):
        for _ in range(patience):
            if condition():
                return
            self.step()
        pytest.fail(f"it did not happen in {patience} steps")

    def drain(self):
        self.run_until(lambda: not self.live and not self.scheduler.has_requests())
        runner = self.worker.runner
        assert not self.scheduler.requests
        assert not self.engine.has_unfinished_requests()
        assert not (self.worker.reader.requests or runner._sampler._requests)
        assert not (runner.adapters and runner.adapters._in_use)

    def finish(self):
        """Runs everything to its end, and compares it with its solo run."""
        self.drain()
        for job in self.jobs:
            self.solo.check(job)

    def blocks_of(self, request_id):
        groups = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        return [block for group in groups for block in group]

    @property
    def preempted(self):
        return set().union(*(step.preempted for step in self.steps))

    def _release_grammars(self):
        for due, _, compiling, held in self._slow_grammars:
            if due <= len(self.steps) and not held.cancelled():
                if error := compiling.exception():
                    held.set_exception(error)
                else:
                    held.set_result(compiling.result())
        self._slow_grammars = [each for each in self._slow_grammars if not each[-1].done()]

    def _spy_on_step(self):
        step = Step({}, {}, set(), 0, [])
        schedule = self.scheduler.schedule

        def spy(*arguments):
            output = schedule(*arguments)
            step.scheduled = dict(output.num_scheduled_tokens)
            step.started = {r.req_id: r.num_computed_tokens for r in output.scheduled_new_reqs}
            step.preempted = set(output.preempted_req_ids or ())
            step.drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
            return output

        with mock.patch.object(self.scheduler, "schedule", spy):
            outputs = self.engine.step()
        step.calls = self.worker.take_served_calls()
        return step, outputs

    def _programs(self):
        device = getattr(self.worker.backend, "device", None)
        return counters["stats"]["unique_graphs"], device and device.counters.loads

    def _check_calls(self, step):
        """The emulator checks far more, but the other back ends check nothing."""
        assert bool(step.calls) == bool(step.scheduled)
        for call in step.decodes:
            assert call.rows <= self.limits.max_batch
            assert call.rows * call.context <= self.limits.max_volume

    def _check_blocks(self, step):
        owned = {request_id: self.blocks_of(request_id) for request_id in self.scheduler.requests}
        holders = Counter(block for blocks in owned.values() for block in blocks)
        counted = {b.block_id: b.ref_cnt for b in self.pool.blocks[1:] if b.ref_cnt}
        assert PAD_BLOCK not in holders
        assert holders == counted, "a block is held by nobody, or is free while in use"
        assert len(holders) + self.pool.get_num_free_blocks() == len(self.pool.blocks) - 1
        for request_id in step.scheduled.keys() & owned.keys():
            table = self.worker.reader.requests[request_id].blocks
            assert table == owned[request_id], "the runner's table is not the scheduler's"


class Solo:
    """What each request gives when it has an engine to itself."""

    def __init__(self, llm):
        self._llm = llm
        self._outputs = {}
        self.ties = 0

    def check(self, job):
        if job.output is None or (job.params.temperature and job.params.seed is None):
            return
        key = (tuple(job.prompt), repr(job.params), repr(job.params.logit_bias))
        key += (repr(job.params.allowed_token_ids), job.lora)
        if key not in self._outputs:
            self._outputs[key] = self._run(job, job.params.clone())
        alone = self._outputs[key]
        here, there = job.output.outputs[0], alone.outputs[0]
        expected = list(there.token_ids)[: len(job.tokens) if job.aborted else None]
        if job.tokens != expected and self._parts_at_a_tie(job, expected):
            self.ties += 1
            return
        assert job.tokens == expected, "the tokens differ from the solo run's"
        assert job.aborted or here.finish_reason == there.finish_reason
        if job.tokens:
            _assert_same_scores(job.tokens, here.logprobs, there.logprobs)
            _assert_same_scores(job.prompt, job.output.prompt_logprobs, alone.prompt_logprobs)

    def _run(self, job, params):
        return generate(self._llm, [job.prompt], params, job.lora)[0]

    def _parts_at_a_tie(self, job, expected):
        """Whether a nudge the size of a rounding error sends the solo run the same way."""
        for place, (token, other) in enumerate(zip(job.tokens, expected, strict=False)):
            if token != other:
                params = job.params.clone()
                bias = params.logit_bias = dict(params.logit_bias or {})
                bias[token] = bias.get(token, 0) + ROUNDING / 10
                bias[other] = bias.get(other, 0) - ROUNDING / 10
                nudged = self._run(job, params).outputs[0].token_ids
                return list(nudged[: place + 1]) == job.tokens[: place + 1]
        return False


def _assert_same_scores(tokens, here, there):
    assert (here is None) == (there is None)
    for place, token in enumerate(tokens if here else ()):
        if there[place] is not None:  # a prompt's first token has no score
            distance = abs(here[place][token].logprob - there[place][token].logprob)
            assert distance < ROUNDING, "the logprobs differ from the solo run's"
