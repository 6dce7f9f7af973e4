"""Finds a trace's records in CSV or JSON."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger

logger = get_logger(__name__)

# Latin-1 serves for any other encoding: it keeps digits, and keeps tenants' names apart. UTF-16
# needs its byte-order mark: without one, the library takes some ordinary files for UTF-16.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # lines, so that a title may stand above it
SNIFFED = 2000  # characters of the header
COMMENTS = ("# ", "//", "```")
SERVERS_ROW = '{"format":"vllm-spyre-trace"'  # how each row of a server's own trace begins
SERVERS_VERSIONS = ("1", "2")

Lines = Iterator[tuple[int, str]]


class Cells(NamedTuple):
    """One request, as the file has it. Nested names are joined by dots."""

    line: int
    by_name: dict[str, Any]
    delimiter: str = ""


class BadLine(Exception):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: {fault}")


def read_records(
    path: str | Path, lacks: Callable[[list[str]], str | None], bare: list[str]
) -> Iterator[Cells]:
    """`lacks` says what a header still needs. A table with none has the columns `bare`."""
    text = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=inf).best()
    numbered = enumerate(io.StringIO(str(text), newline=None), start=1)
    lines = ((n, line) for n, line in numbered if _is_filled(line))
    if not (top := list(islice(lines, HEADER_WITHIN))):
        return iter(())
    if top[0][1].lstrip().startswith(("{", "[")):
        return _json_records(chain(top, lines))
    for index, (line, header) in enumerate(top):
        delimiter, names = _split(line, header)
        if not lacks(names):
            return _csv_records(chain(top[index + 1 :], lines), delimiter, names)
    line, first = top[0]
    delimiter, cells = _split(line, first)
    if len(cells) == len(bare) and all(cell[:1].isdigit() for cell in cells):
        return _csv_records(chain(top, lines), delimiter, bare)
    if "\0" in first:
        raise ConfigError(f"The trace {path} is not text. Save it as CSV or JSON Lines, in UTF-8.")
    raise BadLine(line, f"{first.strip()[:60]!r} is no header of a CSV trace. {lacks(cells)}")


def key_of(name: str) -> str:
    """Case, spaces and punctuation do not count in a name."""
    return "".join(filter(str.isalnum, name.lower()))


def is_from_a_server(row: dict[str, Any]) -> bool:
    return row.get("format") == "vllm-spyre-trace"


def _is_filled(line: str) -> bool:
    return bool(line.strip().strip("\x1a")) and not line.startswith(COMMENTS)


def _split(line: int, header: str) -> tuple[str, list[str]]:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(DELIMITERS, key=header.count, reverse=True)  # a name may hold one
    # It needs some delimiter to find, even in a table of one column.
    delimiter = sniffer.sniff(f"{header[:SNIFFED].strip()},", DELIMITERS).delimiter
    return delimiter, _cells(line, iter([header]), delimiter)


def _cells(line: int, text: Iterator[str], delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader(text, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise BadLine(line, f"{error}. Look for a quote that is not closed.") from None
    return [cell.strip() for cell in cells]


def _csv_records(lines: Lines, delimiter: str, names: list[str]) -> Iterator[Cells]:
    keys = list(map(key_of, names))
    # A name that is used twice gets a mark that its key ignores, so that both cells are seen.
    names = [name + " " * names[:place].count(name) for place, name in enumerate(names)]
    for line, text in lines:
        # A quoted cell may go on in later lines.
        cells = _cells(line, chain([text], (more for _, more in lines)), delimiter)
        if not any(cells) or list(map(key_of, cells)) == keys:  # joined files repeat their header
            continue
        if cells[0].lower() in ("total", "sum", "mean", "average"):
            raise BadLine(line, f"the row {cells[0]!r} is no request. Remove it.")
        if any(cells[len(names) :]):
            raise BadLine(line, f"it has {len(cells)} cells, and the header has {len(names)}.")
        cells += [""] * (len(names) - len(cells))
        yield Cells(line, dict(zip(names, cells, strict=False)), delimiter)


def _json_records(lines: Lines) -> Iterator[Cells]:
    """JSON Lines, or else one document: an object, or a list of them."""
    for count, (line, text) in enumerate(lines):
        document = _parse(text)
        start = text.strip()[: len(SERVERS_ROW)]
        is_cut = SERVERS_ROW.startswith(start) and text.count("{") > text.count("}")
        if is_cut and (count or start != "{"):
            logger.warning("Line %d of the trace is left out: the server did not finish it.", line)
            continue
        if document is None and not count:
            document = _parse("".join([text, *(more for _, more in lines)]))
        for record in document if isinstance(document, list) else [document]:
            if not isinstance(record, dict):
                raise BadLine(line, "it is not one whole JSON object, as JSON Lines needs.")
            if "input_lens" in record or "total_input_tokens" in record:
                yield from _benchmark_records(line, record)
                continue
            version = record.get("version")
            if is_from_a_server(record) and str(version).removesuffix(".0") not in SERVERS_VERSIONS:
                known = f"only {' and '.join(SERVERS_VERSIONS)} are known"
                raise BadLine(line, f"its version is {version!r}, and {known}. Upgrade vllm-spyre.")
            yield Cells(line, dict(_flattened(record)))


def _parse(text: str) -> Any:
    try:
        return json.loads(text.encode())
    except (ValueError, RecursionError):
        return None


def _flattened(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The outermost come first."""
    objects = [("", record)]
    for prefix, fields in objects:
        for name, value in fields.items():
            if isinstance(value, dict):
                objects.append((f"{prefix}{name}.", value))
            else:
                yield prefix + name, value


def _benchmark_records(line: int, results: dict) -> Iterator[Cells]:
    """What `vllm bench serve` saves: a list for each field. An encoder's has only the first."""
    if not isinstance(prompts := results.get("input_lens"), list):
        raise BadLine(line, "it has only totals. Run `vllm bench serve` with --save-detailed.")
    lists = [results.get(name) or [None] * len(prompts) for name in ("output_lens", "start_times")]
    if any(not isinstance(values, list) or len(values) != len(prompts) for values in lists):
        raise BadLine(line, "input_lens, output_lens and start_times are not lists of one length.")
    names = "prompt", "output", "timestamp_seconds"
    metadata = {"tenant": results["tenant"]} if "tenant" in results else {}  # from --metadata
    for cells in zip(prompts, *lists, strict=True):
        yield Cells(line, dict(zip(names, cells, strict=True)) | metadata)
