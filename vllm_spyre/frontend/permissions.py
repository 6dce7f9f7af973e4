"""The routes that a tenant may use, and the priorities that it may ask for."""

import re

from vllm_spyre.config.tenants import Tenant

# Any other route is the operator's, so one that a plugin or a later vLLM adds starts out closed.
_ORDINARY = {
    "GET": """/v1/models /v1/responses/[^/]+ /version /tokenizer_info
        /inference/v1/render_fingerprint /openapi.json /docs /docs/oauth2-redirect /redoc
        /static/[^/]+""",
    "POST": """/v1/completions /v1/completions/render /v1/completions/derender
        /v1/chat/completions /v1/chat/completions/batch /v1/chat/completions/render
        /v1/chat/completions/derender /v1/messages /v1/messages/count_tokens /v1/messages/render
        /v1/responses /v1/responses/render /v1/responses/[^/]+/cancel /cohere/v2/chat
        /cohere/v2/chat/render /inference/v1/generate /invocations /generative_scoring
        /v1/decisions /v1/systemone /v1/embeddings /v2/embed /pooling /classify /score /v1/score
        /rerank /v1/rerank /v2/rerank""",
}
_FOR_ADAPTERS = {  # vLLM's, and SageMaker's
    "POST": "/v1/load_lora_adapter /v1/unload_lora_adapter /adapters",
    "DELETE": "/adapters/[^/]+",
}


def why_forbidden(tenant: Tenant, method: str, route: str) -> str | None:
    if _is_among(_ORDINARY, method, route):
        return None
    if _is_among(_FOR_ADAPTERS, method, route):
        if tenant.load_adapters:
            return None
        return (
            f"Tenant {tenant.name} may not load or unload adapters. That needs "
            "`load_adapters: true` in the tenants file."
        )
    if tenant.operator:
        return None
    return (
        f"Tenant {tenant.name} may not use this route. Check the method and the path: a route "
        "that does not serve the model needs `operator: true` in the tenants file."
    )


def why_too_urgent(tenant: Tenant, priority: int) -> str | None:
    """0 is vLLM's default, which clients send unasked. It is served at the tenant's own level."""
    if priority == 0 or priority >= tenant.highest_priority:
        return None
    return (
        f"Tenant {tenant.name} may ask for a priority of {tenant.highest_priority} or more, where "
        "lower is more urgent. Raise the number, or leave it out."
    )


def _is_among(routes: dict[str, str], method: str, route: str) -> bool:
    return method in routes and bool(re.fullmatch("|".join(routes[method].split()), route))
