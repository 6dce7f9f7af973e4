import pytest

from vllm_spyre.frontend.live_tenants import LiveTenants

pytestmark = pytest.mark.quick

OLD, NEW = "old-key-0123456789", "new-key-0123456789"


def text(key):
    return f"version: 1\ntenants:\n  a:\n    keys: [{key}]\n    tokens_per_minute: 1000\n"


def working_keys(live, looks=2):
    for _ in range(looks):
        live.look()
    return [key for key in (OLD, NEW) if live.current.with_key(key)]


@pytest.fixture
def path(tmp_path):
    """Laid out as Kubernetes mounts a Secret."""
    (tmp_path / "first").mkdir()
    (tmp_path / "first/tenants.yaml").write_text(text(OLD))
    (tmp_path / "..data").symlink_to("first")
    (tmp_path / "tenants.yaml").symlink_to("..data/tenants.yaml")
    return tmp_path / "tenants.yaml"


@pytest.fixture
def live(path):
    live = LiveTenants(str(path))
    assert working_keys(live, looks=0) == []
    live.load()
    return live


def test_a_swap_of_links_is_followed(live, tmp_path):
    (tmp_path / "second").mkdir()
    (tmp_path / "second/tenants.yaml").write_text(text(NEW))
    (tmp_path / "..data_tmp").symlink_to("second")
    assert working_keys(live) == [OLD]
    (tmp_path / "..data_tmp").rename(tmp_path / "..data")
    assert working_keys(live) == [NEW]


def test_a_file_that_is_being_written_is_neither_used_nor_logged(live, path, log):
    for part in ("", text(NEW)[:30], text(NEW).removesuffix("00\n"), text(NEW)):
        path.write_text(part)
        assert working_keys(live, looks=1) == [OLD]
    assert working_keys(live, looks=1) == [NEW]
    assert live.current.with_key(NEW).tokens_per_minute == 1000
    assert "last good" not in log.text


def test_a_bad_or_missing_file_is_logged_once_and_the_last_good_one_stays(live, path, log):
    path.write_text(text(f"'{NEW}"))
    assert working_keys(live, looks=5) == [OLD]
    path.unlink()
    assert working_keys(live, looks=5) == [OLD]
    bad, missing = (r.getMessage() for r in log.records if r.levelname == "ERROR")
    assert "line 4" in bad
    assert "No such file" in missing
    path.write_text(text(NEW))
    assert working_keys(live) == [NEW]
    assert NEW not in log.text


def test_the_last_key_can_be_removed(live, path, log):
    path.write_text("version: 1\ntenants: {}\n")
    assert working_keys(live) == []
    assert "has no keys" in log.text
