import pytest
from vllm import SamplingParams
from vllm.v1.request import Request

from vllm_spyre.patches.slots import build_with_slots

pytestmark = pytest.mark.quick


def test_a_request_keeps_its_attributes_and_needs_no_dict():
    def build(cls):
        return cls("id", [1, 2], SamplingParams(max_tokens=3), None, arrival_time=1.0)

    plain, small = build(Request), build_with_slots(build, Request)
    assert isinstance(small, Request) and vars(small) == {}
    assert [name for name in vars(plain) if not hasattr(small, name)] == []
    assert (small.request_id, small.num_tokens, small.max_tokens) == ("id", 2, 3)
