"""A replay's figures, as data and in words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import compress
from math import inf

import numpy as np

from vllm_spyre.config.limits.costs import CostSource
from vllm_spyre.deployment import Costs, Mode
from vllm_spyre.tools.planner.arrivals import rate_of
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.senders import shown
from vllm_spyre.tools.planner.trace import Entry

JSON_VERSION = 1
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
LARGEST_SHOWN, SLOWEST_SHOWN = 10, 5  # tenants, in the text


@dataclass(frozen=True)
class TenantReport:
    """The field names are the keys of the JSON."""

    name: str | None  # None for the rows that name none
    weight: float
    has_unmodelled_rate_limits: bool
    requests: int
    refused_requests: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    modelled_seconds: float
    card_share: float
    modelled_first_token_seconds: dict[str, float] | None
    modelled_token_gap_seconds: dict[str, float] | None

    @classmethod
    def all_of(cls, record: Record, trace: Sequence[Entry]) -> list["TenantReport"]:
        """From the one that takes the most card time."""
        reports, total = [], sum(usage.seconds for usage in record.tenants.values())
        for name, usage in record.tenants.items():
            sender, gaps = trace[usage.rows[-1]].sender, usage.gap_columns()
            waits = record.first_token_waits[usage.rows]
            served = list(compress(usage.rows, ~np.isnan(waits)))
            report = cls(
                name=name,
                weight=sender.weight,
                has_unmodelled_rate_limits=sender.has_rate_limits,
                requests=len(usage.rows),
                refused_requests=len(usage.rows) - len(served),
                prompt_tokens=sum(trace[row].prompt_tokens for row in served),
                cached_prompt_tokens=int(record.cached_tokens[usage.rows].sum()),
                generated_tokens=len(served) + int(gaps["count"].sum(dtype=int)),
                modelled_seconds=round(usage.seconds, 6),
                card_share=round(usage.seconds / total, 6) if total else 0.0,
                modelled_first_token_seconds=percentiles(waits),
                modelled_token_gap_seconds=percentiles(gaps["seconds"], gaps["count"]),
            )
            reports.append(report)
        return sorted(reports, key=lambda report: -report.modelled_seconds)


@dataclass(frozen=True)
class DraftReport:
    """The field names are the keys of the JSON."""

    acceptance: float
    tokens_per_second: float | None  # n-gram drafts have no speeds
    prompt_tokens_per_second: float | None
    draft_tokens: int
    accepted_tokens: int
    accepted_share: float | None
    tokens_per_step: float | None  # that a request gets from a decode step, drafted or not
    modelled_wait_seconds: float

    @classmethod
    def of(cls, record: Record, decode_rows: int, wait_seconds: float) -> "DraftReport | None":
        if not (drafter := record.drafter):
            return None
        drafts, accepted = record.drafts, record.accepted_drafts
        steps, takes_time = decode_rows - drafts, drafter.tokens_per_second < inf
        return cls(
            acceptance=drafter.acceptance,
            tokens_per_second=drafter.tokens_per_second if takes_time else None,
            prompt_tokens_per_second=drafter.prompt_tokens_per_second if takes_time else None,
            draft_tokens=drafts,
            accepted_tokens=accepted,
            accepted_share=round(accepted / drafts, 6) if drafts else None,
            tokens_per_step=round(1 + accepted / steps, 6) if steps else None,
            modelled_wait_seconds=round(wait_seconds, 6),
        )

    def counts(self) -> str:
        if not self.draft_tokens:
            return "none: they would not pay, or the drafter has not read the prompts in time"
        return (
            f"{self.draft_tokens:,} ({self.accepted_share:.0%} accepted), for "
            f"{self.tokens_per_step:.2f} tokens a step"
        )

    def times(self) -> str:
        text = f"an acceptance of {self.acceptance:g}"
        if not self.tokens_per_second:
            return f"{text}, and n-grams that take no time"
        return (
            f"{text}, {self.tokens_per_second:g} tokens a second and "
            f"{self.prompt_tokens_per_second:g} on prompts. The card waits "
            f"{self.modelled_wait_seconds:,.1f} s for it"
        )


@dataclass(frozen=True)
class Report:
    """The field names are the keys of the JSON."""

    requests: int
    refused_requests: int  # too long for the context or for every shape, or with no prompt
    cut_short_requests: int  # with max_tokens open, they met a length limit before their true end
    preemptions: int
    replicas: int
    arrival_span_seconds: float
    request_rate: float | None  # None if all arrive at once
    cached_prompt_tokens: int
    generated_tokens: int
    prefill_calls: int
    prefill_padding_share: float
    decode_calls: int
    padded_kv_tokens: int  # rows x padded context, summed over decode calls
    kv_padding_share: float
    modelled_seconds: float  # that the replicas are busy, added up
    modelled_elapsed_seconds: float  # from the first arrival to the last token
    modelled_first_token_seconds: dict[str, float] | None
    modelled_token_gap_seconds: dict[str, float] | None
    tenants: list[TenantReport]  # a key only if the trace names any
    drafts: DraftReport | None = None  # a key only with --speculative-config

    @classmethod
    def of(cls, record: Record, trace: Sequence[Entry]) -> "Report":
        steps = record.columns()
        prefills = steps["is_prefill"] == 1

        def total(column: str, chosen: np.ndarray) -> int:
            return int(steps[column][chosen].sum())

        def padding_share(chosen: np.ndarray) -> float:
            padded = total("padded_tokens", chosen)
            return 1 - total("tokens", chosen) / padded if padded else 0.0

        rate, gaps = rate_of(trace), record.gap_columns()
        waits = record.first_token_waits[~np.isnan(record.first_token_waits)]
        return cls(
            requests=record.requests,
            refused_requests=record.refused,
            cut_short_requests=record.cut_short,
            preemptions=record.preemptions,
            replicas=record.replicas,
            arrival_span_seconds=round(trace[-1].arrival - trace[0].arrival, 6),
            request_rate=rate and float(f"{rate:.6g}"),
            cached_prompt_tokens=int(record.cached_tokens.sum()),
            generated_tokens=len(waits) + int(gaps["count"].sum()),
            prefill_calls=total("calls", prefills),
            prefill_padding_share=padding_share(prefills),
            decode_calls=total("calls", ~prefills),
            padded_kv_tokens=total("padded_tokens", ~prefills),
            kv_padding_share=padding_share(~prefills),
            modelled_seconds=float(steps["seconds"].sum()),
            modelled_elapsed_seconds=float(steps["end"].max(initial=0)),
            modelled_first_token_seconds=percentiles(waits),
            modelled_token_gap_seconds=percentiles(gaps["seconds"], gaps["count"]),
            tenants=TenantReport.all_of(record, trace),
            drafts=DraftReport.of(
                record, total("rows", ~prefills), float(steps["draft_seconds"].sum())
            ),
        )

    @property
    def first_token_p99(self) -> float:
        return (self.modelled_first_token_seconds or {}).get("p99", 0)

    @property
    def token_gap_p99(self) -> float:
        return (self.modelled_token_gap_seconds or {}).get("p99", 0)

    def figures(self) -> dict:
        return {key: x for key, x in asdict(self).items() if x or key not in ("tenants", "drafts")}

    def as_json(self, costs: Costs, source: CostSource) -> dict:
        used = {"costs": asdict(costs), "costs_source": source.name}
        return {"version": JSON_VERSION, **self.figures(), **used}

    def as_text(self, costs: Costs, source: CostSource, mode: Mode) -> str:
        arrivals = "all at once"
        if self.request_rate:
            arrivals = f"over {self.arrival_span_seconds:,.1f} s, {self.request_rate:.3g} a second"
        counts = {
            "Requests": f"{self.requests:,} ({self.refused_requests:,} refused, "
            f"{self.cut_short_requests:,} cut short, {self.preemptions:,} preemptions)",
            "Arrivals": arrivals,
            "Prefix hits": mode.is_paged and f"{self.cached_prompt_tokens:,} prompt tokens",
            "Generated tokens": mode.generates and f"{self.generated_tokens:,}",
            "Prefill calls": f"{self.prefill_calls:,} ({self.prefill_padding_share:.0%} padding)",
            "Decode calls": mode.generates and f"{self.decode_calls:,}",
            "Padded KV tokens": mode.generates
            and f"{self.padded_kv_tokens:,} ({self.kv_padding_share:.0%} padding)",
            "Drafts": self.drafts.counts() if self.drafts else "",
        }
        together = f" over {self.replicas} replicas" if self.replicas > 1 else ""
        times = {
            "Costs": source.about,
            "Drafter": self.drafts.times() if self.drafts else "",
            "Card time": f"{self.modelled_seconds:,.1f} s{together}, "
            f"in {self.modelled_elapsed_seconds:,.1f} s{_hours(self.modelled_elapsed_seconds)} "
            "from first arrival to last token",
            "First token" if mode.generates else "Answer": _spread(
                self.modelled_first_token_seconds
            ),
            "Token gap": mode.generates and _spread(self.modelled_token_gap_seconds),
        }
        lines = [*_lines(counts), "", f"Modelled at {_prices(costs, mode)}:", *_lines(times)]
        if self.tenants:
            lines += ["", *_tenant_table(self.tenants, mode), *_tenant_notes(self.tenants)]
        return "\n".join(lines)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def _hours(seconds: float) -> str:
    return f" ({seconds / 3600:,.1f} hours)" if seconds >= 3600 else ""


def _lines(figures: Mapping[str, str | bool]) -> list[str]:
    return [f"{label:18}{text}" for label, text in figures.items() if text]


def _tenant_table(tenants: Sequence[TenantReport], mode: Mode) -> list[str]:
    """The name comes last, since a terminal may draw its characters at any width."""

    def longest_wait(tenant: TenantReport) -> float:
        return (tenant.modelled_first_token_seconds or {}).get("p99", 0)

    def pair(waits: dict[str, float] | None) -> str:
        return f"{duration(waits['p50'])} / {duration(waits['p99'])}" if waits else "none"

    slowest = sorted(tenants[LARGEST_SHOWN:], key=longest_wait, reverse=True)[:SLOWEST_SHOWN]
    chosen = [*tenants[:LARGEST_SHOWN], *slowest]
    first = "First token" if mode.generates else "Answer"
    columns = {
        "Card": [f"{t.card_share:.1%}" for t in chosen],
        "Weight": [f"{t.weight:g}" for t in chosen],
        "Requests": [f"{t.requests:,}" for t in chosen],
        "Refused": [f"{t.refused_requests:,}" for t in chosen],
        "Tokens in": [f"{t.prompt_tokens:,}" for t in chosen],
        "Tokens out": [f"{t.generated_tokens:,}" for t in chosen],
        f"{first} p50 / p99": [pair(t.modelled_first_token_seconds) for t in chosen],
        "Gap p50 / p99": [pair(t.modelled_token_gap_seconds) for t in chosen],
    }
    if not mode.generates:
        del columns["Tokens out"], columns["Gap p50 / p99"]
    if not any(tenant.refused_requests for tenant in chosen):
        del columns["Refused"]
    padded = [
        [cell.rjust(max(map(len, [title, *cells]))) for cell in (title, *cells)]
        for title, cells in columns.items()
    ]
    names = ["Tenant", *(shown(tenant.name) for tenant in chosen)]
    return ["  ".join(row) for row in zip(*padded, names, strict=True)]


def _tenant_notes(tenants: Sequence[TenantReport]) -> Iterator[str]:
    if len(tenants) > LARGEST_SHOWN + SLOWEST_SHOWN:
        yield (
            f"Of {len(tenants):,} tenants, these are the {LARGEST_SHOWN} largest, and the "
            f"{SLOWEST_SHOWN} others that wait longest. --json gives them all."
        )
    if limited := sum(tenant.has_unmodelled_rate_limits for tenant in tenants):
        yield (
            f"The rate limits of {limited:,} tenant(s) are not modelled: a server may refuse "
            "requests that are served here."
        )


def _prices(costs: Costs, mode: Mode) -> str:
    text = f"{costs.prefill_call_seconds * 1e3:,.2f} ms a prefill call"
    if costs.prefill_kv_token_seconds:
        text += f" plus {costs.prefill_kv_token_seconds * 1e6:.3g} us a token of its context"
    if mode.generates:
        text += (
            f", {costs.decode_call_seconds * 1e3:,.2f} ms a decode call and "
            f"{costs.kv_token_seconds * 1e6:.3g} us a padded KV token"
        )
    return text


def percentiles(seconds: np.ndarray, counts: np.ndarray | None = None) -> dict[str, float] | None:
    """Each of `seconds` occurred as often as `counts` says, or once. A NaN never occurred."""
    if counts is None:
        seconds = seconds[~np.isnan(seconds)]
        counts = np.ones(len(seconds))
    if not len(seconds):
        return None
    order = seconds.argsort()
    ranks = counts[order].cumsum(dtype=int)
    places = ranks.searchsorted([-(-ranks[-1] * share // 100) for share in PERCENTILES.values()])
    values = seconds[order[places]]
    return {name: round(float(value), 6) for name, value in zip(PERCENTILES, values, strict=True)}


def _spread(waits: dict[str, float] | None) -> str:
    if waits is None:
        return "none"
    return ", ".join(f"{name} {duration(seconds)}" for name, seconds in waits.items())
