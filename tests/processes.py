"""Real processes and a real HTTP server."""

import os
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from tests.warm.plugin import fork_of


def python(*arguments, env=None, timeout=300, **settings):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        **settings,
    )


def kill_with_descendants(pid):
    family = [pid]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            family += [child.pid for child in psutil.Process(fork_of(member)).children()]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(member).kill()


def with_repository():
    """The variable that lets a process in any folder import `tests`."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, self.server.files.get(self.path.partition("?")[0])
        server.ranges.append(self.headers["Range"])
        if body is None or server.outage(len(server.ranges)):
            self.send_error(404 if body is None else 503)
            return
        etag, start = f'"{zlib.crc32(body)}"', 0
        if server.resumes and self.headers["Range"] and self.headers["If-Range"] == etag:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(body[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server(files):
    """Serves `files` on loopback. Each of `cuts` ends one response after that many bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.cuts, server.ranges, server.resumes = files, [], [], True
        server.outage = lambda request: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
