"""Reads a trace's arrival times. The whole column has one reading, or the doubt is named."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from dateutil import parser

from vllm_spyre.errors import ConfigError
from vllm_spyre.tools.planner.columns import Row
from vllm_spyre.tools.planner.trace_files import BadLine

TIME_UNITS = {"seconds": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400}
DATE_ORDERS = ("day-first", "month-first")
UNIX_YEARS = (1e9, 4.2e9)  # 2001 to 2103, in seconds
SPREADSHEET_YEARS = (36526, 73051)  # 2000 to 2099, in days
NO_DATE = datetime(4, 1, 1)  # for what a cell leaves out
CROWDED_MINUTE = 10  # requests, which would make a false burst if all came at its start
FIX = (
    "Give `timestamp` in seconds or as 2025-01-31 09:30:00, name another column with "
    "--column NAME=arrival, or leave out --arrivals trace."
)

_NUMBERS = {
    decimal: re.compile(
        rf"[+-]?(?=[.,]?\d)(\d{{0,30}}|[1-9]\d{{0,2}}([{group}'\u2019_\s]\d{{3}}){{1,9}})"
        rf"([{decimal}]\d{{1,30}})?([eE][+-]?\d{{1,2}})?"
    )
    for decimal, group in (".,", ",.")
}
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{2,4})")


class _DateFormats(parser.parserinfo):
    JUMP = [*parser.parserinfo.JUMP, "_"]  # noqa: RUF012


class Clock(NamedTuple):
    """What the user has said about the times."""

    unit: str | None = None
    date_order: str | None = None
    is_rescaled: bool = False  # to another rate, so that their unit does not matter


class _Cell(NamedTuple):
    row: Row
    text: str


def read_times(rows: Sequence[Row], clock: Clock, delimiter: str) -> list[float]:
    """In seconds, from any origin."""
    cells = [_Cell(row, "" if row.arrival is None else str(row.arrival).strip()) for row in rows]
    is_number = [any(form.fullmatch(cell.text) for form in _NUMBERS.values()) for cell in cells]
    numbers = [cell for cell, numeric in zip(cells, is_number, strict=True) if numeric]
    dates = [cell for cell, numeric in zip(cells, is_number, strict=True) if not numeric]
    moments = _dates(dates, clock.date_order) if dates else []
    if dates and clock.unit:
        raise _bad(dates[0], "is no number. Remove --time-unit.")
    if clock.date_order and not dates:
        raise ConfigError("--date-order is for a trace with dates. Remove it.")
    seconds = _in_seconds(numbers, _numbers(numbers, delimiter), clock) if numbers else []
    if moments and seconds and min(seconds) < UNIX_YEARS[0]:
        raise _bad(numbers[seconds.index(min(seconds))], f"is a number among dates. {FIX}")
    either = iter(moments), iter(seconds)
    return [next(either[numeric]) for numeric in is_number]


def _numbers(cells: list[_Cell], delimiter: str) -> list[float]:
    """With a decimal point or with a decimal comma, whichever fits every cell."""
    readings, misfits = {}, []
    for decimal, form in _NUMBERS.items():
        if misfit := next((cell for cell in cells if not form.fullmatch(cell.text)), None):
            misfits.append(misfit)
            continue
        marks = re.compile(rf"[^\d{decimal}eE+-]")
        readings[decimal] = [float(marks.sub("", c.text).replace(",", ".")) for c in cells]
    if not readings:
        other = f"{misfits[1].text!r} in line {misfits[1].row.line}"
        raise _bad(misfits[0], f"has another decimal mark than {other}. Use one mark for all.")
    if len(readings) == 1 or readings["."] == readings[","]:
        return next(iter(readings.values()))
    in_order = [times for times in readings.values() if times == sorted(times)]
    if not (doubtful := next((cell for cell in cells if "," in cell.text), None)):
        return in_order[0] if in_order and delimiter == ";" else readings["."]
    if len(in_order) == 1:
        return in_order[0]
    if delimiter == ";":  # which is used because the comma is the decimal mark
        return readings[","]
    raise _bad(
        doubtful,
        f"may be {doubtful.text.replace(',', '')} or {doubtful.text.replace(',', '.')}. Write the "
        "column with a decimal point, and no mark for thousands.",
    )


def _in_seconds(cells: list[_Cell], numbers: list[float], clock: Clock) -> list[float]:
    units = [clock.unit or cell.row.time_unit or _unix_unit(n) for cell, n in zip(cells, numbers)]  # noqa: B905
    if not all(units):
        units = [clock.unit or cell.row.time_unit for cell in cells]
        if not clock.is_rescaled:
            _require_seconds(numbers, has_hash_ids=any(cell.row.hash_ids for cell in cells))
    return [n * TIME_UNITS[unit or "seconds"] for n, unit in zip(numbers, units, strict=True)]


def _unix_unit(number: float) -> str | None:
    """Unix time shows its unit by its size."""
    units = ("seconds", "ms", "us", "ns")
    return next((u for u in units if UNIX_YEARS[0] <= number * TIME_UNITS[u] < UNIX_YEARS[1]), None)


def _require_seconds(numbers: list[float], has_hash_ids: bool) -> None:
    """Public traces have the same keys in seconds and in milliseconds, so only the pace tells."""
    first, span = min(numbers), max(numbers) - min(numbers)
    if not span:
        return
    gap, longest_likely = span / (len(numbers) - 1), 100
    if all(number.is_integer() for number in numbers):
        longest_likely = 1 if has_hash_ids else 20  # Mooncake's traces have both marks
    is_date = SPREADSHEET_YEARS[0] <= first < SPREADSHEET_YEARS[1] and gap < 0.1
    if is_date or (first + span < 1 and gap < 1e-4):
        unit, name = "days", "a spreadsheet's dates or times"
    elif gap > longest_likely:
        unit, name = "ms", "milliseconds, as Mooncake's are"
    else:
        return
    raise ConfigError(
        f"The unit of the trace's times is in doubt. As seconds they span {span:.6g} s, with a "
        f"request every {gap:.3g} s. If they are {name}, give --time-unit {unit}. If they are "
        "seconds, give --time-unit seconds."
    )


def _dates(cells: list[_Cell], order: str | None) -> list[float]:
    written = [(cell, found) for cell in cells if (found := _DAY_AND_MONTH.search(cell.text))]
    if len({found[4][-2:] for _, found in written}) > len({found[1] for _, found in written}):
        raise _bad(written[0][0], "may begin with its year. Write the year with four digits.")
    orders = [order] if order else list(DATE_ORDERS)
    for cell, found in written:
        months = dict(zip(DATE_ORDERS, (int(found[3]), int(found[1])), strict=True))
        if not (orders := [each for each in orders if months[each] <= 12]):
            raise _bad(cell, f"does not have its day and month in the order of the rest. {FIX}")
    if all(found[2] == "." for _, found in written):  # dates with dots have the day first
        orders = orders[:1]
    times, *other = (_moments(cells, each == "day-first") for each in orders)
    if other and any(abs(b - a) > 1 for a, b in pairwise(map(float.__sub__, times, other[0]))):
        choices = " or ".join(f"--date-order {each}" for each in DATE_ORDERS)
        raise _bad(written[0][0], f"may have its day or its month first. Give {choices}.")
    if not any(time % 60 for time in times) and len(times) > CROWDED_MINUTE * len(set(times)):
        raise _bad(
            cells[0],
            "has no seconds, nor has any other, so each minute's requests would come at once. "
            "Save the times with their seconds, or use --request-rate without --arrivals trace.",
        )
    return times


def _moments(cells: list[_Cell], day_first: bool) -> list[float]:
    zones: set[str] = set()

    def offset_of(name: str | None, offset: int | None) -> int:
        """Only differences count, so one zone that is known by name alone needs no offset."""
        zones.update([name] if name and offset is None else [])
        return offset or 0

    moments, read = [], parser.parser(_DateFormats()).parse
    for cell in cells:
        if not cell.text:
            raise BadLine(cell.row.line, f"the arrival time is missing. {FIX}")
        swap = day_first and bool(_DAY_AND_MONTH.search(cell.text))  # never after a year
        try:
            moment = read(cell.text, default=NO_DATE, dayfirst=swap, tzinfos=offset_of)
            moments.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
        except (ValueError, ArithmeticError):
            raise _bad(cell, f"cannot be read. {FIX}") from None
        if moment.date() == NO_DATE.date():
            raise _bad(cell, f"has no date. {FIX}")
        if len(zones) > 1:
            raise _bad(cell, "is in another zone than those before. Give offsets, such as +01:00.")
    return moments


def _bad(cell: _Cell, fault: str) -> BadLine:
    return BadLine(cell.row.line, f"the arrival time {cell.text[:40]!r} {fault}")
