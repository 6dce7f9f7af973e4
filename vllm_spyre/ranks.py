"""Sets up a worker process: its threads, its log, and its place among the ranks."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

from vllm_spyre import host
from vllm_spyre.envs import Settings
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger

logger = get_logger(__name__)

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def share_cpus(settings: Settings, workers: int) -> None:
    """OMP_NUM_THREADS may lower a worker's share but not raise it: images set it to the host's."""
    share = max((settings.num_cpus or host.cpu_count()) // workers, 1)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(int(asked), share) if asked.isdecimal() and int(asked) else share
    logger.info("Each of %d worker(s) runs %d thread(s).", workers, threads)
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)), DT_PARALLEL_THREADS=str(share))
    torch.set_num_threads(threads)


def redirect_output(folder: str, rank: int) -> None:
    """By descriptor, so that the card's runtime is caught too."""
    path = Path(folder, f"rank-{rank}.log")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as log:
            logger.info("Rank %d's output goes to %s.", rank, path)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
    except OSError as error:
        raise ConfigError(
            f"VLLM_SPYRE_WORKER_LOG_REDIRECT_DIR cannot be written: {error}."
        ) from None


def join_ranks(
    parallel: ParallelConfig, settings: Settings, rank: int, local_rank: int, rendezvous: str
) -> None:
    size = parallel.tensor_parallel_size
    # The card's runtime expects torchrun's variables.
    os.environ.setdefault("RANK", str(rank))
    os.environ.setdefault("WORLD_SIZE", str(size))
    timeout = timedelta(minutes=settings.gloo_timeout_minutes)
    init_distributed_environment(size, rank, rendezvous, local_rank, "gloo", timeout)
    ensure_model_parallel_initialized(size, 1)
    # Compiled collectives find their group by this name.
    torch._C._distributed_c10d._register_process_group("default", dist.group.WORLD)
    dist.all_reduce(torch.zeros(1))
