"""Rewrites the manual's generated tables from the code."""

import re
from dataclasses import fields
from pathlib import Path
from unittest import mock

from vllm_spyre import settings
from vllm_spyre.config.flags.engine_flags import REFUSED
from vllm_spyre.config.limits.profiles import BUILT_IN, HOSTS, read_profiles
from vllm_spyre.frontend import body_limits, body_size, params, request_budget
from vllm_spyre.grammars import limits as grammars
from vllm_spyre.metrics.steps import StepMetrics, publish_start_up
from vllm_spyre.metrics.tenants import TenantSeries
from vllm_spyre.tools.planner.columns import NAMES, Role

PAGES = sorted(Path(__file__).parent.glob("*.md"))
PROFILES = read_profiles(BUILT_IN)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def default(setting):
    value = setting.default
    return "unset" if value is None else f"`{value if isinstance(value, str) else int(value)}`"


def as_code(text):
    return re.sub(r"--[a-z-]+|VLLM_\w+|/metrics", r"`\g<0>`", text[0].upper() + text[1:])


def grouped(pairs):
    """One row for all the names that have the same cells."""
    names = {}
    for name, *cells in pairs:
        names.setdefault(tuple(cells), {})[name] = None
    return [[", ".join(group), *cells] for cells, group in names.items()]


def limits(kind, columns):
    rows = []
    for profile in PROFILES:
        for entry in getattr(profile, kind):
            values = [getattr(entry, name) for name in columns.values()]
            rows.append([profile.name, *(f"{value:,}" if value else "" for value in values)])
    return table(["Profiles", *columns], grouped(rows))


def hosts():
    rows = grouped([p.name, " and ".join(p.hosts)] for p in PROFILES if p.hosts != HOSTS)
    return "".join(f"IBM lists these only for {listed}: {names}.\n" for names, listed in rows)


def metrics(*writers):
    """Each writer is given stand-ins for its files and its deployment, and declares its series."""
    files, rows = mock.MagicMock(), {}
    for writer in writers:
        writer(files, mock.MagicMock())
    for kind, (name, about, *_), labels in (c for c in files.method_calls if "." not in c[0]):
        name += "_total" if kind == "counter" else ""
        labels = ",".join(label for label in labels if label != "tenant")
        about += " A histogram." if kind == "histogram" else ""
        rows[f"`{name}{{{labels}}}`" if labels else f"`{name}`"] = about
    return table(["Name", "Meaning"], rows.items())


REQUEST_LIMITS = {
    "Bytes of text in one prompt": body_limits.MAX_PROMPT_BYTES,
    "Bytes of text in all prompts": body_limits.MAX_TEXT_BYTES,
    "Token ids sent in place of text": body_size.MAX_TOKEN_IDS,
    "Messages and their parts": body_size.MAX_ITEMS,
    "Images": body_size.MAX_IMAGES,
    "`n`": params.MAX_N,
    "Sequences": body_limits.MAX_SEQUENCES,
    "Beams": body_limits.MAX_BEAMS,
    "Prompt tokens of all sequences": request_budget.PROMPT_TOKENS.most,
    "`max_tokens` of all sequences": request_budget.NEW_TOKENS.most,
    "Logprobs of a completion": request_budget.LOGPROBS.most,
    "Logprobs of a chat": request_budget.CHAT_LOGPROBS.most,
    "Logprobs of a stream": request_budget.STREAMED_LOGPROBS.most,
    "Numbers in embeddings, as JSON": request_budget.FLOATS.most,
    "Seconds to compile a grammar": grammars.COMPILE_SECONDS,
    "MiB of memory for a grammar": grammars.MEMORY // grammars.MIB,
}
COLUMNS = {
    "Prompt length": Role.PROMPT,
    "Output length": Role.OUTPUT,
    "Arrival, for `--arrivals trace`": Role.ARRIVAL,
    "Shared prefixes (optional)": Role.HASH_IDS,
    "Cache hits (optional)": Role.CACHED,
    "Tenant (optional)": Role.TENANT,
}
TABLES = {
    "continuous": limits(
        "continuous",
        {
            "Cards": "cards",
            "Context": "max_model_len",
            "Batch": "max_batch",
            "Volume": "max_volume",
            "Blocks": "num_blocks",
        },
    ),
    "shapes": limits(
        "static",
        {
            "Cards": "cards",
            "Prompt": "prompt_len",
            "New tokens": "new_tokens",
            "Batch": "batch_size",
        },
    ),
    "variables": table(
        ["`VLLM_SPYRE_` +", "Default", "Meaning"],
        [[f"`{s.name.upper()}`", default(s), s.metadata["doc"]] for s in fields(settings.Settings)],
    ),
    "compiler": table(
        ["Variable", "Meaning"],
        [[f"`{name}`", doc] for name, doc in settings.COMPILER_LIMITS.items()],
    ),
    "idle": table(
        ["`VLLM_SPYRE_` +", "Why"],
        grouped([f"`{name}`", as_code(why)] for name, why in settings.WITHOUT_EFFECT.items()),
    ),
    "refused": table(
        ["Flags", "Why"],
        grouped(
            [f"`--{name.replace('_', '-')}`", as_code(why)] for name, (_, why) in REFUSED.items()
        ),
    ),
    "hosts": hosts(),
    "requests": table(
        ["What", "At most"], [[what, f"{most:,.0f}"] for what, most in REQUEST_LIMITS.items()]
    ),
    "columns": table(
        ["Column", "Names"],
        [[what, f"`{'`, `'.join(NAMES[role].split())}`"] for what, role in COLUMNS.items()],
    ),
    "device_metrics": metrics(StepMetrics, lambda *given: publish_start_up(*given, 0.0)),
    "tenant_metrics": metrics(TenantSeries),
}


def render(page):
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{TABLES[match[2]]}\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render(page.read_text()))
