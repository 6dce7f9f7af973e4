"""What a trace's columns mean. docs/traces.md says whose each name is."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from shlex import quote
from typing import Any, NamedTuple

from vllm_spyre.errors import ConfigError
from vllm_spyre.tools.planner.senders import Sender, Senders
from vllm_spyre.tools.planner.trace_files import BadLine, Cells, key_of


class Role(Enum):
    PROMPT = auto()
    OUTPUT = auto()
    MORE_PROMPT = auto()
    MORE_OUTPUT = auto()
    CACHED = auto()  # a part of the prompt
    # Anthropic and Bedrock count these beside the prompt, and some gateways within it.
    CACHE_READ = auto()
    CACHE_WRITE = auto()
    REASONING = auto()  # a part of the output, unless the total says otherwise
    TOTAL = auto()
    ARRIVAL = auto()
    HASH_IDS = auto()
    OUTPUT_HASH_IDS = auto()
    BLOCK = auto()
    TENANT = auto()
    IGNORED = auto()


TIME_NAMES = {"timestamp_ms": "ms", "timestamp_seconds": "seconds"}  # that tell their unit
# Of two names for one thing, the earlier is read.
NAMES = {
    Role.PROMPT: """prompt_tokens ContextTokens gen_ai.usage.input_tokens input_tokens
        inputTokenCount promptTokenCount request_tokens num_prefill_tokens prompt_len prompt_length
        input_len input_length prompt input""",
    Role.OUTPUT: """output_tokens GeneratedTokens completion_tokens outputTokenCount
        candidatesTokenCount response_tokens num_decode_tokens output_len output_length output""",
    Role.MORE_PROMPT: "toolUsePromptTokenCount",
    Role.MORE_OUTPUT: "thoughtsTokenCount",
    Role.CACHED: """cached_tokens num_cached_tokens cachedContentTokenCount prompt_cache_hit_tokens
        gen_ai.usage.cache_read.input_tokens cached_input_tokens cached""",
    Role.CACHE_READ: "cache_read_input_tokens cacheReadInputTokenCount",
    Role.CACHE_WRITE: "cache_creation_input_tokens cacheWriteInputTokens cacheWriteInputTokenCount",
    Role.REASONING: "reasoning_tokens gen_ai.usage.reasoning.output_tokens",
    Role.TOTAL: "total_tokens num_total_tokens totalTokenCount",
    Role.ARRIVAL: f"""timestamp arrival arrival_time arrived_at time created {" ".join(TIME_NAMES)}
        created_at start_time""",
    Role.HASH_IDS: "hash_ids",
    Role.OUTPUT_HASH_IDS: "output_hash_ids",
    Role.BLOCK: "hash_block_tokens",
    Role.TENANT: "tenant tenant_name tenant_id",
    # Parts of other counts.
    Role.IGNORED: """gen_ai.usage.cache_creation.input_tokens prompt_cache_miss_tokens
        ephemeral_5m_input_tokens ephemeral_1h_input_tokens""",
}
USER_ROLES = {
    "prompt": Role.MORE_PROMPT,
    "output": Role.MORE_OUTPUT,
    "cached": Role.CACHED,
    "arrival": Role.ARRIVAL,
    "tenant": Role.TENANT,
    "ignored": Role.IGNORED,
}
WITHOUT_CACHE = ("inputtokens", "inputtokencount")  # Anthropic's and Bedrock's
VAGUE = ("prompt", "input", "output", "cached")  # which mean other things deep in a reply

_KNOWN = {
    key_of(name): (role, rank)
    for role, names in NAMES.items()
    for rank, name in enumerate(names.split())
}
_COUNTS_TOKENS = re.compile(r"token(?!i[sz]er)|toks|cache(read|write|creation)")
_BREAKDOWN = re.compile(r"(prompt|completion|input|output)_tokens_details\.")
_NO_COUNT = re.compile(
    r"\b(max|min|limit|budget|remaining|per|rate|ratio|cost|price|ids?|time|latency|gap|first"
    r"|seconds?|secs?|ms|s)\b"
)
# 1234, 1234.0, 1,234 or 1 234. Not 1.234, which may be a fraction.
_WHOLE = re.compile(r"\+?(\d+)(?:[.,]0{1,2})?|([1-9]\d{0,2}(?:[,'\u2019_\s]\d{3})+)(?:\.0{1,2})?")
_NUMERIC = re.compile(r"\d[\d\s.,]*")
_EXPONENT = re.compile(r"\d+(\.\d+)?[eE]\+?\d{1,2}")


class Row(NamedTuple):
    """A request's whole lengths, and its other cells as the file has them."""

    line: int
    prompt: int
    output: int
    cached: int
    arrival: Any
    time_unit: str | None  # where the file tells it
    hash_ids: Any
    output_hash_ids: Any
    block: Any
    sender: Sender


