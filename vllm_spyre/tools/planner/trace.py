"""A trace: the requests to replay, with their lengths, arrivals and shared prefixes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from vllm_spyre.errors import ConfigError
from vllm_spyre.tools.planner import prefixes
from vllm_spyre.tools.planner.columns import Columns, Row, length
from vllm_spyre.tools.planner.prefixes import Runs
from vllm_spyre.tools.planner.senders import Sender, Senders
from vllm_spyre.tools.planner.times import Clock, read_times
from vllm_spyre.tools.planner.trace_files import BadLine, read_records


class Entry(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    arrival: float = 0.0  # seconds after the first request
    shared: Runs = ()  # tenants that share no cache have no token in common
    is_open: bool = False  # it allows the rest of the context, and does not state its length
    sender: Sender = Sender()


def read_trace(
    path: str | Path,
    limit: int | None = None,
    clock: Clock | None = None,
    *,
    roles: Mapping[str, str] | None = None,
    hash_block_tokens: int | None = None,
    generates: bool = True,
    tenants: Mapping[str, Sender] | None = None,
) -> list[Entry]:
    """The file's first `limit` requests. With a clock, in the order of their arrival times."""
    columns, rows, delimiter = Columns(generates, roles or {}, Senders(tenants)), [], ""
    try:
        for record in islice(read_records(path, columns.lacks, columns.bare), limit):
            rows.append(columns.row_of(record))
            delimiter = record.delimiter
        if not rows:
            raise ConfigError(f"The trace {path} holds no requests.")
        columns.require_the_stated()
        times = read_times(rows, clock, delimiter) if clock else [0.0] * len(rows)
        in_order = sorted(zip(times, rows, strict=True), key=lambda pair: pair[0])
        shared = _shared([row for _, row in in_order], hash_block_tokens)
    except BadLine as fault:
        raise ConfigError(f"{path}, {fault}") from None
    except OSError as error:
        raise ConfigError(f"The trace {path} cannot be read: {error.strerror}.") from None
    first = in_order[0][0]
    return [
        Entry(row.prompt, row.output, time - first, runs, sender=row.sender)
        for (time, row), runs in zip(in_order, shared, strict=True)
    ]


def typical_trace(requests: int, prompt: int, output: int, cached: int) -> list[Entry]:
    """Requests that are all alike, and begin with the same `cached` tokens."""
    return [Entry(prompt, output, shared=((0, cached),) if cached else ())] * requests


def rows_by_tenant(trace: Sequence[Entry]) -> dict[str | None, list[int]]:
    """It is empty if no row names a tenant."""
    rows = defaultdict(list)
    if any(entry.sender.tenant for entry in trace):
        for row, entry in enumerate(trace):
            rows[entry.sender.tenant].append(row)
    return dict(rows)


def _shared(rows: Sequence[Row], block: int | None) -> list[Runs]:
    ids = [_ids(row.line, row.hash_ids) for row in rows]
    if any(ids):
        return _shared_by_ids(rows, ids, block)
    if block:
        raise ConfigError("--hash-block-tokens is for a trace with hash_ids. Remove it.")
    for row in rows:
        if row.cached > row.prompt:
            raise BadLine(
                row.line,
                f"it has {row.cached} cached tokens in a prompt of {row.prompt}. If the prompt's "
                "length leaves them out, call the columns input_tokens and "
                "cache_read_input_tokens.",
            )
    return prefixes.from_counts([(r.cached, r.prompt, r.output, r.sender.cache) for r in rows])


def _shared_by_ids(rows: Sequence[Row], ids: list[list[str]], block: int | None) -> list[Runs]:
    """A row's own block size comes before the flag's, and that before one that fits all rows."""
    listed = list(zip(rows, ids, strict=True))
    block = block or prefixes.block_size_of(
        [(row.prompt, len(own)) for row, own in listed if own and not row.block]
    )
    new_token = count().__next__
    tokens_in: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(new_token))  # by cache
    shared = []
    for row, own in listed:
        size = length(row.line, "hash block's", row.block) if row.block else block
        if own and not (size and (len(own) - 1) * size < row.prompt):
            raise BadLine(
                row.line,
                f"it has {len(own)} hash_ids for {row.prompt} tokens, and "
                + (
                    f"blocks of {size} need fewer. "
                    if size
                    else "no one block size fits all rows. "
                )
                + "Say how many tokens an id stands for, with --hash-block-tokens.",
            )
        # Without ids for the answer, the prompt's last block may be a part of one.
        answer = _ids(row.line, row.output_hash_ids)
        end = row.prompt + (row.output if answer else 0)
        blocks = [tokens_in[row.sender.cache][name] for name in own + answer]
        shared.append(prefixes.from_blocks(blocks, size or 0, end))
    return shared


def _ids(line: int, value: Any) -> list[str]:
    """A list, or one in a cell: [1, 2, 3] or 1 2 3."""
    if value is None or isinstance(value, str):
        return re.findall(r"[^\s,;|\[\]'\"]+", value or "")
    if isinstance(value, list) and all(type(item) in (int, float, str) for item in value):
        return [str(item).removesuffix(".0") for item in value]
    raise BadLine(line, f"its hash_ids are {repr(value)[:40]}, not a list like [1, 2, 3].")
