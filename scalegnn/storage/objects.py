"""S3, Google Cloud Storage, Azure and plain HTTP, through obstore."""

import configparser
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from scalegnn.errors import OptionError, StorageError
from scalegnn.files import WRITER_LOCK
from scalegnn.graph.arrays import Entry
from scalegnn.graph.stored import MANIFEST
from scalegnn.storage.stores import WritableStore, chunk_bytes, place_of, span_bytes, total_bytes
from scalegnn.urls import shown, without_secrets

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion
    from obstore.store import ClientConfig

_Answer = TypeVar("_Answer")
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl", "http", "https")
_ENDPOINTS = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(ENDPOINT|BASE_URL)\w*")
# An upload that is cut off loses at most one piece of this size.
_PIECE_BYTES = 256 << 20
_PART_BYTES = 16 << 20
# obstore sends a conditional write as one request, which must be answered before the connection counts as silent.
_MOST_BYTES_A_REQUEST = _PART_BYTES
_ARRAY = re.compile(r"[\w-]+-[0-9a-f]{16}\.array(\.\d+)?")
_LASTING = re.compile(r"status code: (?!408|429)[34]\d\d|redirect|certificate|builder error", re.IGNORECASE)
_NO_RANGES = "Range request not supported"
_NOT_IMPLEMENTED = "status code: 501"
# obstore's threads do not survive a fork, and a request there would hang.
_first_user: list[int] = []


def _section(path: str, name: str) -> dict[str, str]:
    """One section of an INI file. It is empty if the file or the section is missing."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        with suppress(configparser.ParsingError):  # the lines that could be read still count
            parser.read(os.path.expanduser(path))
    except UnicodeError:
        return {}
    return dict(parser[name]) if name in parser else {}


def _profile() -> dict[str, str]:
    """The chosen profile in AWS's two shared files, which obstore does not read. The credentials file wins."""
    name = os.environ.get("AWS_PROFILE", "default")
    config = os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")
    credentials = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    settings = _section(config, "default") if name == "default" else {}
    return settings | _section(config, f"profile {name}") | _section(credentials, name)


def _region(profile: dict[str, str]) -> dict[str, str]:
    """The profile's region as an argument for obstore, unless the environment names one."""
    if os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or not profile.get("region"):
        return {}
    return {"region": profile["region"]}