class _Layout(NamedTuple):
    names: dict[Role, list[str]]  # the one that is read comes first
    keys: dict[str, str]  # the known name of each
    unknown: list[str]  # that seem to count tokens


class Columns:
    def __init__(self, generates: bool, stated: Mapping[str, str], senders: Senders) -> None:
        """An encoder's trace needs no output length. `stated` has the user's USER_ROLES."""
        for role in ("arrival", "tenant"):
            if list(stated.values()).count(role) > 1:
                raise ConfigError(f"--column names two columns as the {role}. Remove one.")
        self.bare = ["prompt", "output"] if generates else ["prompt"]
        self._generates, self._senders = generates, senders
        self._stated = {key_of(name): USER_ROLES[role] for name, role in stated.items()}
        self._unseen = {key_of(name): name for name in stated}
        self._layout = lru_cache(64)(self._lay_out)

    def lacks(self, names: Sequence[str]) -> str | None:
        roles = self._layout(tuple(names)).names.keys()
        has_output = roles & {Role.OUTPUT, Role.MORE_OUTPUT} or not self._generates
        if has_output and roles & {Role.PROMPT, Role.MORE_PROMPT}:
            return None
        output = " and an output length (output_tokens)" if self._generates else ""
        return (
            f"It needs a prompt length (prompt_tokens){output}. For another name, give "
            "--column NAME=prompt or --column NAME=output."
        )

    def require_the_stated(self) -> None:
        for name in self._unseen.values():
            raise ConfigError(f"--column names {name}, which the trace does not have. Remove it.")

    def row_of(self, record: Cells) -> Row:
        line, cells = record.line, record.by_name
        if needs := self.lacks(tuple(cells)):
            raise BadLine(line, f"it has {', '.join(cells)[:200] or 'no fields'}. {needs}")
        layout = self._layout(tuple(cells))
        for name in layout.unknown:
            if _NUMERIC.fullmatch(str(cells[name])) and _whole(cells[name]) != 0:
                raise _not_understood(line, name, f"({str(cells[name])[:20]}) is not understood")
        first = {role: names[0] for role, names in layout.names.items()}
        time_name = layout.keys.get(first.get(Role.ARRIVAL, ""))
        unit = next((unit for name, unit in TIME_NAMES.items() if key_of(name) == time_name), None)
        roles = Role.ARRIVAL, Role.HASH_IDS, Role.OUTPUT_HASH_IDS, Role.BLOCK
        arrival, ids, more_ids, block = (cells[first[r]] if r in first else None for r in roles)
        tenant = cells[first[Role.TENANT]] if Role.TENANT in first else None
        sender = self._senders.of(record, tenant)
        lengths = self._lengths(record, layout)
        return Row(line, *lengths, arrival, unit, ids, more_ids, block, sender)

    def _lengths(self, record: Cells, layout: _Layout) -> tuple[int, int, int]:
        """The whole prompt, the whole output, and how much of the prompt was cached."""
        line, cells = record.line, record.by_name

        def count(role: Role, label: str) -> int:
            if role not in layout.names:
                return 0
            name, *others = layout.names[role]
            is_needed = role in (Role.PROMPT, Role.OUTPUT)
            tokens = length(line, label, cells[name] if is_needed else cells[name] or 0)
            for other in others:
                is_count = "token" in key_of(other) or other.strip() == name
                if is_count and _whole(cells[other]) not in (None, tokens):
                    fault = f"is {cells[other]}, where {name} is {tokens}"
                    raise _not_understood(line, other, fault)
            return tokens

        def more(role: Role) -> int:
            return sum(length(line, name, cells[name] or 0) for name in layout.names.get(role, ()))

        prompt = count(Role.PROMPT, "prompt") + more(Role.MORE_PROMPT)
        output = count(Role.OUTPUT, "output") + more(Role.MORE_OUTPUT) if self._generates else 0
        cached, read = count(Role.CACHED, "cached"), count(Role.CACHE_READ, "cached")
        total = _whole(cells[layout.names[Role.TOTAL][0]]) if Role.TOTAL in layout.names else None
        if beside := read + count(Role.CACHE_WRITE, "cached"):
            prompt_key = layout.keys.get(layout.names.get(Role.PROMPT, [""])[0])
            if prompt_key in WITHOUT_CACHE or total == prompt + beside + output:
                prompt += beside
            elif total != prompt + output and Role.CACHED not in layout.names:
                name = layout.names[Role.CACHE_READ if read else Role.CACHE_WRITE][0]
                fault = "may or may not be in the prompt's length. If not, call that input_tokens"
                raise _not_understood(line, name, fault)
        if total and self._generates and total > prompt + output:
            if total != prompt + output + count(Role.REASONING, "reasoning"):
                raise BadLine(
                    line,
                    f"{(name := layout.names[Role.TOTAL][0])} is {total}, but its prompt and "
                    f"output add up to {prompt + output}. Name the rest with --column NAME=prompt "
                    f"or NAME=output, or give --column {quote(f'{name}=ignored')}.",
                )
            output = total - prompt
        return prompt, output if self._generates else 1, max(cached, read)  # 1: a vector or a score

    def _lay_out(self, names: tuple[str, ...]) -> _Layout:
        layout, ranks = _Layout({}, {}, []), {}
        for name in names:
            if found := self._recognise(name):
                layout.keys[name], role, rank = found
                # The request's own fields come before those of an object that is nested in it.
                is_nested = "." in name and "usage" not in name and found[0] not in self._stated
                ranks[name] = layout.keys[name] in VAGUE, is_nested, rank
                layout.names.setdefault(role, []).append(name)
            elif _COUNTS_TOKENS.search(key_of(name)) and not _BREAKDOWN.search(name):
                words = re.sub(r"[\W_]|(?<=[a-z])(?=[A-Z])", " ", name).lower()
                if not _NO_COUNT.search(words):
                    layout.unknown.append(name)
        for alike in layout.names.values():
            alike.sort(key=ranks.__getitem__)
        return layout

    def _recognise(self, name: str) -> tuple[str, Role, int] | None:
        """By the longest known ending of a dotted name."""
        parts = name.split(".")
        keys = [key_of("".join(parts[start:])) for start in range(len(parts))]
        for key in filter(self._stated.__contains__, keys):
            self._unseen.pop(key, None)
            return key, self._stated[key], -1
        for key in filter(_KNOWN.__contains__, keys):
            if key not in VAGUE or key == keys[0] or parts[-2] == "usage":
                return key, *_KNOWN[key]
        return None


def length(line: int, name: str, value: Any) -> int:
    if value in (None, ""):
        raise BadLine(line, f"the {name} length is missing.")
    if (tokens := _whole(value)) is None:
        shown = repr(value)[:40]
        raise BadLine(line, f"the {name} length is {shown}, not a count of tokens like 1234.")
    return tokens


def _whole(value: Any) -> int | None:
    text = str(value).strip()
    if _EXPONENT.fullmatch(text):  # as numpy and spreadsheets write numbers
        text = str(float(text))
    match = _WHOLE.fullmatch(text) if len(text) < 20 else None
    return int(re.sub(r"\D", "", match[1] or match[2])) if match else None


def _not_understood(line: int, name: str, fault: str) -> BadLine:
    if name != name.strip():
        return BadLine(line, f"two columns are called {name.strip()}. Remove one.")
    return BadLine(
        line,
        f"the count of tokens {name} {fault}. Say what it is, with --column "
        f"{quote(f'{name}=ROLE')}: prompt or output to add it to that length, cached for the "
        "prompt's part that hit the cache, or ignored.",
    )
