"""A vLLM platform plugin for IBM's Spyre accelerator."""


def register() -> str:
    """vLLM's entry point: the dotted name of the platform class."""
    return "vllm_spyre.platform.SpyrePlatform"
