"""What the scheduler must allow for, once windows give their blocks back."""

import pytest
from vllm.v1.request import RequestStatus

from harness.tiny_models import save_decoder
from tests.support.scheduler_rig import continuous_rig, drafts

PROMPT = list(range(10, 651))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=100)


def test_a_hit_is_not_cut_back_to_a_window_that_is_gone(model):
    rig = continuous_rig(model, "eager", speculative_config=drafts(1))
    rig.add("first", PROMPT, 1)
    rig.finish()
    manager = rig.scheduler.kv_cache_manager
    eighth = [b.block_id for b in manager.block_pool.blocks if b.block_hash_num_tokens == 512]
    manager.evict_blocks(set(eighth))
    rig.add("second", PROMPT, 1)  # with drafts it must compute two tokens, so 640 is too far
    assert rig.step().spans["second"][0] == 448
    rig.finish()


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_fault_also_evicts_the_blocks_that_were_given_back(model, is_aborted):
    rig = continuous_rig(model, "eager")
    request = rig.add("spoiled", PROMPT, 2)
    rig.run_until(lambda: request.num_computed_tokens == 576)
    aborted = ["spoiled"] * is_aborted
    rig.step(
        lambda: rig.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED), {"spoiled"}
    )
    rig.add("next", PROMPT[:300], 1)
    assert rig.step().spans["next"][0] == 0


def test_a_prompt_that_has_begun_is_promised_only_its_window(model):
    rig = continuous_rig(model, "eager", num_gpu_blocks_override=11)
    rig.add("long", 1000, 1, client="heavy")
    rig.step()
    rig.add("short", 250, 1, client="light")
    rig.finish()
    assert list(rig.endings) == ["short", "long"]
    assert not any(step.preempted for step in rig.steps)
