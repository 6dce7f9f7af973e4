"""Who sent each request of a trace, and how a server would treat it."""

from collections.abc import Mapping
from math import inf, isnan, nan
from typing import Any, NamedTuple

from vllm_spyre.tools.planner.trace_files import BadLine, Cells, is_from_a_server

LONGEST_SHOWN = 40  # characters of a name


class Sender(NamedTuple):
    """The default is the one client of all rows that name no tenant."""

    tenant: str | None = None
    weight: float = 1.0
    priority: int = 0
    cache: str = ""  # only requests with the same one share prefixes
    has_rate_limits: bool = False


class Senders:
    def __init__(self, listed: Mapping[str, Sender] | None) -> None:
        """`listed` has the tenants of the tenants file, if there is one."""
        self._listed = listed
        self._known: dict[Sender, Sender] = {}  # so that a long trace holds each only once

    def of(self, record: Cells, tenant_cell: Any) -> Sender:
        name, is_ours = _name(record.line, tenant_cell), is_from_a_server(record.by_name)
        if name is None:
            sender = Sender()
        elif self._listed is not None:
            # A table's numbers gain a decimal point when their column has an empty cell.
            if not (found := self._listed.get(name) or self._listed.get(name.removesuffix(".0"))):
                raise BadLine(
                    record.line,
                    f"the tenants file has no tenant {shown(name)} with a key. Add it there, or "
                    "unset VLLM_SPYRE_TENANTS_FILE.",
                )
            sender = found
        elif is_ours:  # a server's ids already differ wherever its tenants shared no cache
            sender = Sender(name, _weight(record))
        else:
            sender = Sender(name, cache=name)
        if is_ours:
            sender = sender._replace(priority=_priority(record))
        return self._known.setdefault(sender, sender)


def shown(name: str | None) -> str:
    """As one short line, which a terminal takes for plain text."""
    if name is None:
        return "(no tenant)"
    if len(name) > LONGEST_SHOWN:  # long names often differ only at their end
        name = f"{name[: LONGEST_SHOWN // 2]}...{name[-LONGEST_SHOWN // 2 :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def _name(line: int, cell: Any) -> str | None:
    if cell is None or isinstance(cell, str):
        return (cell or "").strip() or None
    if type(cell) not in (int, float):
        raise BadLine(line, f"its tenant is {repr(cell)[:40]}, not a name or a number.")
    return None if isinstance(cell, float) and isnan(cell) else str(cell).removesuffix(".0")


def _weight(record: Cells) -> float:
    if not 0 < (weight := _number(record, "weight", 1)) < inf:
        raise BadLine(record.line, "its weight is not a number above 0.")
    return weight


def _priority(record: Cells) -> int:
    if not (priority := _number(record, "priority", 0)).is_integer():
        raise BadLine(record.line, "its priority is not a whole number.")
    return int(priority)


def _number(record: Cells, key: str, default: float) -> float:
    cell = record.by_name.get(key)
    try:
        return float(default if cell in (None, "") else str(cell))
    except ValueError:
        return nan
