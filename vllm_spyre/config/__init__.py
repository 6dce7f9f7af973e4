"""From a model, flags and variables to a Deployment, and from there into vLLM's config."""
