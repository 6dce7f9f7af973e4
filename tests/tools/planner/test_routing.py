"""How a plan shares requests among replicas."""

from vllm_spyre.tools.planner.replay import Replay

FLAGS = "-dp 2 --arrivals trace --time-unit seconds --max-model-len 4096"


def turns(conversations):
    """Each has two turns, and each request finds both replicas idle."""
    ids = [[10 * c + i for i in range(blocks)] for blocks in (4, 5) for c in range(conversations)]
    return [
        {"input_length": 512 * len(own), "output_length": 2, "timestamp": 100 * i, "hash_ids": own}
        for i, own in enumerate(ids)
    ]


def test_a_conversation_returns_to_its_replica(granite_8b, plan, monkeypatch):
    assert plan(granite_8b, turns(3), FLAGS)["cached_prompt_tokens"] == 3 * 2048
    monkeypatch.setattr(Replay, "routes_by_prefix", False)
    assert plan(granite_8b, turns(3), FLAGS)["cached_prompt_tokens"] == 0


def test_a_plan_publishes_no_events(granite_8b, plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events = '{"enable_kv_cache_events":true,"endpoint":"ipc://events"}'
    plan(granite_8b, turns(1), f"--max-model-len 4096 --kv-events-config {events}")
    assert not (tmp_path / "events").exists()
