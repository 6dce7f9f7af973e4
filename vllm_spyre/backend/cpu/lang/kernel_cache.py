"""Keeps kernels' machine code on disk, and reads back only what no other user could have written.

Each folder and file is checked through the descriptor that is then used, so none can be swapped
in between.
"""

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from vllm_spyre.log import get_logger

logger = get_logger(__name__)

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def cache_folder() -> Path:
    """Inside vLLM's own cache."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    root = os.environ.get("VLLM_CACHE_ROOT", f"{caches}/vllm")
    return Path(os.path.realpath(os.path.expanduser(root)), "spyre_cpu_kernels")


def read(name: str) -> bytes | None:
    """A file is a checksum and then the code: LLVM would abort on a damaged one."""
    with suppress(OSError), _open_folder() as folder:
        if not _is_private(os.fstat(folder)):
            return None
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe must not block the start
        with open(name, "rb", opener=lambda *_: os.open(name, flags, dir_fd=folder)) as file:
            if _is_private(os.fstat(file.fileno())):
                checksum, code = file.read(32), file.read()
                return code if _checksum(name, code) == checksum else None
    return None


def save(name: str, code: bytes) -> None:
    try:
        with _open_folder(create=True) as folder:
            status = os.fstat(folder)
            if status.st_uid == os.geteuid() and status.st_mode & _OTHERS_WRITE:
                # Kubernetes opens a volume's folders to its fsGroup at each mount.
                os.fchmod(folder, stat.S_IMODE(status.st_mode) & ~_OTHERS_WRITE)
            if not _is_private(os.fstat(folder)):
                raise PermissionError("another user can write to it")
            _write(folder, name, _checksum(name, code) + code)
    except OSError as error:
        _report_unusable(cache_folder(), error.strerror or str(error))


def _write(folder: int, name: str, content: bytes) -> None:
    draft = f".{uuid.uuid4().hex}.tmp"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o644, dir_fd=folder)) as file:
            file.write(content)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)


@contextmanager
def _open_folder(create: bool = False) -> Iterator[int]:
    """Walks down from the root, through no link and no folder that strangers control."""
    path, parent = cache_folder(), None
    with ExitStack() as opened:
        for step in [*reversed(path.parents), path]:
            name = step.name or step.anchor
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=parent)
            access = os.O_RDONLY if step == path else os.O_PATH
            folder = os.open(name, access | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, folder)
            if step != path and not _may_lead_there(os.fstat(folder)):
                raise PermissionError(f"another user can write to {step}")
            parent = folder
        yield folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _OTHERS_WRITE


def _may_lead_there(status: os.stat_result) -> bool:
    """A container with an arbitrary uid gets its folders through a group, so ours may share them.

    The group can then move the cache away, but cannot make one that is private to us.
    """
    is_ours = status.st_uid in (0, os.geteuid())
    if is_ours and status.st_mode & stat.S_ISVTX:  # as /tmp, where each may move only their own
        return True
    if status.st_mode & stat.S_IWOTH:
        return False
    if status.st_mode & stat.S_IWGRP:
        return status.st_gid in (os.getegid(), *os.getgroups())
    return is_ours


def _checksum(name: str, code: bytes) -> bytes:
    """It covers the name, so that one kernel cannot be passed off as another."""
    return hashlib.sha256(name.encode() + code).digest()


@cache
def _report_unusable(folder: Path, reason: str) -> None:
    logger.warning(
        "Cannot keep the CPU kernels in %s (%s), so every start compiles them again. "
        "Set VLLM_CACHE_ROOT to a writable folder of this user's own.",
        folder,
        reason,
    )
