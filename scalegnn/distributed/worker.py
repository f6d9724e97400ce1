"""One process of `launch`."""

import os
import pickle
import socket
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch.distributed as dist

from scalegnn import ranks
from scalegnn.distributed.world import current_world
from scalegnn.errors import ScaleGNNError

_KEPT: list[Any] = []


def _end_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os._exit(1)


def _serve_store() -> Any:
    """On a socket of our own, since torch's would listen on every interface."""
    listener = socket.create_server((host := os.environ["MASTER_ADDR"], port := int(os.environ["MASTER_PORT"])))
    serve = partial(
        dist.TCPStore, host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    try:
        return serve()
    except NotImplementedError:  # in torch 2.7, only the older server takes a socket
        return serve(use_libuv=False)


def _portable(error: BaseException) -> BaseException:
    """A user's mistake and an interruption come back as they are; anything else with its traceback."""
    if isinstance(error, ScaleGNNError | KeyboardInterrupt | SystemExit):
        return error
    return RuntimeError(f"Rank {ranks.rank()} raised:\n\n{''.join(traceback.format_exception(error))}")


def main() -> None:
    folder, rank, status = Path(sys.argv[1]), ranks.rank(), 0
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        if rank == 0 and ranks.world_size() > 1:
            _KEPT.append(_serve_store())
        sys.path[:], job = pickle.loads((folder / "job").read_bytes())
        current_world()
        fn, args = pickle.loads(job)
        result = fn(*args)
        outcome = cloudpickle.dumps(None if rank else result)
    except BaseException as error:
        stopped = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "code", 1)
        outcome, status = cloudpickle.dumps(_portable(error)), stopped if stopped in (130, 143) else 1
    (staged := folder / f"partial-{rank}").write_bytes(outcome)
    staged.rename(folder / str(rank))
    sys.exit(status)
