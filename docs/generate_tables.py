"""Rewrites the manual's generated tables from the code."""

import re
from dataclasses import fields
from pathlib import Path

from vllm_spyre import settings
from vllm_spyre.config.flags.engine_flags import REFUSED
from vllm_spyre.config.limits.profiles import BUILT_IN, HOSTS, read_profiles

PAGES = [Path(__file__).with_name(f"{name}.md") for name in ("settings", "migrating", "limits")]
PROFILES = read_profiles(BUILT_IN)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def default(setting):
    value = setting.default
    return "unset" if value is None else f"`{value if isinstance(value, str) else int(value)}`"


def as_code(text):
    return re.sub(r"--[a-z-]+|VLLM_\w+|/metrics", r"`\g<0>`", text[0].upper() + text[1:])


def limits(kind, columns):
    rows = [
        [
            profile.name,
            *(
                f"{getattr(entry, name):,}" if getattr(entry, name) else ""
                for name in columns.values()
            ),
            "any" if profile.hosts == HOSTS else ", ".join(profile.hosts),
        ]
        for profile in PROFILES
        for entry in getattr(profile, kind)
    ]
    return table(["Profile", *columns, "Hosts"], rows)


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
        [[f"`{name}`", as_code(why)] for name, why in settings.WITHOUT_EFFECT.items()],
    ),
    "refused": table(
        ["Flag", "Why"],
        [[f"`--{name.replace('_', '-')}`", as_code(why)] for name, (_, why) in REFUSED.items()],
    ),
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
