"""An API server's side: each tenant's requests, tokens, waits and refusals."""

from enum import StrEnum
from pathlib import Path

from vllm_spyre.log import get_logger
from vllm_spyre.metrics.exporter import serve_metrics
from vllm_spyre.metrics.files import SeriesFiles

logger = get_logger(__name__)

MOST_TENANTS = 250  # that get a label of their own. A series stays until the server stops
NO_TENANT, OTHER_TENANTS = "", "(other)"
WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SERIES_BYTES = 400  # the most that one takes in a file, besides the model's name


class Reason(StrEnum):
    CONCURRENCY = "concurrency"
    TOKENS = "tokens"
    QUEUE = "queue"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    INVALID = "invalid"


class TenantSeries:
    def __init__(self, files: SeriesFiles, tenant: str) -> None:
        self.requests, self.prompt_tokens, self.cached_tokens, self.generation_tokens = (
            files.counter(f"tenant_{name}", about, tenant=tenant)
            for name, about in {
                "requests": "HTTP requests that were queued, and have ended.",
                "prompt_tokens": "Prompt tokens, cached ones included.",
                "cached_tokens": "Prompt tokens found in the prefix cache.",
                "generation_tokens": "Generated tokens.",
            }.items()
        )
        self.refusals = {
            reason: files.counter(
                "tenant_refusals", "Refused HTTP requests.", tenant=tenant, reason=reason.value
            )
            for reason in Reason
        }
        self.queue_time = files.histogram(
            "tenant_queue_time_seconds",
            "A sequence's wait for its first step.",
            WAITS,
            tenant=tenant,
        )
        self.time_to_first_token = files.histogram(
            "tenant_time_to_first_token_seconds",
            "A sequence's wait for its first token, from its arrival.",
            WAITS,
            tenant=tenant,
        )


class TenantMetrics:
    def __init__(self, folder: str | None, model_name: str) -> None:
        self._files = SeriesFiles(None)
        self._problem: str | None = None
        if folder:
            series = (MOST_TENANTS + 2) * 2 * (len(WAITS) + 2)  # of the histograms, which take most
            size = series * (_SERIES_BYTES + len(ascii(model_name)))
            try:
                self._files = SeriesFiles(Path(folder), "tenants", size, model_name=model_name)
                serve_metrics()
            except OSError as error:
                self._problem = f"{folder} cannot hold them ({error.strerror})"
        self._series = {NO_TENANT: TenantSeries(self._files, NO_TENANT)}

    def of(self, tenant: str | None) -> TenantSeries:
        label = tenant or NO_TENANT
        if label not in self._series:
            if len(self._series) > MOST_TENANTS:
                label = OTHER_TENANTS
            if label not in self._series:
                self._series[label] = TenantSeries(self._files, label)
            if self._problem:  # only now, since it is of no concern to a server without tenants
                logger.warning("/metrics will lack the tenants' series: %s.", self._problem)
                self._problem = None
        return self._series[label]