def _keys(profile: dict[str, str]) -> dict[str, str]:
    """The profile's keys as arguments for obstore, unless the environment says how to sign."""
    if any(name in os.environ for name in ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE", "AWS_WEB_IDENTITY_TOKEN_FILE")):
        return {}
    if "AWS_PROFILE" in os.environ and not profile.get("aws_access_key_id"):
        raise OptionError(
            f"AWS's credentials file has no keys for the profile {os.environ['AWS_PROFILE']!r}. Export them, as "
            "`aws configure export-credentials --format env` does."
        )
    names = ("access_key_id", "secret_access_key", "session_token")
    return {name: profile[f"aws_{name}"] for name in names if profile.get(f"aws_{name}")}


class ObjectStore(WritableStore):
    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__(url, retry_seconds)
        scheme = url.partition(":")[0]
        if scheme not in _SCHEMES:
            raise OptionError(f"Cannot reach {self.url}. A URL starts with s3, gs, az, http, https or redis.")
        if shown(url) != url:
            raise OptionError(f"Give {self.url} no login or query. Credentials go in environment variables.")
        try:
            import obstore
            import obstore.exceptions
            import obstore.store
        except ImportError as error:
            raise OptionError("Object stores need their package: pip install obstore.") from error
        self._library, self._errors = obstore, obstore.exceptions
        self._keys: dict[str, str] = {}
        region: dict[str, str] = {}
        if scheme.startswith("s3"):
            profile = _profile()
            self._keys, region = _keys(profile), _region(profile)
        self._bodies: dict[str, tuple[Iterator[bytes], int, bytes]] | None = None
        self._one_body = threading.Lock()
        endpoints = sorted(value for name, value in os.environ.items() if _ENDPOINTS.fullmatch(name))
        self.identity = f"{endpoints} {self.url}"
        endpoints.append(url)
        plain = any(one.startswith("http://") for one in endpoints) or "AZURE_STORAGE_USE_EMULATOR" in os.environ
        silence = timedelta(seconds=min(60, max(5, retry_seconds / 2)))
        client: ClientConfig = {"timeout": timedelta(hours=1), "read_timeout": silence}
        if plain:
            client["allow_http"] = True
        # Its overloads want to know the kind of store, which only the URL tells.
        connect: Callable[..., obstore.store.ObjectStore] = obstore.store.from_url
        try:
            self._store = connect(
                self.url, client_options=client, retry_config={"max_retries": 0}, **self._keys, **region
            )
        except (ValueError, self._errors.BaseError) as error:
            raise OptionError(f"Cannot reach {self.url}: {self._text(error)}.") from None

    def _text(self, error: BaseException) -> str:
        """The first line, without the server's answer, which can repeat a request's signature."""
        line = re.sub(r"<\?xml.*|<Error>.*", "", str(error).partition("\n")[0])
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        line = without_secrets(line, *self._keys.values()).rstrip(" :.")[-300:]
        return f"{line} ({code[1]})" if code else line

    def _is_transient(self, error: BaseException) -> bool:
        is_lasting = _LASTING.search(str(error).partition("\n")[0]) or _NO_RANGES in str(error)
        return isinstance(error, self._errors.GenericError) and not is_lasting

    def _reason(self, error: BaseException) -> str | None:
        if self._is_transient(error):
            return self._text(error)
        if isinstance(error, FileNotFoundError | self._errors.NotFoundError):
            return "there is no such object or bucket. If the graph was replaced, load it again."
        if isinstance(error, self._errors.PermissionDeniedError | self._errors.UnauthenticatedError):
            return f"access is denied ({self._text(error)}). Check the credentials in the environment."
        return f"{self._text(error)}." if isinstance(error, self._errors.BaseError | OSError | ValueError) else None

    def _call(self, verb: str, name: str, send: Callable[[], _Answer]) -> _Answer:
        _first_user[:] = _first_user or [os.getpid()]
        if _first_user != [os.getpid()]:
            raise StorageError(f"A forked process cannot {verb} {self.url}. Start it by spawning, or use no workers.")
        return self._request(f"{verb} {self.url}/{name}", send)

    def get(self, name: str) -> bytes | None:
        def send() -> bytes | None:
            with suppress(FileNotFoundError, self._errors.NotFoundError):
                return bytes(self._library.get(self._store, name).bytes())
            return None

        return self._call("read", name, send)

    def read(self, entry: Entry, chunks: range) -> bytes | memoryview:
        (name, start), size = place_of(entry, chunks.start), span_bytes(entry, chunks)

        def send() -> bytes | memoryview:
            try:
                if self._bodies is None:
                    return memoryview(self._library.get_range(self._store, name, start=start, length=size))
            except self._errors.BaseError as error:
                if _NO_RANGES not in str(error):
                    raise
                self._bodies, self.parallel = {}, 1
            with self._one_body:
                return self._from_whole_body(name, start, size)

        return self._call("read", name, send)

    def _from_whole_body(self, name: str, start: int, size: int) -> bytes:
        """For a server that sends no ranges. Reads in rising order share one request."""
        assert self._bodies is not None
        body, at, held = self._bodies.pop(name, (iter(()), start + 1, b""))
        if at > start:
            body, at, held = iter(self._library.get(self._store, name).stream(1 << 20)), 0, b""
        while at + len(held) < start + size and (more := next(body, None)) is not None:
            at, held = (at + len(held), bytes(more)) if at + len(held) <= start else (at, held + bytes(more))
        self._bodies[name] = body, start + size, held[start + size - at :]
        return held[start - at : start + size - at]

    def put(self, name: str, content: bytes) -> None:
        self._call("write", name, lambda: self._library.put(self._store, name, content, chunk_size=_PART_BYTES))

    def put_new(self, name: str, content: bytes) -> bool:
        """Like `swap` with nothing expected, for content of any size."""
        if len(content) <= _MOST_BYTES_A_REQUEST:
            return self.swap(name, None, content)
        if name in self.sizes():
            return self.get(name) == content
        self.put(name, content)
        return True

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        def send() -> bool:
            found, version = self._with_version(name)
            if found != expected:
                return found == content
            try:
                self._put_if(name, content, version or "create")
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                # The write that came first may be this one's own earlier try, which timed out and arrived late.
                return self._with_version(name)[0] == content
            return True

        self._check_writable()
        return self._call("write", name, send)

    def _with_version(self, name: str) -> tuple[bytes | None, "UpdateVersion | None"]:
        try:
            answer = self._library.get(self._store, name)
        except (FileNotFoundError, self._errors.NotFoundError):
            return None, None
        version: UpdateVersion = {"e_tag": answer.meta["e_tag"]}
        if answer.meta["version"] is not None:  # Google's store compares this one. obstore refuses None here
            version["version"] = answer.meta["version"]
        return bytes(answer.bytes()), version

    def _put_if(self, name: str, content: bytes, condition: "PutMode") -> None:
        """Some servers that speak S3 have no conditional write. There, the read just before is the only check."""
        try:
            self._library.put(self._store, name, content, mode=condition)
        except (NotImplementedError, self._errors.GenericError) as error:
            if not isinstance(error, NotImplementedError) and _NOT_IMPLEMENTED not in str(error):
                raise
            self._library.put(self._store, name, content, chunk_size=_PART_BYTES)

    def _check_writable(self) -> None:
        if "HTTP" in type(self._store).__name__:
            raise OptionError(f"{self.url} can only be read. Write to a folder, and have the server offer that.")

    def delete(self, name: str) -> None:
        def send() -> None:
            with suppress(FileNotFoundError, self._errors.NotFoundError):
                self._library.delete(self._store, name)

        self._call("delete", name, send)

    def sizes(self) -> dict[str, int]:
        """Of every object here, and below, but for the writer's lease."""
        self._check_writable()
        found = self._call("list", "", lambda: self._library.list(self._store).collect())
        return {one["path"]: one["size"] for one in found if one["path"] != WRITER_LOCK}

    def foreign_names(self) -> list[str]:
        return sorted(name for name in self.sizes() if name != MANIFEST and not _ARRAY.fullmatch(name))

    def stored_entry(self, entry: Entry, digest: str, *, is_features: bool) -> Entry:
        entry = entry | {"file": f"{entry['file'].partition('.')[0]}-{digest}.array"}
        if total_bytes(entry) > _PIECE_BYTES:
            entry["piece_chunks"] = max(1, _PIECE_BYTES // chunk_bytes(entry))
        return entry

    def send(self, entry: Entry, array: np.ndarray, advance: Callable[[int], None], *, again: bool) -> None:
        there, data = {} if again else self.sizes(), array.reshape(-1).view(np.uint8)
        for name, chunks in _files(entry).items():
            piece = data[chunks.start * chunk_bytes(entry) : chunks.stop * chunk_bytes(entry)]

            def send(name: str = name, piece: np.ndarray = piece) -> None:
                parts = (piece[at : at + _PART_BYTES].tobytes() for at in range(0, len(piece), _PART_BYTES))
                content = parts if len(piece) > _PART_BYTES else piece.tobytes()
                self._library.put(self._store, name, content, chunk_size=_PART_BYTES, max_concurrency=4)

            if there.get(name) != len(piece):
                self._call("write", name, send)
            advance(len(piece))

    def keep_only(self, entries: Iterable[Entry], replaced: set[str], confirm: Callable[[], None]) -> None:
        kept = {name for entry in entries for name in _files(entry)}
        for name in self.sizes():
            if (_ARRAY.fullmatch(name) or name in replaced) and name not in kept:
                confirm()
                self.delete(name)


def _files(entry: Entry) -> dict[str, range]:
    count = max(1, len(entry["xxh3_64"]))
    each = entry.get("piece_chunks", count)
    return {place_of(entry, first)[0]: range(first, min(first + each, count)) for first in range(0, count, each)}
