"""A real scheduler on a runner that has no model, and that checks every step it is given."""

from collections import defaultdict
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import DraftTokenIds

from harness.engines import make_config, static_shapes
from tests.support.background import Tower
from vllm_spyre import shapes
from vllm_spyre.runner.vllm_io import StepOutput, StepReader
from vllm_spyre.scheduler.clients import Client
from vllm_spyre.scheduler.messages import Fault
from vllm_spyre.tools.planner.standalone import RequestMaker, create_scheduler

STOP, WRONG = 0, 1
WEIGHTS = np.random.default_rng(0).integers(1, 2**30, 32768)


class Step(NamedTuple):
    kind: str  # prefill, decode or empty
    spans: dict[str, tuple[int, int]]
    calls: int
    preempted: set[str]


class AnyText:
    def accept_tokens(self, request_id, tokens):
        return True

    def validate_tokens(self, tokens):
        return tokens

    def is_terminated(self):
        return False


def continuous_rig(model, backend="emulator", volume=None, rows=None, env=None, **flags):
    limits = {"VLLM_DT_MAX_BATCH_TKV_LIMIT": volume, "VLLM_DT_MAX_BATCH_SIZE": rows}
    env = {**(env or {}), **{name: str(value) for name, value in limits.items() if value}}
    flags = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 128, **flags}
    return Rig(make_config(model, backend, env, skip_tokenizer_init=True, **flags))


def static_rig(model, *warmed, **flags):
    env = static_shapes(*warmed)
    return Rig(make_config(model, "emulator", env, skip_tokenizer_init=True, **flags))


def drafts(count):
    return {"method": "ngram", "num_speculative_tokens": count, "prompt_lookup_max": 2}


