"""Forming the process group."""

import atexit
import os
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
import xxhash

from scalegnn import ranks
from scalegnn.hardware.limits import threads_each

# A host may spend hours importing or partitioning while the others wait. The watchdog notices failures sooner.
TIMEOUT = timedelta(hours=48)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A prefix that all ranks agree on, and that no earlier attempt has used.

    torchrun keeps its store over restarts, with the addresses of dead processes in it, and hosts may count their
    restarts differently. So each rank says hello with a new name, and rank 0 answers to that name.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"scalegnn/hello/{rank}", name)
        prefix = store.get(f"scalegnn/answer/{name}").decode()
        store.set(f"{prefix}/here/{rank}", "")
        return prefix
    prefix, waiting = f"scalegnn/{name}", set(range(1, size))
    while waiting := {other for other in waiting if not store.check([f"{prefix}/here/{other}"])}:
        for other in waiting:
            if store.check([hello := f"scalegnn/hello/{other}"]):
                store.set(f"scalegnn/answer/{store.get(hello).decode()}", prefix)
        time.sleep(0.05)
    return prefix


def join() -> None:
    """Gloo for tensors on the CPU, NCCL for those on CUDA."""
    store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    atexit.register(_leave)


def _leave() -> None:
    # NCCL's teardown waits for the other ranks, which may be gone. Gloo's threads must end before Python does.
    if dist.is_initialized() and not torch.cuda.is_initialized():
        dist.destroy_process_group()


def _agent() -> psutil.Process | None:
    """The torchrun that started this process."""
    with suppress(psutil.Error, StopIteration):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return next(one for one in psutil.Process().parents() if "TORCHELASTIC_RUN_ID" not in one.environ())
    return None


def agent_id() -> str | None:
    """The same over all restarts by one torchrun, counted or not, and never the same for two."""
    agent = _agent()
    return agent and xxhash.xxh3_64_hexdigest(f"{socket.gethostname()} {agent.pid} {agent.create_time():.0f}".encode())


def share_threads() -> None:
    """torchrun sets OMP_NUM_THREADS=1 unless the user has set it, which only its own environment tells."""
    if torch.get_num_threads() == 1 and (agent := _agent()) and "OMP_NUM_THREADS" not in agent.environ():
        torch.set_num_threads(threads_each(ranks.local_size()))
