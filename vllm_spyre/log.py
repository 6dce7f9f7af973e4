"""Loggers that write through vLLM's handlers without importing vLLM."""

import logging

# Loggers, and the function in each, whose warnings would alarm a user for nothing.
FALSE_ALARMS = {
    # These miss the tools of a GPU.
    "torch.utils.cpp_extension": "_find_cuda_home",
    "torch.utils.flop_counter": "<module>",
    "torch._library.triton": "find_triton_kernels",
    "vllm.model_executor.layers.fused_moe.config": "<module>",
    "vllm.model_executor.layers.fused_moe.oracle.mxfp4": "<module>",
    "vllm.config.scheduler": "get_scheduler_cls",  # our scheduler is pinned to this vLLM
    # Our plans size each step, and a request may outgrow the draft model.
    "vllm.config.vllm": "_set_max_num_scheduled_tokens _limit_max_model_len_to_draft",
    "vllm.utils.system_utils": "set_ulimit",  # platform.py raises that limit
    # A stopping API server would print the command lines of its siblings, keys included.
    "vllm.entrypoints.launchers.launcher": "serve_http",
}


def get_logger(module: str) -> logging.Logger:
    return logging.getLogger(f"vllm.{module}")


def drop_false_alarms() -> None:
    for name in FALSE_ALARMS:
        logging.getLogger(name).addFilter(_is_no_false_alarm)


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    return (
        record.levelno < logging.WARNING or record.funcName not in FALSE_ALARMS[record.name].split()
    )
