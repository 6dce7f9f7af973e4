"""Which files of the kernel cache are read back."""

import os

import pytest

from vllm_spyre.backend.cpu.lang.kernel_cache import cache_folder, read, save

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
STRANGER, US = 54321, 12345


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "volume" / "vllm"))
    previous = os.umask(0)
    save("kernel", b"code")
    os.umask(previous)
    assert read("kernel") == b"code"
    return cache_folder() / "kernel"


@pytest.mark.parametrize(
    ("level", "mode"), [(0, 0o664), (0, 0o646), (1, 0o775), (1, 0o1777), (2, 0o757), (3, 0o777)]
)
def test_what_others_can_write_is_not_read(file, level, mode):
    [file, *file.parents][level].chmod(mode)
    assert read("kernel") is None


@needs_root
@pytest.mark.parametrize("level", range(4))
def test_what_another_user_owns_is_not_read(file, level):
    os.chown([file, *file.parents][level], STRANGER, -1)
    assert read("kernel") is None


@needs_root
def test_a_folder_that_another_group_shares_leads_nowhere(file, log):
    os.chown(file.parents[2], -1, STRANGER)
    file.parents[2].chmod(0o775)
    save("kernel", b"code")
    assert read("kernel") is None
    assert f"another user can write to {file.parents[2]}" in log.text


def test_a_kernel_cannot_be_passed_off_as_another(file):
    file.rename(other := file.with_name("other"))
    file.symlink_to(other)
    os.mkfifo(file.with_name("pipe"))
    assert (read("other"), read("kernel"), read("pipe")) == (None, None, None)


def test_a_volume_that_was_opened_to_our_group_is_filled_again(file):
    for path in (file, *file.parents[:3]):
        path.chmod(0o2775)
    assert read("kernel") is None
    save("kernel", b"new code")
    assert read("kernel") == b"new code"


@needs_root
def test_an_arbitrary_uid_reads_roots_cache_and_fills_its_own(file, tmp_path, monkeypatch):
    volume = file.parents[2]
    os.chown(volume, STRANGER, os.getegid())
    volume.chmod(0o775)  # as /cache in the image
    if not (child := os.fork()):
        try:
            os.chroot(tmp_path)  # the folders above it are closed to other users
            os.chmod("/", 0o755)
            os.setuid(US)
            monkeypatch.setenv("VLLM_CACHE_ROOT", "/volume/vllm")
            save("kernel", b"new code")
            roots = read("kernel")
            monkeypatch.setenv("VLLM_CACHE_ROOT", "/volume/own")
            save("kernel", b"new code")
            os._exit((roots, read("kernel")) != (b"code", b"new code"))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
