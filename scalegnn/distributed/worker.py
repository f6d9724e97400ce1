"""One process of `launch`."""

import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

import torch.distributed as dist

from scalegnn import ranks
from scalegnn.distributed.pickling import dumps
from scalegnn.distributed.world import current_world
from scalegnn.errors import ScaleGNNError

_KEPT: list[dist.Store] = []


def _take_pipe() -> int:
    """Move the launcher's pipe off standard input, which is empty from then on.

    On Windows, loading a library such as SciPy's BLAS hangs for as long as another thread reads standard input.
    """
    pipe = os.dup(0)
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), 0)
    return pipe


def _follow_launcher(pipe: int) -> None:
    """Raise each signal that the launcher passes on, and end when the launcher does."""
    while received := os.read(pipe, 1):
        if sys.platform == "win32":
            signal.raise_signal(received[0])  # there, `os.kill` ends a process without running its handlers
        else:
            os.kill(os.getpid(), received[0])  # unlike `raise_signal`, this wakes a main thread that is waiting
    os._exit(1)


def _serve_store() -> dist.Store:
    """On a socket of our own, since torch's would listen on every interface. `join` then shares this server.

    It is the server without libuv: torch for Windows has no other, and in torch 2.7 no other takes a socket.
    """
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = socket.create_server((host, port))
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )


def _portable(error: BaseException) -> BaseException:
    """A user's mistake and an interruption come back as they are; anything else with its traceback."""
    if isinstance(error, ScaleGNNError | KeyboardInterrupt | SystemExit):
        return error
    return RuntimeError(f"Rank {ranks.rank()} raised:\n\n{''.join(traceback.format_exception(error))}")


def main() -> None:
    folder, rank, status = Path(sys.argv[1]), ranks.rank(), 0
    try:
        threading.Thread(target=_follow_launcher, args=(_take_pipe(),), daemon=True).start()
        if rank == 0 and ranks.world_size() > 1:
            _KEPT.append(_serve_store())
        sys.path[:], job = pickle.loads((folder / "job").read_bytes())
        current_world()
        fn, args = pickle.loads(job)
        result = fn(*args)
        outcome = dumps(None if rank else result)
    except BaseException as error:
        stopped = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "code", 1)
        outcome, status = dumps(_portable(error)), stopped if stopped in (130, 143) else 1
    (staged := folder / f"partial-{rank}").write_bytes(outcome)
    staged.rename(folder / str(rank))
    sys.exit(status)
