"""The worker's side: counts the tokens that each step needed, and the device calls it made."""

from vllm_spyre.backend.meter import DeviceCall
from vllm_spyre.deployment import Deployment
from vllm_spyre.metrics.files import SeriesFiles, Total
from vllm_spyre.runner.step import Step
from vllm_spyre.speculation.proposer import Usage

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10, 60)
SHARES = tuple(eighths / 8 for eighths in range(1, 9))
LIMITS = ("max_model_len", "max_num_seqs", "max_batch", "max_volume", "num_blocks", "chunk_size")


def publish_start_up(files: SeriesFiles, deployment: Deployment, warm_up_seconds: float) -> None:
    files.constant("warmup_seconds", "Time spent compiling and loading programs.", warm_up_seconds)
    for name in LIMITS:
        value = getattr(deployment.limits, name, 0)  # shapes have no blocks and no chunks
        files.constant("limit", "A limit that start-up resolved.", value, limit=name)
    files.constant(
        "deployment_info",
        "What start-up chose.",
        1,
        backend=deployment.backend.name,
        mode=deployment.mode.value,
        attention=deployment.attention,
        profile=deployment.profile or "",
    )
    adapters = (
        [(name, "per_request") for name in deployment.adapters.named] if deployment.adapters else []
    )
    if merged := deployment.settings.lora_adapter:
        adapters.append((merged, "merged"))
    for name, kind in adapters:
        files.constant("adapter_info", "An adapter loaded at start-up.", 1, adapter=name, kind=kind)


def _drafter_series(files: SeriesFiles) -> tuple[Total, ...]:
    """In the order of the fields of `Usage`."""
    work = "The time that the draft model has spent computing."
    return (
        files.counter("drafter_seconds", work, phase="prefill"),
        files.counter("drafter_seconds", work, phase="decode"),
        files.counter("drafter_wait_seconds", "The time for which steps waited for their drafts."),
        files.counter("drafter_failures", "1 once the draft model has failed and is disabled."),
    )


class _Phase:
    def __init__(self, files: SeriesFiles, phase: str) -> None:
        self.steps = files.counter("steps", "Engine steps that called the device.", phase=phase)
        self.call_seconds = files.histogram(
            "device_call_seconds", "The duration of device calls.", SECONDS, phase=phase
        )
        self.real_tokens = files.counter(
            "real_tokens", "Tokens that requests needed computed.", phase=phase
        )
        self.padded_tokens = files.counter(
            "padded_tokens", "Tokens sent to the device, padding included.", phase=phase
        )
        self.occupancy = files.histogram(
            "batch_occupancy", "The share of a step's rows that did real work.", SHARES, phase=phase
        )


class StepMetrics:
    def __init__(self, files: SeriesFiles, deployment: Deployment) -> None:
        self._limits = deployment.limits
        self._paged = deployment.mode.is_paged
        phases = ("prefill", "decode") if deployment.mode.generates else ("encode",)
        self._phases = {phase: _Phase(files, phase) for phase in phases}
        self._real_kv = files.counter("real_kv_tokens", "Cached tokens that decode rows needed.")
        self._padded_kv = files.counter(
            "padded_kv_tokens", "Rows x padded context, summed over decode calls."
        )
        self._over_volume = files.counter(
            "rows_over_volume", "Decode rows that the volume limit pushed into an extra call."
        )
        self._sat_out = files.counter(
            "rows_sat_out", "Requests that were decoding, and were not part of a decode step."
        )
        self._decoding: set[str] = set()
        self._drafting = _drafter_series(files) if deployment.drafter else ()
        self._drafted = Usage()

    def record_drafting(self, usage: Usage) -> None:
        for series, now, before in zip(self._drafting, usage, self._drafted, strict=False):
            series.add(now - before)
        self._drafted = usage

    def note_sampled(self, request_ids: list[str]) -> None:
        self._decoding.update(request_ids)

    def record(self, step: Step, calls: list[DeviceCall]) -> None:
        self._decoding -= step.departed
        if not calls:
            return
        for call in calls:
            series = self._phases[call.phase]
            series.call_seconds.observe(call.seconds)
            series.padded_tokens.add(call.rows * call.width)

        phase = calls[-1].phase  # any earlier calls of another phase scored a prompt
        series = self._phases[phase]
        series.steps.add(1)
        series.real_tokens.add(step.num_tokens)
        if phase == "decode":
            self._record_decode(step, calls)
        if not self._paged:
            batches = calls if phase == "encode" else calls[-1:]
            series.occupancy.observe(len(step.rows) / sum(c.rows for c in batches))
        elif phase == "decode":  # a prefill chunk is always one row
            capacity = len(calls) * self._limits.max_batch
            series.occupancy.observe(step.num_tokens / capacity)

    def _record_decode(self, step: Step, calls: list[DeviceCall]) -> None:
        real_kv = 0
        for _, cached, _, drafts in step.rows:
            rows = 1 + len(drafts)  # each draft's row reads one token more than the last
            real_kv += rows * cached + rows * (rows + 1) // 2
        self._real_kv.add(real_kv)
        self._padded_kv.add(sum(call.rows * call.context for call in calls))
        self._sat_out.add(len(self._decoding - {row.request.id for row in step.rows}))

        wanted = min(step.num_tokens, self._limits.max_batch)
        allowed = self._limits.max_volume // max(call.context for call in calls)
        self._over_volume.add(max(wanted - allowed, 0))
