"""Loggers that write through vLLM's handlers without importing vLLM."""

import logging


def get_logger(module: str) -> logging.Logger:
    return logging.getLogger(f"vllm.{module}")
