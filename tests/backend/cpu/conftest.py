from dataclasses import replace

import pytest

from tests.support.kernels import on_processor
from vllm_spyre.backend.cpu.processor import processor, unmet_need

HASWELL = "64bit cx8 cmov sse sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=["own", "avx2", "avx512"])
def instruction_set(request):
    """This processor's kernels, and on x86 the plainer kinds that it can run too.

    AVX2 multiplies in bf16 here, by the portable form, so that any machine tests that layout.
    """
    if unmet_need():
        pytest.skip("the kernels cannot run here")
    own = chosen = processor()
    is_x86 = "+avx2" in own.features
    if request.param == "avx2":
        has = {feature[1:]: feature[1:] in HASWELL for feature in own.features}
        chosen = is_x86 and replace(own.of(own.triple, "haswell", has), bf16_dots=True)
    elif request.param == "avx512":
        chosen = own.lanes == 16 and own.plainer()
    elif is_x86 and own.lanes == 8 and not own.plainer():
        chosen = None  # "avx2" and the tests of whole models cover it
    if not chosen:
        pytest.skip(f"this machine has no other kernels for {request.param}")
    with on_processor(chosen):
        yield
