"""Real S3 and Redis servers on loopback, and a proxy that delays, counts and cuts. Benchmarks use them too."""

import json
import re
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ACCESS_KEY, SECRET_KEY, PASSWORD = "test-access-key", "test-secret-0123456789", "test-password-42"


def free_ports(count):
    """Below the range that outgoing connections take theirs from."""
    with ExitStack() as held:
        found = []
        for port in range(20_000 + time.time_ns() // 1000 % 9000, 32_000):
            with suppress(OSError):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
                found.append(port)
            if len(found) == count:
                return found
    raise RuntimeError("no free ports")


class Server:
    def __init__(self, folder):
        self.folder, self.process = Path(folder), None
        self.folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.probe()
            except Exception:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError((self.folder / "log").read_text()[-3000:]) from None
                time.sleep(0.1)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()


class S3(Server):
    """SeaweedFS, with the bucket `graphs`."""

    def __init__(self, folder):
        super().__init__(folder)
        ports = iter(free_ports(8))
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        named = {
            f"{part}.port{kind}": next(ports) for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.port = named["s3.port"]
        self.command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        self.command += ["-s3", "-s3.port.iceberg=0", "-s3.config=keys.json", "-master.volumeSizeLimitMB=1024"]
        self.command += ["-volume.max=64", *(f"-{name}={port}" for name, port in named.items())]

    def environment(self, port=None):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
        }

    @property
    def bucket(self):
        from obstore.store import S3Store

        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "region": "us-east-1"}
        settings = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store("graphs", endpoint=f"http://127.0.0.1:{self.port}", **keys, **settings)

    def probe(self):
        self.bucket.put("probe", bytes(4096))  # SeaweedFS makes a bucket on its first write


class Redis(Server):
    def __init__(self, folder):
        super().__init__(folder)
        (self.port,) = free_ports(1)
        self.command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.command += ["--requirepass", PASSWORD]

    def url(self, name, port=None):
        return f"redis://:{PASSWORD}@127.0.0.1:{port or self.port}/0/{name}"

    @property
    def client(self):
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        return redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=Retry(NoBackoff(), 0))

    def probe(self):
        self.client.ping()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pump, args=(upstream, self.request, self.answered), daemon=True).start()
            self.pump(self.request, upstream, self.asked)

    def pump(self, source, sink, watch):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while (size := source.recv_into(buffer)) and not self.server.is_down:
                sink.sendall(buffer[: (passed := watch(buffer[:size]))])
                if passed < size:
                    break
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def asked(self, data):
        if bytes(data[:4]) in (b"GET ", b"PUT ", b"HEAD", b"POST"):
            self.server.requests.append(bytes(data[:300]).partition(b" HTTP")[0].decode())
            if signed := re.search(rb"Credential=[^/]+/\d+/([^/]*)/s3/", bytes(data[:4096])):
                self.server.regions.add(signed[1].decode())
            time.sleep(self.server.delay)
        return len(data)

    def answered(self, data):
        self.server.sizes.append(len(data))
        if self.server.cuts and len(data) > 2000:
            self.server.cuts -= 1
            return len(data) // 2
        return len(data)


@contextmanager
def proxy(target, delay=0.0):
    """It notes `requests`, the `regions` that they are signed for, and the `sizes` of answers.

    It ends so many `cuts` inside a body, and can be `is_down`.
    """
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as server:
        server.daemon_threads, server.block_on_close, server.port = True, False, server.server_address[1]
        server.socket.listen(128)
        vars(server).update(target=target, delay=delay, requests=[], regions=set(), sizes=[], cuts=0, is_down=False)
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.is_down = True
            server.shutdown()
            thread.join()
