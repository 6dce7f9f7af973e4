"""The tenants file: who may use the server, and how much of it.

A key may stand anywhere in a file that has a mistake. So a refusal gives the line, and never
quotes the file.
"""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import yaml
from yaml.constructor import SafeConstructor
from yaml.reader import ReaderError

from vllm_spyre.errors import ConfigError

VERSION = 1
MAX_TENANTS = 1000
MAX_BYTES = 2**20
MIN_KEY_LENGTH = 16
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]+")  # the characters of a bearer token
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


class Tenant(msgspec.Struct, frozen=True):
    name: str
    weight: float = 1.0
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    highest_priority: int = 0  # lower is more urgent
    cache_group: str | None = None
    load_adapters: bool = False
    operator: bool = False

    def salt(self, clients_salt: str | None) -> str:
        """No name holds a colon, so no salt of a client's can spell that of another tenant."""
        owner = f"group:{self.cache_group}" if self.cache_group else f"tenant:{self.name}"
        return f"{owner}:{clients_salt or ''}"


@dataclass(frozen=True)
class Tenants:
    names: tuple[str, ...] = ()
    by_digest: Mapping[bytes, Tenant] = field(default_factory=dict, repr=False)

    def with_key(self, key: str) -> Tenant | None:
        """The time that the look-up takes can tell only of digests, and so of no key."""
        return self.by_digest.get(_digest(key))


def read_tenants(path: str) -> Tenants:
    return parse_tenants(read_file(path), path)


def read_file(path: str) -> bytes:
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe would block, or be read once
            raise ConfigError(f"VLLM_SPYRE_TENANTS_FILE must name a file, and {path} is not one.")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"The tenants file {path} (VLLM_SPYRE_TENANTS_FILE) cannot be read: {error.strerror}."
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"The tenants file {path} is over {MAX_BYTES} bytes. Shorten it.")
    return data


def parse_tenants(data: bytes, path: str) -> Tenants:
    try:
        return _tenants(_compose(data))
    except _Mistake as mistake:
        message = f"The tenants file {path}, line {mistake.line}: {mistake.problem}."
    raise ConfigError(message)  # out here it has no context, in which YAML's error quotes the file


class _Mistake(Exception):
    def __init__(self, where: yaml.Node | int, problem: str) -> None:
        self.line = where if isinstance(where, int) else _line(where)
        self.problem = problem


def _compose(data: bytes) -> yaml.Node:
    """Nodes keep their lines and their repeated fields, which loading would lose."""
    try:
        root: yaml.Node | None = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        first, *others = (m.line + 1 for m in (error.problem_mark, error.context_mark) if m)
        start = f" (in what starts on line {others[0]})" if others and others[0] != first else ""
        raise _Mistake(
            first,
            f"this is not one valid YAML document{start}. Check the quotes, colons and brackets, "
            "and indent with spaces",
        ) from None
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise _Mistake(line, "a character cannot be read. Save the file as UTF-8 text") from None
    except (RecursionError, ValueError, OverflowError):  # the last two from an escape such as \U
        raise _Mistake(1, "the YAML is nested too deeply, or has an invalid escape") from None
    if root is None:
        raise _Mistake(1, f"the file is empty. It needs `version: {VERSION}` and `tenants`")
    return root


def _tenants(root: yaml.Node) -> Tenants:
    _check_version(root)
    listed = _fields(root, ("version", "tenants")).get("tenants")
    if not isinstance(listed, yaml.MappingNode):
        raise _Mistake(
            listed or root,
            "`tenants` must map each name to its fields. To let nobody in, write `tenants: {}`",
        )
    entries = _entries(listed, "tenant")
    if len(entries) > MAX_TENANTS:
        raise _Mistake(entries[MAX_TENANTS][0], f"there may be {MAX_TENANTS} tenants at most")
    by_digest: dict[bytes, Tenant] = {}
    lines: dict[bytes, int] = {}
    for name, body in entries:
        tenant, keys = _tenant(name, body)
        for node, digest in keys:
            if digest in lines:
                raise _Mistake(node, f"line {lines[digest]} has this key too. Give each key once")
            by_digest[digest], lines[digest] = tenant, _line(node)
    for name, _ in entries:
        if _digest(name.value) in by_digest:
            raise _Mistake(name, "this name is also a key, and names are public. Change the key")
    return Tenants(tuple(name.value for name, _ in entries), by_digest)


def _check_version(root: yaml.Node) -> None:
    """It comes first, since a later version may have other fields."""
    entries = _entries(root, "field") if isinstance(root, yaml.MappingNode) else []
    node = next((value for name, value in entries if name.value == "version"), None)
    if node is None:
        raise _Mistake(root, f"the file must have `version: {VERSION}` at its top level")
    if _number(int, 1, 10**6, node, "version") > VERSION:
        raise _Mistake(
            node, f"this release reads version {VERSION}, and the file is newer. Upgrade vllm-spyre"
        )


