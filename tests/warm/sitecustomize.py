"""Hands a Python process that a test starts to a server that has imported torch and PyG already.

Python runs this file at its start, since `tests/warm/plugin.py` puts the folder on PYTHONPATH. The server forks, and
the fork runs the command with this process's files, environment and folder. This process stays as its stand-in: it
passes signals on, and ends as the fork ends. If it is killed, so is the fork.
"""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import zlib
from contextlib import suppress

# A process gets a server that started with the same values of these, since libraries read them when they are loaded.
READ_ON_IMPORT = ("OMP_", "MKL_", "NUMBA_", "TRITON_", "CUDA_", "LD_", "MALLOC_", "PYTHONHASHSEED")
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def server_address(folder):
    settings = sorted(item for item in os.environ.items() if item[0].startswith(READ_ON_IMPORT))
    # Forks of one server hash strings alike. Neighbouring ranks must not, or an order taken from a set would pass.
    is_odd = os.environ.get("RANK", "").endswith(tuple("13579"))
    return os.path.join(folder, str(zlib.crc32(repr((settings, is_odd)).encode())))


def start_server(address):
    with suppress(FileNotFoundError):
        os.remove(address)
    with socket.socket(socket.AF_UNIX) as listener, open(f"{address}.log", "w") as log:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, os.path.join(os.path.dirname(__file__), "server.py"), address]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, stdin=listener, stdout=log, stderr=log, env=environment, cwd="/", check=True)


def hand_over(folder, arguments):
    files = [number for number in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{number}")]
    ignored = [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
    address = server_address(folder)
    server = socket.socket(socket.AF_UNIX)
    with open(f"{address}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if server.connect_ex(address):  # there is none yet, or it has died
            start_server(address)
            server.connect(address)

    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd(), "path": sys.path}
    request |= {"files": files, "ignored": ignored, "encoding": sys.stdout.encoding}
    request |= {"is_unbuffered": sys.stdout.write_through, "note": os.path.join(folder, f"fork-of-{os.getpid()}")}
    socket.send_fds(server, [b"\n"], files)
    server.sendall(json.dumps(request).encode() + b"\n")
    answers = server.makefile()
    fork = int(answers.readline())

    def pass_on(number, frame):
        with suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    if (code := int(answers.readline())) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main():
    arguments = sys.orig_argv[1:]
    arguments = arguments[1:] if arguments[:1] == ["-u"] else arguments
    has_no_other_flag = arguments and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
    if has_no_other_flag and sys.prefix == os.environ.get("SCALEGNN_TEST_WARM_PREFIX"):
        try:
            hand_over(os.environ["SCALEGNN_TEST_WARM_FOLDER"], arguments)
        except Exception as error:  # Python would go on, and run the command a second time
            print(f"The warm start failed: {error!r}. `pytest --cold` does without.", file=sys.stderr, flush=True)
            os._exit(70)


main()
