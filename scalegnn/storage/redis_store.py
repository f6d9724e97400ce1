"""Redis or Valkey: a key for each row of features, and one for each chunk of the other arrays."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from scalegnn.errors import DataError, OptionError
from scalegnn.graph.arrays import Entry
from scalegnn.kernels.checksums import checksums
from scalegnn.storage.stores import WritableStore, row_bytes
from scalegnn.urls import without_secrets

_KEYS_A_COMMAND, _COMMANDS_A_REQUEST = 2048, 16
_QUERY = ("db", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_DIGITS, _CHECKSUM_BYTES = 10, 4


class RedisStore(WritableStore):
    """redis://[user:password@]host[:port][/database][/name]"""

    parallel = 2

    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__(url, retry_seconds)
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise OptionError("Redis needs its package: pip install 'redis[hiredis]'.") from error
        self._errors = redis.exceptions
        try:
            parts = urlsplit(re.sub("^valkey", "redis", url))
            path = re.fullmatch(r"(?:/(\d+))?(?:/([\w.-]+))?/?", parts.path, re.ASCII)
            unknown = [key for key, _ in parse_qsl(parts.query) if key not in _QUERY]
            if not path or not parts.hostname or "@" in parts.query + parts.fragment or unknown:
                raise ValueError
            self._password = parts.password or os.environ.get("REDIS_PASSWORD") or os.environ.get("REDISCLI_AUTH")
            self._client: Any = redis.Redis.from_url(  # its annotations allow for text, which is not asked for
                parts._replace(path=f"/{path[1] or 0}").geturl(),
                username=os.environ.get("REDIS_USERNAME"),
                password=self._password,
                protocol=2,
                socket_timeout=min(60, max(5, retry_seconds / 2)),
                socket_connect_timeout=5,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:
            raise OptionError(
                f"Cannot read the address {self.url}. Write it as redis://HOST:6379/0/NAME, with a name of letters, "
                "digits, dots and dashes, and put a password in REDIS_PASSWORD. For TLS, use rediss://."
            ) from None
        self._prefix = f"scalegnn:{path[2] or 'graph'}:"

    def _is_transient(self, error: BaseException) -> bool:
        is_lost = isinstance(error, self._errors.ConnectionError | self._errors.TimeoutError)
        return is_lost and not isinstance(error, self._errors.AuthenticationError)

    def _reason(self, error: BaseException) -> str | None:
        if isinstance(error, self._errors.AuthenticationError):
            return "the server wants another login. Put it in REDIS_PASSWORD, and any name in REDIS_USERNAME."
        return without_secrets(str(error), self._password) if isinstance(error, self._errors.RedisError) else None

    def _key(self, entry: Entry, number: int) -> str:
        return f"{self._prefix}{entry['file']}:{number:0{_DIGITS}}"

    def name_of(self, entry: Entry, chunk: int) -> str:
        return f"The key {self._key(entry, chunk * (entry['chunk_rows'] if entry.get('by_row') else 1))} in {self.url}"

    def _arguments(self, entry: Entry, numbers: np.ndarray) -> np.ndarray:
        """The keys as Redis' protocol has them, a row each. Packing them one by one takes as long as the server."""
        key = self._key(entry, 0).encode()
        out = np.tile(np.frombuffer(b"$%d\r\n%s\r\n" % (len(key), key), np.uint8), (len(numbers), 1))
        for place in range(len(str(numbers.max(initial=0)))):
            out[:, -3 - place] = 48 + numbers // 10**place % 10
        return out

    def _pipelined(self, verb: str, command: bytes, arguments: np.ndarray, each: int = 1) -> list[Any]:
        """The answers to `command` on runs of the rows of `arguments`, each row holding `each` of them."""
        runs = [arguments[at : at + _KEYS_A_COMMAND] for at in range(0, len(arguments), _KEYS_A_COMMAND)]
        head = b"*%%d\r\n$%d\r\n%s\r\n" % (len(command), command)

        def send() -> list[Any]:
            pool = self._client.connection_pool
            connection = pool.get_connection()
            try:
                connection.send_packed_command([head % (1 + each * len(run)) + run.tobytes() for run in runs])
                return [connection.read_response() for _ in runs]
            except BaseException:
                connection.disconnect()  # or its next user would read these answers
                raise
            finally:
                pool.release(connection)

        return self._request(f"{verb} {self.url}", send)

    def get(self, name: str) -> bytes | None:
        return self._request(f"read {self.url}", lambda: self._client.get(self._prefix + name))

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        key = self._prefix + name

        def send() -> bool:
            with self._client.pipeline() as transaction:
                transaction.watch(key)
                if (found := transaction.get(key)) != expected:
                    return bool(found == content)
                transaction.multi()
                transaction.set(key, content)
                transaction.execute()
                return True

        def send_until_answered() -> bool:
            while True:  # the client raises this both for a key that changed and for a connection that dropped
                with suppress(self._errors.WatchError):
                    return send()

        return self._request(f"write to {self.url}", send_until_answered)

    def delete(self, name: str) -> None:
        self._request(f"write to {self.url}", lambda: self._client.delete(self._prefix + name))

    def _read_keys(self, entry: Entry, numbers: np.ndarray) -> list[bytes]:
        values = list(chain.from_iterable(self._pipelined("read", b"MGET", self._arguments(entry, numbers))))
        if None in values:
            raise DataError(
                f"The key {self._key(entry, numbers[values.index(None)])} is missing from {self.url}: it was evicted, "
                "or the graph was replaced. Set the server's maxmemory-policy to noeviction, and import the graph "
                "again with --overwrite."
            )
        return values

    def rows(self, entry: Entry, ids: np.ndarray) -> np.ndarray:
        """The rows `ids` of the features, checked."""
        width, keys_at_once = row_bytes(entry), _KEYS_A_COMMAND * _COMMANDS_A_REQUEST
        out = np.empty((len(ids), width), np.uint8)
        for start in range(0, len(ids), keys_at_once):
            values = self._read_keys(entry, some := ids[start : start + keys_at_once])
            try:
                data = np.frombuffer(b"".join(values), np.uint8).reshape(len(some), width + _CHECKSUM_BYTES)
                wrong = np.flatnonzero(checksums(data, width, some).view("<u4") != data[:, width:].copy().view("<u4"))
            except ValueError:
                wrong = np.flatnonzero([len(value) != width + _CHECKSUM_BYTES for value in values])
            if len(wrong):
                raise DataError(
                    f"The key {self._key(entry, some[wrong[0]])} in {self.url} is damaged. Import the graph again "
                    "with --overwrite."
                )
            out[start : start + keys_at_once] = data[:, :width]
        return out.view(np.dtype(entry["dtype"]).newbyteorder("<"))

    def read(self, entry: Entry, chunks: range) -> bytes | memoryview:
        if entry.get("by_row"):
            first, stop = chunks.start * entry["chunk_rows"], min(chunks.stop * entry["chunk_rows"], entry["shape"][0])
            return self.rows(entry, np.arange(first, stop)).reshape(-1).view(np.uint8).data
        return b"".join(self._read_keys(entry, np.array(chunks)))

    def stored_entry(self, entry: Entry, digest: str, *, is_features: bool) -> Entry:
        if is_features and entry["shape"][1]:
            return entry | {"file": digest, "by_row": True}
        return entry | {"file": digest}

    def send(self, entry: Entry, array: np.ndarray, advance: Callable[[int], None], *, again: bool) -> None:
        self._request(f"write to {self.url}", lambda: self._client.sadd(self._prefix + "arrays", entry["file"]))
        for chunk in range(len(entry["xxh3_64"])):
            first = chunk * entry["chunk_rows"]
            rows = array[first : first + entry["chunk_rows"]]
            numbers = np.arange(first, first + len(rows)) if entry.get("by_row") else np.array([chunk])
            keys, values = self._arguments(entry, numbers), rows.reshape(len(numbers), -1).view(np.uint8)
            if again or sum(self._pipelined("read", b"EXISTS", keys)) < len(keys):
                columns = [values, checksums(values, values.shape[1], numbers)] if entry.get("by_row") else [values]
                head, tail = (
                    np.tile(np.frombuffer(text, np.uint8), (len(keys), 1))
                    for text in (b"$%d\r\n" % sum(column.shape[1] for column in columns), b"\r\n")
                )
                self._pipelined("write to", b"MSET", np.hstack([keys, head, *columns, tail]), each=2)
            advance(rows.nbytes)

    def keep_only(self, entries: Iterable[Entry], replaced: set[str], confirm: Callable[[], None]) -> None:
        """It takes a scan of all keys, so it is done only where an earlier import has left some."""
        kept, known = {entry["file"].encode() for entry in entries}, self._prefix + "arrays"

        def send() -> None:
            for old in self._client.smembers(known) - kept:
                cursor = None
                while cursor != 0:
                    cursor, keys = self._client.scan(cursor or 0, self._prefix.encode() + old + b":*", 50_000)
                    if keys:
                        confirm()
                        self._client.unlink(*keys)
                self._client.srem(known, old)

        self._request(f"write to {self.url}", send)