def _tenant(name: yaml.Node, body: yaml.Node) -> tuple[Tenant, list[tuple[yaml.Node, bytes]]]:
    _name(name, "a tenant's name")
    given = _fields(body, (*_KEY_LISTS, *_SETTINGS)) if isinstance(body, yaml.MappingNode) else {}
    if not given.keys() & _KEY_LISTS:
        raise _Mistake(name, "this tenant needs `keys` or `key_digests`, indented under its name")
    settings, keys = {}, []
    for what, node in given.items():
        if what in _SETTINGS:
            settings[what] = _SETTINGS[what](node, what)
        elif isinstance(node, yaml.SequenceNode):
            keys += [(item, _KEY_LISTS[what](item)) for item in node.value]
        else:
            raise _Mistake(node, f"{what} must be a list, as in `{what}: [FIRST, SECOND]`")
    return Tenant(name.value, **settings), keys


def _entries(mapping: yaml.Node, what: str) -> list[tuple[yaml.Node, yaml.Node]]:
    lines: dict[str, int] = {}
    for name, _ in mapping.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _Mistake(name, f"a {what} must have a plain name")
        if name.value in lines:
            raise _Mistake(name, f"line {lines[name.value]} has this {what} too. Keep one")
        lines[name.value] = _line(name)
    return list(mapping.value)


def _fields(mapping: yaml.Node, known: Collection[str]) -> dict[str, yaml.Node]:
    for name, _ in _entries(mapping, "field"):
        if name.value not in known:
            close = difflib.get_close_matches(name.value, known, n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise _Mistake(name, f"there is no such field{hint}. Here go {', '.join(known)}")
    return {name.value: value for name, value in mapping.value}


def _scalar(node: yaml.Node, *kinds: str) -> str:
    """Its text if YAML reads it as one of these kinds, and else none."""
    is_kind = node.tag.removeprefix("tag:yaml.org,2002:") in kinds
    return node.value if is_kind and isinstance(node, yaml.ScalarNode) else ""


def _number(kind: type[float], least: float, most: float, node: yaml.Node, what: str) -> float:
    text = _scalar(node, "int", "float")
    with suppress(ValueError):
        if least <= kind(text) <= most and not re.match(r"[-+]?0[\d_]", text):  # octal, to YAML
            return kind(text)
    noun = "a whole number" if kind is int else "a number"
    raise _Mistake(node, f"{what} must be {noun} from {least} to {most}, in plain digits")


def _boolean(node: yaml.Node, what: str) -> bool:
    if (value := SafeConstructor.bool_values.get(_scalar(node, "bool").lower())) is None:
        raise _Mistake(node, f"{what} must be true or false, without quotes")
    return bool(value)


def _name(node: yaml.Node, what: str) -> str:
    if not _NAME.fullmatch(name := _scalar(node, "str")):
        raise _Mistake(
            node,
            f"{what} must be 1 to 63 ASCII letters, digits, dots, hyphens and underscores, and "
            "start with a letter or a digit. Quote one that YAML would not read as text",
        )
    return name


def _key(node: yaml.Node) -> bytes:
    if not (key := _scalar(node, "str")):
        raise _Mistake(node, "a key must be text. Quote one that YAML would read as a number")
    if len(key) < MIN_KEY_LENGTH or not _KEY.fullmatch(key):
        raise _Mistake(
            node,
            f"a key must have {MIN_KEY_LENGTH} or more ASCII letters, digits and `._~+/=-`. Make "
            "one with `openssl rand -hex 32`, or put this one's SHA-256 in key_digests",
        )
    return _digest(key)


def _key_digest(node: yaml.Node) -> bytes:
    if not _DIGEST.fullmatch(text := _scalar(node, "str", "int")):
        raise _Mistake(node, "a digest must be the 64 hexadecimal digits of a key's SHA-256")
    if (digest := bytes.fromhex(text)) == _digest(""):  # as a script with an unset variable makes
        raise _Mistake(node, "this is the digest of an empty key. Make it again from the key")
    return digest


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


_KEY_LISTS = {"keys": _key, "key_digests": _key_digest}
_SETTINGS: dict[str, Callable[[yaml.Node, str], Any]] = {
    "weight": partial(_number, float, 0.001, 1000),
    "highest_priority": partial(_number, int, -(2**31), 2**31 - 1),
    "max_concurrent_requests": partial(_number, int, 1, 10**6),
    "tokens_per_minute": partial(_number, int, 1, 10**12),
    "cache_group": _name,
    "load_adapters": _boolean,
    "operator": _boolean,
}
