import traceback
from hashlib import sha256
from pathlib import Path

import pytest
from vllm import LLM

from harness.engines import SMALL, make_config
from vllm_spyre.config.tenants import Tenant, parse_tenants, read_tenants
from vllm_spyre.errors import ConfigError

pytestmark = pytest.mark.quick

SAMPLE = Path(__file__).parents[1] / "released/0.3.0/tenants.yaml"
KEY = "secret-secret-secret"
TOP = "version: 1\ntenants:\n"
ONE = f"{TOP}  a:\n    keys: [{KEY}]\n"  # what follows it is on line 5


def test_a_file_of_version_1_opens_whole():
    tenants = read_tenants(str(SAMPLE))
    chat = Tenant("chat", 3, highest_priority=-10, cache_group="support")
    assert tenants.names == ("chat", "batch", "platform")
    assert tenants.with_key("chat-key-0123456789") == chat
    assert tenants.with_key("chat-key-9876543210") == chat
    assert tenants.with_key("abc") == Tenant("batch", 0.5, 64, 200_000, highest_priority=10)
    platform = Tenant("platform", load_adapters=True, operator=True)
    assert tenants.with_key("01234567890123456789") == platform
    for stranger in ("", "chat", sha256(b"abc").hexdigest()):
        assert tenants.with_key(stranger) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    data = SAMPLE.read_text().replace("\n", "\r\n").encode(encoding)
    assert parse_tenants(data, "f") == read_tenants(str(SAMPLE))


MISTAKES = [
    ("", 1, "is empty"),
    (KEY, 1, "must have `version: 1`"),
    ("tenants: {}", 1, "must have `version: 1`"),
    ("other: 1\nversion: 2", 2, "Upgrade vllm-spyre"),
    ("version: true", 1, "version must be a whole number"),
    ("version: 1", 1, "tenants: {}"),
    (TOP, 2, "tenants: {}"),
    (f"{TOP}  - name: a", 3, "must map each name"),
    (f"{ONE}version: 1", 5, "line 1 has this field too"),
    (f"{ONE}    keys: []", 5, "line 4 has this field too"),
    (f"{ONE}  a:\n    keys: []", 5, "line 3 has this tenant too"),
    (f"{ONE}  b:\n    keys: [{KEY}]", 6, "line 4 has this key too"),
    (f"{ONE}  b:\n    key_digests: [{sha256(KEY.encode()).hexdigest()}]", 6, "line 4 has this key"),
    (f"{ONE}  {KEY}:\n    keys: []", 5, "also a key"),
    (f"{ONE}  b:", 5, "needs `keys` or `key_digests`"),
    (f"{ONE}    wieght: 2", 5, "did you mean weight?"),
    (f"{ONE}    {KEY}: 2", 5, "no such field"),
    (f"{ONE}    [{KEY}]: 2", 5, "plain name"),
    *(
        (f"{ONE}    weight: {weight}", 5, "from 0.001 to 1000")
        for weight in (0, -1, ".nan", ".inf", "1.0e-300", 1001, "true", "", "010", "1:30", KEY)
    ),
    (f"{ONE}    tokens_per_minute: 0", 5, "whole number from 1"),
    (f"{ONE}    max_concurrent_requests: 1.5", 5, "whole number from 1"),
    (f"{ONE}    highest_priority: 2147483648", 5, "to 2147483647"),
    (f"{ONE}    operator: 'false'", 5, "true or false"),
    (f"{ONE}    cache_group: null", 5, "cache_group must be"),
    *(
        (f"{ONE}  {name}:\n    keys: []", 5, "1 to 63 ASCII")
        for name in ("a b", "'a:b'", '"a\\n"', "é", "x" * 64, "no")
    ),
    (f"{TOP}  a:\n    keys: {KEY}", 4, "must be a list"),
    (f"{TOP}  a:\n    keys: [12345678901234567890]", 4, "Quote one"),
    (f"{TOP}  a:\n    keys:\n      - !{KEY}", 5, "must be text"),
    (f"{TOP}  a:\n    keys: [secret]", 4, "16 or more"),
    (f"{TOP}  a:\n    keys: ['${{{KEY}}}']", 4, "16 or more"),
    (f"{TOP}  a:\n    key_digests: [{KEY}]", 4, "64 hexadecimal"),
    (f"{TOP}  a:\n    key_digests: [{sha256().hexdigest()}]", 4, "an empty key"),
    (f"{TOP}  a:\n    keys: [*{KEY}]", 4, "valid YAML"),
    (f"{TOP}  a:\n    keys: ['{KEY}]\n", 5, "starts on line 4"),
    (f"{ONE}\tweight: 1", 5, "indent with spaces"),
    (f"{ONE}---\n{ONE}", 5, "one valid YAML document"),
    (f"{ONE}\0", 5, "UTF-8"),
    ("[" * 600, 1, "too deeply"),
    (TOP + "".join(f"  t{n}: {{}}\n" for n in range(1001)), 1003, "1000 tenants at most"),
]


@pytest.mark.parametrize(("text", "line", "problem"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_refused_with_its_line_and_without_its_key(text, line, problem):
    with pytest.raises(ConfigError) as refusal:
        parse_tenants(text.encode(), "f.yaml")
    assert f"f.yaml, line {line}: " in str(refusal.value)
    assert problem in str(refusal.value)
    assert "secret" not in "".join(traceback.format_exception(refusal.value))


def test_what_is_not_a_small_file_is_refused(tmp_path):
    (tmp_path / "large").write_text(ONE + "#" * 2**20)
    for name, problem in {"absent": "No such file", "": "is not one", "large": "is over"}.items():
        with pytest.raises(ConfigError, match=problem):
            read_tenants(str(tmp_path / name))


def test_only_a_group_shares_a_salt():
    a, b = Tenant("a"), Tenant("ab")
    grouped = [Tenant(name, cache_group="a") for name in "cd"]
    sent = (None, "b", "b:", ":", b.salt(None), grouped[0].salt(None))
    salts = [tenant.salt(salt) for tenant in (a, b, grouped[0]) for salt in sent]
    assert len(set(salts)) == len(salts)
    assert grouped[0].salt("x") == grouped[1].salt("x") == "group:a:x"
    assert a.salt(None) == "tenant:a:"


def test_a_start_refuses_a_bad_file_and_llm_has_no_tenants(tiny_llama, tmp_path, log, monkeypatch):
    (path := tmp_path / "tenants.yaml").write_text(f"{ONE}    weight: 0")
    with pytest.raises(ValueError, match="line 5: weight"):
        make_config(tiny_llama, "eager", {"VLLM_SPYRE_TENANTS_FILE": str(path)}, **SMALL)
    monkeypatch.setenv("VLLM_SPYRE_TENANTS_FILE", str(path))
    with pytest.raises(ValueError, match="line 5: weight"):
        LLM(tiny_llama, **SMALL)
    assert "only the HTTP server has tenants" in log.text