class Rig:
    def __init__(self, config):
        self.scheduler = create_scheduler(config)
        self.limits = self.scheduler.limits
        self.steps = []
        self.answers = {}  # what each request should hear
        self.heard = defaultdict(list)
        self.endings = {}
        self.grammars = {}
        self.priorities = {}
        self.tower = Tower()
        self._images = {}
        self._make_request = RequestMaker(config)
        self._reader = StepReader()
        self._sequences = {}
        # Each slot holds a hash of the whole prefix that ends there, as keys and values do.
        self._prefixes = {}
        self._cache = np.zeros((getattr(self.limits, "pool_blocks", 0), 64), dtype=np.int64)
        self._batch = set()
        self._idle_steps = 0
        self._has_had_rivals = False

    def add(
        self,
        name,
        prompt,
        new_tokens,
        open_ended=False,
        grammar=False,
        regex=None,
        images=(),
        client=None,
        weight=1.0,
        **fields,
    ):
        """A prompt is its tokens, or a length for one that shares nothing.

        The test says when a `grammar` is ready, and a `regex` goes to the pool. Each image is a
        name, an offset and a length.
        """
        if isinstance(prompt, int):
            prompt = [1000 + len(self.answers)] * prompt
        answer = [2 + (prompt[-1] + len(prompt) + i) % 5 for i in range(new_tokens - 1)] + [STOP]
        self.answers[name], self._sequences[name] = answer, prompt + answer
        self._prefixes[name] = np.cumsum(WEIGHTS[: len(prompt) + new_tokens] * (prompt + answer))
        if adapter := fields.get("lora_request"):
            self._prefixes[name] += adapter.lora_int_id
        self._images[name] = images
        if images:
            fields["mm_features"] = [
                MultiModalFeatureSpec(None, "image", image, PlaceholderRange(offset, length))
                for image, offset, length in images
            ]
        if client:
            fields["trace_headers"] = Client.for_tenant(client, weight).as_headers()
        regex = ".*" if grammar else regex
        params = SamplingParams(
            max_tokens=self.scheduler.max_model_len - len(prompt) if open_ended else new_tokens,
            stop_token_ids=[STOP],
            structured_outputs=StructuredOutputsParams(regex=regex) if regex else None,
        )
        request = self._make_request(name, prompt, params, arrival_time=len(self.answers), **fields)
        if grammar:
            self.scheduler.grammars.add = lambda request: None
            request.structured_output_request.grammar = self.grammars[name] = Future()
        self.scheduler.add_request(request)
        self.priorities[name] = request.priority
        self._has_had_rivals |= bool(client or request.priority)
        return request

    def step(self, meanwhile=lambda: None, unsampled=()):
        """`meanwhile` runs while the device would. `unsampled` requests get no token."""
        output = self.scheduler.schedule()
        rows = self._reader.read(output).rows
        self.tower.hear(output)
        self._check_progress(rows, output)
        calls = rows and (
            self._run_static if isinstance(self.limits, shapes.ShapeLimits) else self._run_paged
        )(rows)
        kind = "empty" if not rows else "prefill" if rows[0].is_prefill else "decode"
        spans = {row.request.id: (row.start, row.end) for row in rows}
        self.steps.append(Step(kind, spans, calls or 0, output.preempted_req_ids))
        tokens = [[] if row.request.id in unsampled else self._sample(row) for row in rows]
        meanwhile()
        faults = {
            r.request.id: Fault.NO_TOKEN for r in rows if r.samples and r.request.id in unsampled
        }
        images = self.tower.take_news()
        result = StepOutput(list(spans), sampled_token_ids=tokens, faults=faults, images=images)
        for outputs in self.scheduler.update_from_output(output, result).values():
            for news in outputs.outputs:
                assert news.request_id not in self.endings
                self.heard[news.request_id] += news.new_token_ids
                if news.finished:
                    self.endings[news.request_id] = news
        return self.steps[-1]

    def propose(self, name, right, wrong):
        known = self.scheduler.requests[name].num_tokens
        tokens = self._sequences[name][known : known + right] + [WRONG] * wrong
        self.scheduler.update_draft_token_ids(DraftTokenIds([name], [tokens]))

    def run_until(self, done):
        while not done():
            assert len(self.steps) < 20_000, "the scheduler never finishes"
            self.step()

    def finish(self, cut_off=()):
        """Everyone hears the right answer, or its start if `cut_off`, and every block returns."""
        self.run_until(lambda: not self.scheduler.has_requests())
        for name, answer in self.answers.items():
            heard = self.heard[name]
            assert heard == (answer[: len(heard)] if name in cut_off else answer), name
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert not self.scheduler.requests

    def start_order(self):
        return list(dict.fromkeys(name for step in self.steps for name in step.spans))

    def _check_progress(self, rows, output):
        scheduler = self.scheduler
        could_run = (
            not rows
            and scheduler.pause_state == PauseState.UNPAUSED
            and any(map(self._needs_no_background_work, scheduler.running or scheduler.waiting))
        )
        is_idle = could_run and not output.preempted_req_ids
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        assert self._idle_steps < 2, "two empty steps in a row, with work to do"
        assert len(rows) <= self.limits.max_num_seqs
        in_flight = shapes.RUNNING_PER_ROW if self._has_had_rivals else 1
        assert len(scheduler.running) <= in_flight * self.limits.max_num_seqs
        assert len({row.is_prefill for row in rows}) < 2, "a step mixes prefill and decode"
        assert not (rows and scheduler.pause_state == PauseState.PAUSED_ALL)

    def _needs_no_background_work(self, request):
        if request in self.scheduler.running:
            return not (request.is_prefill_chunk and request.mm_features)
        grammar = self.grammars.get(request.request_id)
        has_grammar = grammar.done() and not grammar.exception() if grammar else False
        return not request.mm_features and (has_grammar or not request.use_structured_output)

    def _sample(self, row):
        if not row.samples:
            return []
        truth = self._sequences[row.request.id][row.end :]
        accepted = next((i for i, draft in enumerate(row.drafts) if draft == WRONG), None)
        return truth[: 1 + (len(row.drafts) if accepted is None else accepted)]

    def _run_static(self, rows):
        names = {row.request.id for row in rows}
        if rows[0].is_prefill:
            assert not self._batch & self.scheduler.requests.keys(), "a batch was interrupted"
            assert all((row.start, row.end) == (0, row.request.prompt_len) for row in rows)
            assert any(
                len(rows) <= shape.batch_size
                and all(row.end <= shape.prompt_len for row in rows)
                and all(row.request.params.max_tokens <= shape.new_tokens for row in rows)
                for shape in self.limits.static_shapes
            )
            self._batch = names
        assert names == self._batch & self.scheduler.requests.keys(), "a row missed a step"
        return 1

    def _run_paged(self, rows):
        groups = range(len(self.limits.groups))
        (calls,) = {self._run_group(rows, group) for group in groups}
        return calls

    def _run_group(self, rows, group):
        def blocks(request):
            return request.blocks[group :: len(self.limits.groups)]

        def before(position):
            window = self.limits.groups.windows[group]
            return max(position + 1 - window, 0) if window else 0

        if rows[0].is_prefill:
            ((request, start, end, proposed),) = rows
            assert not proposed, "a prefill carries drafts"
            for image, offset, length in self._images[request.id]:
                is_read = offset < end and start < offset + length
                assert image in self.tower.encoded or not is_read, "an image is missing"
            later_columns = shapes.round_up(request.prefill_len, 64) - shapes.round_up(end, 64)
            assert later_columns % self.limits.chunk_size == 0, "a chunk is off the grid"
            layout = shapes.chunk_layout(start, end, blocks(request), self.limits.chunk_size)
            assert layout.tkv <= self.limits.max_tkv
            prefixes = self._prefixes[request.id][:end] + group
            fresh = [block for block in layout.written if block]
            for block, first in zip(fresh, range(start, end, 64), strict=True):
                self._write(block, 0, prefixes[first : first + 64])
            self._read(layout.table, layout.left_pad, prefixes, before(start))
            return 1

        tokens = []
        for request, start, end, proposed in rows:
            assert end == start + 1
            for position, token in enumerate([None, *proposed], start):
                tokens.append((position, request, token != WRONG))
        tokens.sort(key=lambda token: token[0])
        assert tokens[-1][0] < self.limits.max_model_len
        positions = [position for position, _, _ in tokens]
        layout = shapes.decode_layout(positions, [blocks(request) for _, request, _ in tokens])
        cuts = shapes.micro_batch_boundaries([p // 64 + 1 for p in positions], self.limits)
        remaining = iter(tokens)
        for part in shapes.split_decode(layout, cuts):
            call = shapes.fill_decode(part, self.limits.min_batch)
            assert len(call.tables) <= self.limits.max_batch
            assert len(call.tables) * len(call.tables[0]) * 64 <= self.limits.max_volume
            for table, pad, slot in zip(part.tables, part.left_pad, part.slots, strict=True):
                position, request, is_right = next(remaining)
                prefixes = self._prefixes[request.id][: position + 1] + group
                self._write(*divmod(slot, 64), prefixes[-1:] if is_right else [-1])
                if is_right:
                    self._read(table, pad, prefixes, before(position))
        return len(cuts) + 1

    def _write(self, block, offset, values):
        owners = self.scheduler.kv_cache_manager.block_pool.blocks[block].ref_cnt
        assert block and owners == 1, "a shared block was written"
        self._cache[block, offset:] = -1
        self._cache[block, offset : offset + len(values)] = values

    def _read(self, table, left_pad, expected, first):
        found = self._cache[table].ravel()[left_pad : left_pad + len(expected)]
        assert (found == expected)[first:].all(), "a block holds the wrong prefix"


def longest_stalls(steps, excused=()):
    """The most decode steps, and the most chunks, that anyone saw between two of their tokens."""
    missed, chunks = {}, {}
    most_missed = most_chunks = 0
    for step in steps:
        for name in step.preempted:
            missed.pop(name, None)
        if step.kind == "decode":
            for name in step.spans.keys() - excused:
                most_missed = max(most_missed, missed[name])
                most_chunks = max(most_chunks, chunks[name])
        for name in missed:
            missed[name] += step.kind == "decode"
            chunks[name] += step.kind == "prefill"
        for name in step.spans:
            missed[name] = chunks[name] = 0
    return most_missed, most_chunks
