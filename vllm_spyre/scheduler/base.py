"""Steers vLLM's scheduler to the step that a policy planned.

Requests stay in vLLM's books. Four overrides, marked as gates, make the parent schedule
exactly the plan. Its output is checked, since a gate that vLLM renamed would fail silently. This is
the only file that uses the parent's private names.
"""

import time
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs
from vllm.distributed.kv_events import KVEventBatch
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import (
    FCFSRequestQueue,
    RequestQueue,
    SchedulingPolicy,
    TalliedRequestQueue,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_spyre import host
from vllm_spyre.deployment import Costs, Deployment
from vllm_spyre.grammars.pool import GrammarPool
from vllm_spyre.scheduler.admission import Admission
from vllm_spyre.scheduler.fairness import Fairness
from vllm_spyre.scheduler.garbage import pace_collections
from vllm_spyre.scheduler.grammar_masks import MaskScheduler
from vllm_spyre.scheduler.messages import CLIENT_ERROR, Fault, StepReport
from vllm_spyre.scheduler.prices import Prices
from vllm_spyre.scheduler.progress import Progress
from vllm_spyre.scheduler.resources.base import Resource
from vllm_spyre.scheduler.resources.grammars import GrammarPlaces
from vllm_spyre.scheduler.resources.images import ImageRoom
from vllm_spyre.scheduler.resources.rows import Rows
from vllm_spyre.scheduler.shares import Order, Shares
from vllm_spyre.scheduler.trace_writer import TraceWriter
from vllm_spyre.scheduler.waiting import FairQueue
from vllm_spyre.shapes import RUNNING_PER_ROW

# In full prefill calls:
HEAD_START_CALLS = 8  # what a client may be owed when it begins to wait
HEAVY_CALLS = 4  # the lead that makes a client heavy beside another


@dataclass(frozen=True)
class StepPlan:
    tokens: dict[str, int] = field(default_factory=dict)  # how many each request computes
    starts: dict[str, int] = field(default_factory=dict)  # where each newly admitted one begins

    def check(self, scheduled: "StepPlan") -> None:
        """vLLM may drop a request for lack of blocks. It may not add, resize or move one."""
        tokens, starts = scheduled.tokens.items(), scheduled.starts.items()
        if not (tokens <= self.tokens.items() and starts <= self.starts.items()):
            raise RuntimeError(
                f"vLLM scheduled {scheduled} in place of {self}. "
                "This release of vLLM may not be supported."
            )


class PlannedScheduler(Scheduler):
    images: ImageRoom | None = None
    max_num_active_reqs: int
    last_step_was_empty = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deployment = Deployment.stored_in(self.vllm_config.additional_config)
        self.limits = self.deployment.limits
        trace_file = self.deployment.settings.trace_file
        self._trace = TraceWriter(trace_file) if trace_file else None
        self.max_rows = self.max_num_active_reqs
        self.max_num_active_reqs = self.max_num_running_reqs = RUNNING_PER_ROW * self.max_rows
        self.num_lookahead_tokens = 0  # a draft model has a cache of its own
        self._share_fairly()
        self._plan, self._starting = StepPlan(), FCFSRequestQueue()
        # Those that ended during this step, and their blocks.
        self._freed: dict[str, tuple[Request, set[int]]] = {}
        self.grammars = GrammarPool(self.vllm_config)
        self.masks = MaskScheduler(self.grammars)
        self.rows = Rows(self._open_rows, self.deserves_a_row)
        self.admission = Admission(
            self.choose_resources(),
            lookahead=self.max_rows,
            has_failed=lambda request: request.request_id in self.grammar_compile_error_reqs,
            evictable_by=self.fairness.evictable_by,
        )
        self._progress = Progress(
            envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, self.deployment.settings.stall_seconds
        )
        if host.has_own_process():
            engine = self.parallel_config.data_parallel_index
            self._progress.start_heartbeat(engine, lambda: self._is_paused)

    def _share_fairly(self) -> None:
        costs = self.deployment.share_costs
        prices, call = self.choose_prices(costs), costs.prefill_call_seconds

        def estimate(request: Request) -> float:
            return prices.prefill(0, request.num_tokens)

        self.queue = FairQueue(
            lambda priority: Shares(priority, self.choose_order, estimate, HEAD_START_CALLS * call),
            has_priorities=self.scheduler_config.policy == "priority",
        )
        self.fairness = Fairness(self.queue, prices, HEAVY_CALLS * call)
        tally = self.queued_workload_tally
        self.waiting = self.queue if tally is None else TalliedRequestQueue(self.queue, tally)
        # So that vLLM preempts from the end of `running`, which is in order of rank. Its priority
        # policy may take a request that is already in the step, and leave its last block cached
        # but unwritten.
        self.policy = SchedulingPolicy.FCFS

    @abstractmethod
    def choose_prices(self, costs: Costs) -> Prices:
        """What a client is charged for its share of each step."""

    def choose_order(self) -> Order:
        return Order()

    def deserves_a_row(self, request: Request, rows: int) -> bool:
        """Whether it may start though all the rows are taken."""
        return False

    def choose_resources(self) -> list[Resource]:
        """What this deployment's requests may need."""
        return [self.rows, GrammarPlaces(self.grammars, self.fail)]

    @abstractmethod
    def plan(self) -> StepPlan:
        """Choose the next step."""

    def shutdown(self) -> None:
        super().shutdown()
        self._progress.stop_heartbeat()
        if self._trace:
            self._trace.close()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        return self.carry_out(self.begin_step())

    def begin_step(self) -> StepPlan:
        pace_collections(len(self.requests))
        self._progress.begin_step()
        self.fairness.begin_step(self.running)
        self.admission.begin_step(self.running, self.queue)
        self._plan = StepPlan() if self.pause_state == PauseState.PAUSED_ALL else self.plan()
        self.last_step_was_empty = False
        self._freed.clear()
        return self._plan

    def carry_out(self, plan: StepPlan) -> SchedulerOutput:
        self._starting = FCFSRequestQueue(self.requests[name] for name in plan.starts)
        for request in self._starting:
            for victim in self.admission.victims_of(request):
                self._evict(victim)
            self.admission.start(request)
        decoding = {request for request in self.running if not request.is_prefill_chunk}
        for request in self.running:
            if request.request_id not in plan.tokens:
                # Gate 1: skip this step. The parent adds 1 to current_step before it compares.
                request.next_decode_eligible_step = self.current_step + 2
        self.max_num_scheduled_tokens = sum(plan.tokens.values())  # gate 2: size the step
        output = super().schedule(False)
        starts = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        plan.check(StepPlan(output.num_scheduled_tokens, starts))
        self.last_step_was_empty = not output.num_scheduled_tokens
        self.waiting.remove_requests(started := [self.requests[name] for name in starts])
        for request in started:
            self.queue.note_start(request)
        self._charge(output.num_scheduled_tokens, decoding)
        for request_id in plan.starts.keys() - starts.keys():
            for resource in self.admission.resources:
                resource.note_refusal(request_id)
        if self.images:
            self.images.attach_work(output)
        if self._trace:
            self._trace.note_starts(starts)
        return output

    def _evict(self, victim: Request) -> None:
        self.running.remove(victim)
        self._preempt_request(victim, time.monotonic())
        self.fairness.note_eviction(victim)

    def _charge(self, tokens: dict[str, int], decoding: set[Request]) -> None:
        rows, positions = [], list[int]()
        for request_id, count in tokens.items():
            request = self.requests[request_id]
            end = request.num_computed_tokens  # vLLM has already moved it on
            if request in decoding:
                rows += [request] * count
                positions += range(end - count, end)
            else:
                self.fairness.charge_prefill(request, end - count, end)
        self.fairness.charge_decodes(rows, positions)

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        """Gate 3: admit only what was planned."""
        return self._starting

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> Any:
        """Gate 4: start where the plan says."""
        start = self._plan.starts.get(request.request_id, 0)
        return super()._get_local_prefix_cache_hit(request, start)

    @property
    def _is_paused(self) -> bool:
        return bool(self.pause_state != PauseState.UNPAUSED)

    def _open_rows(self) -> int:
        return 0 if self._is_paused else self.max_rows

    def get_request_counts(self) -> tuple[int, int]:
        """Those that have to sit a step out count as waiting, for balancers and autoscalers."""
        running, waiting = super().get_request_counts()
        seated = min(running, self.max_rows)
        return seated, running - seated + waiting

    def is_running(self, request: Request) -> bool:
        return bool(request.status == RequestStatus.RUNNING)

    def cached_tokens(self, request: Request, at_most: int) -> int:
        """The length of its hit in the prefix cache."""
        if not self.kv_cache_manager.prefix_cache_lookup_enabled(request):
            return 0
        # A longer hit cannot be cut short, since the window before that place may be gone.
        _, hit, _ = self.kv_cache_manager.coordinator.find_longest_cache_hit(
            request.block_hashes, request.get_max_cache_hit_length(at_most)
        )
        return int(hit)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """vLLM would tell routers only after its next step, and an idle engine takes none."""
        is_reset: bool = super().reset_prefix_cache(*args, **kwargs)
        if events := self.kv_cache_manager.take_events():
            self.kv_event_publisher.publish(KVEventBatch(time.time(), events))
        return is_reset

    def fail(self, request_id: str, code: str, message: str) -> None:
        """End one request with an error, as the parent ends one with a bad grammar."""
        self.grammar_compile_error_reqs[request_id] = RequestError(code, message)

    def add_request(self, request: Request) -> None:
        if params := request.sampling_params:
            # vLLM adds the checkpoint's stop ids after it has built this set.
            params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
        if request.request_id not in self.requests:
            self.admission.add(request)
        super().add_request(request)
        pace_collections(len(self.requests))
        if request.resumable:
            message = "Streaming input is not supported. Send each prompt whole."
            self.fail(request.request_id, CLIENT_ERROR, message)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """Remembers the blocks of a request aborted mid-step, since the step may spoil them."""
        if request.request_id in self._plan.tokens:
            self._freed[request.request_id] = request, self._blocks_of(request.request_id)
        self.admission.remove(request)
        self.fairness.note_end(request)
        self.waiting.remove_requests([request])
        self.queue.note_end(request)
        if self._trace:
            self._trace.note_end(request, str(request.get_finished_reason()))
        return super()._free_request(request, *args, **kwargs)

    def _blocks_of(self, request_id: str) -> set[int]:
        return set().union(*self.kv_cache_manager.get_block_ids(request_id))

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        # vLLM makes the output of an empty step itself, with no report.
        has_report = isinstance(model_runner_output, StepReport)
        report = model_runner_output if has_report else StepReport()
        for request_id, fault in report.faults.items():
            self._end(request_id, fault)
        for resource in self.admission.resources:
            resource.note_result(model_runner_output.req_ids, report)
        for request_id in model_runner_output.req_ids:
            if self._trace and request_id in self.requests:
                self._trace.note_result(self.requests[request_id])
        outputs: dict[int, EngineCoreOutputs]
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client in outputs.values():
            for output in client.outputs:
                # A grammar that refuses the token that its own mask allowed. vLLM gives no reason.
                if output.finish_reason == FinishReason.ERROR and output.new_token_ids:
                    output.error = output.error or RequestError(*Fault.DEAD_END.value)
                if output.error and not self.deployment.mode.generates:
                    # LLM(...) drops the error, and cannot do without a tensor.
                    output.pooling_output = torch.tensor([torch.nan])
        has_worked = bool(scheduler_output.num_scheduled_tokens) or self.admission.is_working
        self._progress.end_step(has_worked or self._is_paused, len(self.requests))
        return outputs

    def _end(self, request_id: str, fault: Fault) -> None:
        if fault.spoils_cache:  # so that nobody else finds those blocks
            held = self.requests.get(request_id), self._blocks_of(request_id)
            request, blocks = self._freed.get(request_id, held)
            self.kv_cache_manager.evict_blocks(blocks | self._left_behind(request))
        self.fail(request_id, *fault.value)

    def _left_behind(self, request: Request | None) -> set[int]:
        """The blocks that its windows gave back are still cached, under its hashes."""
        if not (request and self.deployment.mode.is_paged and any(self.limits.groups.windows)):
            return set()
        hashes = set(request.block_hashes)
        cached = (block for block in self.kv_cache_manager.block_pool.blocks if block.block_hash)
        return {block.block_id for block in cached if get_block_hash(block.block_hash) in hashes}
