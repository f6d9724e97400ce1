"""Imports the heavy libraries once, and forks for each process that `sitecustomize.py` hands over.

Its standard input is the socket that it listens on. It ends with the pytest that it serves.
"""

import builtins
import fcntl
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import types
from contextlib import suppress
from pathlib import Path

LIBRARIES = ("torch", "torch_geometric", "torch.distributed.run", "numba", "pandas", "scipy.linalg", "typer", "psutil")
MOST_FILES = 200


def import_libraries():
    gc.disable()
    sys.modules["triton"] = None  # torch would import it, and it reports frozen objects as leaked when a fork ends
    for name in LIBRARIES:
        importlib.import_module(name)
    del sys.modules["triton"]
    sys.modules["numba"].njit(lambda: None)()  # the first use loads Numba's registries
    gc.freeze()  # or each fork would go through all of these objects, and copy their pages
    gc.enable()


def serve(listener, address):
    """Returns a request and its open files in each fork, and never in the server."""
    pytest, forks = int(os.environ["SCALEGNN_TEST_WARM_OWNER"]), {}  # each fork's connection to its stand-in
    notes = {}  # the file in which a test finds each fork's id, while it lives
    while os.path.exists(address) and os.path.exists(f"/proc/{pytest}"):
        ready, _, _ = select.select([listener, *forks.values()], [], [], 0.02 if forks else 0.5)
        for fork, connection in list(forks.items()):
            is_abandoned = connection in ready  # a stand-in says nothing more, so it has died
            if is_abandoned:
                os.kill(fork, signal.SIGKILL)
            has_ended, status = os.waitpid(fork, 0 if is_abandoned else os.WNOHANG)
            if has_ended:
                notes.pop(fork).unlink(missing_ok=True)
                answer(connection, os.waitstatus_to_exitcode(status))
                forks.pop(fork).close()
        if listener in ready:
            connection, _ = listener.accept()
            _, files, _, _ = socket.recv_fds(connection, 1, MOST_FILES)
            with connection.makefile() as lines:
                line = lines.readline()
            if not line.endswith("\n"):  # the stand-in was killed while it asked
                close([connection.detach(), *files])
                continue
            request = json.loads(line)
            if not (fork := os.fork()):
                for one in (listener, connection, *forks.values()):
                    one.close()
                return request, files
            close(files)
            forks[fork], notes[fork] = connection, Path(request["note"])
            notes[fork].write_text(str(fork))
            answer(connection, fork)
    for fork in forks:
        os.kill(fork, signal.SIGKILL)
    os._exit(0)


def close(files):
    for file in files:
        os.close(file)


def answer(connection, number):
    with suppress(ConnectionError):
        connection.sendall(b"%d\n" % number)


def take_over(request, files):
    """Makes this fork look as the stand-in did at its start."""
    os.setsid()
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"]) + 1) for file in files]
    close(files)
    for copy, number in zip(copies, request["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = request["path"]
    sys.modules["tempfile"].tempdir = None
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    if signal.SIGINT not in request["ignored"]:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    sys.stdin = sys.__stdin__ = open(0, encoding=request["encoding"], closefd=False)  # noqa: SIM115
    for name, number, errors in (("stdout", 1, "strict"), ("stderr", 2, "backslashreplace")):
        is_unbuffered = request["is_unbuffered"]
        raw = open(number, "wb", buffering=0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
        stream = io.TextIOWrapper(raw, request["encoding"], errors, None, number == 2 or raw.isatty(), is_unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.modules["torch"].seed()  # or all ranks would start with the same weights by chance
    sys.modules["numpy"].random.seed()


def run(first, *rest):
    """Does what `python first rest...` does."""
    if first == "-m":
        sys.argv, sys.path[:0] = list(rest), [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__builtins__ = builtins
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv, sys.path[:0] = [first, *rest], [os.path.dirname(os.path.realpath(first))]
        runpy.run_path(os.path.abspath(first), run_name="__main__")


if __name__ == "__main__":
    if os.fork():  # the server is no child of the test's process, and so is not killed with it
        os._exit(0)
    os.setsid()
    del sys.path[0]
    import_libraries()
    request, files = serve(socket.socket(fileno=os.dup(0)), sys.argv[1])
    take_over(request, files)
    run(*request["arguments"])
