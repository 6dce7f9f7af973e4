"""Applies the patches that only an API server needs."""

from functools import partial

from starlette.datastructures import State

from vllm_spyre.frontend.http_lifespan import Lifespan
from vllm_spyre.frontend.http_quota import open_quotas
from vllm_spyre.frontend.stored_responses import divide_stores
from vllm_spyre.patches.apply import apply_patches
from vllm_spyre.patches.streams import end_background_response
from vllm_spyre.patches.table import Stage


class PatchedLifespan(Lifespan):
    """Middleware is vLLM's only hook that runs in API servers alone."""

    def start(self, state: State) -> None:
        apply_patches(Stage.SERVER)
        super().start(state)
        if responses := getattr(state, "openai_serving_responses", None):
            divide_stores(responses, partial(end_background_response, responses))
        state.quotas = open_quotas(state.engine_client) if state.engine_client else None
