"""Starting the processes of one host, from a script or a notebook.

torch's `elastic_launch` does not serve: it listens on every interface, leaves its signal handlers installed, sends no
output to a notebook, and its ranks outlive a launcher that is killed.

Each rank has a pipe from the launcher. A byte on it is the number of a signal, which the rank then raises in itself,
because Windows has no way to send SIGINT or SIGTERM to one process. When the pipe closes, the rank ends.
"""

import codecs
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from scalegnn import ranks
from scalegnn.checks import whole_number
from scalegnn.errors import OptionError, RankError
from scalegnn.hardware.limits import threads_each

_Result = TypeVar("_Result")
# After one rank has failed, the others get this long to end by themselves, and as long again after SIGTERM.
_GRACE_SECONDS = 8
# After one rank has ended on Ctrl-C or SIGTERM, the others get this long, since one may be writing a checkpoint.
_CHECKPOINT_SECONDS = 46


def launch(fn: Callable[..., _Result], nprocs: int, *, args: Sequence[object] = ()) -> _Result:
    """Run a function on several ranks, as torchrun would, and return what it returns on rank 0.

    Each rank is a new process, which takes some seconds to start. If one fails, they all end.

    Args:
        fn: the function. It may be defined in a notebook cell. It is copied with all that it refers to, so your objects
            do not change: return the weights, or save them. A stored graph is not copied, but mapped again.
        nprocs: the number of processes.
        args: the arguments of `fn`.
    """
    from scalegnn.distributed.pickling import dumps

    nprocs = whole_number("nprocs", nprocs, 1)
    if not callable(fn):
        raise OptionError(f"`launch` takes a function, not {fn!r}.")
    if ranks.world_size() > 1:
        raise OptionError("This process is one of several already. Use torchrun, or `launch` and --nprocs; not both.")
    with tempfile.TemporaryDirectory(prefix="scalegnn-") as folder:
        try:
            Path(folder, "job").write_bytes(pickle.dumps((sys.path, dumps((fn, tuple(args))))))
        except (TypeError, pickle.PicklingError) as error:
            raise OptionError(
                f"The function refers to something that cannot be copied ({error}). Make that in it."
            ) from error
        with _workers(folder, nprocs) as workers:
            failed = _wait(workers)
        outcomes = {int(path.name): pickle.loads(path.read_bytes()) for path in Path(folder).glob("[0-9]*")}
    if failed is None:
        return outcomes[0]
    # A rank that raised may end later than those that it took with it.
    raised = [rank for rank in (failed, *outcomes) if workers[rank].returncode and rank in outcomes]
    if causes := [outcomes[rank] for rank in raised if not isinstance(outcomes[rank], RankError)]:
        raise causes[0]
    failed = next((rank for rank, worker in enumerate(workers) if worker.returncode == -9), failed)
    code = workers[failed].returncode
    if code == -9:
        raise RankError(f"Rank {failed} was killed by SIGKILL. The usual cause is too little memory.")
    if code < 0:
        raise RankError(f"Rank {failed} was killed by {signal.Signals(-code).name}.")
    raise RankError(f"Rank {failed} ended with status {code}.")


def _environment(nprocs: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(threads_each(nprocs))}
    if sys.platform != "win32":
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(nprocs))
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    return defaults | dict(os.environ) | sizes | store | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


def _relay(source: io.BufferedReader, target: IO[str]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while data := source.read1():
        target.write(decoder.decode(data))
        target.flush()


def _destination(stream: IO[str]) -> int:
    """A notebook's output is no file that a process could write to."""
    with suppress(AttributeError, OSError, ValueError):
        if stream in (sys.__stdout__, sys.__stderr__):
            return stream.fileno()
    return subprocess.PIPE


@contextmanager
def _workers(folder: str, nprocs: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Each has its own session (on Windows, its own process group), so that Ctrl-C reaches it only through us."""
    environment, streams = _environment(nprocs), (sys.stdout, sys.stderr)
    home = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
    command = [sys.executable, "-c", home + "from scalegnn.distributed.worker import main; main()", folder]
    workers: list[subprocess.Popen[bytes]] = []
    relays = []
    try:
        for rank in range(nprocs):
            out, errors = map(_destination, streams)
            variables = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            workers.append(
                subprocess.Popen(
                    command,
                    env=variables,
                    stdin=subprocess.PIPE,
                    stdout=out,
                    stderr=errors,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
            )
            for source, target in zip((workers[-1].stdout, workers[-1].stderr), streams, strict=True):
                if source is not None:
                    relays.append(threading.Thread(target=_relay, args=(source, target), daemon=True))
                    relays[-1].start()
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        for relay in relays:
            relay.join(_GRACE_SECONDS)
        for pipe in (pipe for worker in workers for pipe in (worker.stdin, worker.stdout, worker.stderr) if pipe):
            pipe.close()


def _wait(workers: list[subprocess.Popen[bytes]]) -> int | None:
    """The first rank to fail, if any does. Signals are passed on, so that the ranks can write a checkpoint."""

    def pass_on(number: int, frame: object) -> None:
        for worker in workers:
            if worker.stdin is not None and worker.poll() is None:
                with suppress(OSError):  # the rank has just ended
                    os.write(worker.stdin.fileno(), bytes([number]))

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM) if main}
    failed, since, told = None, 0.0, False
    try:
        while True:
            codes = [worker.poll() for worker in workers]
            if failed is None and any(codes):
                failed, since = next(rank for rank, code in enumerate(codes) if code), time.monotonic()
            if None not in codes:
                return failed
            if failed is not None:
                waited, was_stopped = time.monotonic() - since, codes[failed] in (130, 143)
                if waited > (_CHECKPOINT_SECONDS if was_stopped else 2 * _GRACE_SECONDS):
                    return failed
                if waited > _GRACE_SECONDS and not told and not was_stopped:
                    told = True
                    pass_on(signal.SIGTERM, None)
            time.sleep(0.02)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
