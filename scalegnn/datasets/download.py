"""Downloads that resume, and zip files that unpack only inside their folder."""

import http.client
import re
import shutil
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from scalegnn.errors import DataError, StorageError
from scalegnn.files import locked, writing
from scalegnn.progress import Progress, format_bytes, say
from scalegnn.urls import shown

# Attempts in a row that bring no new bytes.
_ATTEMPTS = 3
_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 1 << 20


def download(url: str, path: Path) -> None:
    """Fetch `url` to `path`, unless it is there. A broken transfer resumes, in this call or a later one."""
    partial, validator = path.with_name(path.name + ".part"), path.with_name(path.name + ".version")
    with locked(path):
        if path.exists():
            return
        say(f"Downloading {shown(url)} to {path}")
        failures = furthest = 0
        while True:
            try:
                _fetch(url, partial, validator)
                break
            except (OSError, ValueError, http.client.HTTPException) as error:
                size = partial.stat().st_size if partial.exists() else 0
                failures, furthest = (0, size) if size > furthest else (failures + 1, furthest)
                refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
                if refused or failures == _ATTEMPTS:
                    raise StorageError(
                        f"Cannot download {shown(url)}: {getattr(error, 'reason', error)}. Run this again to "
                        f"resume, or fetch the file some other way and put it at {path}."
                    ) from error
                time.sleep(0.5 * failures)
        partial.rename(path)
        validator.unlink()


def _fetch(url: str, partial: Path, validator: Path) -> None:
    version = validator.read_text() if validator.exists() and partial.exists() else ""
    have = partial.stat().st_size if version else 0
    # With If-Range, a server whose file has changed sends all of it, so two versions are never joined.
    headers = {"Range": f"bytes={have}-", "If-Range": version} if have else {}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code != 416 or not have:
            raise
        partial.unlink()
        return _fetch(url, partial, validator)
    with response:
        if response.status != 206:
            have = 0
        elif not re.match(rf"bytes {have}-", response.headers.get("Content-Range", "")):
            partial.unlink(missing_ok=True)
            raise OSError("the server sent another range than the one asked for")
        length = response.headers.get("Content-Length")
        total = have + int(length) if length else None
        etag = response.headers.get("ETag", "W/")
        with writing(partial):
            if not have:
                partial.write_bytes(b"")
                validator.write_text(response.headers.get("Last-Modified", "") if etag.startswith("W/") else etag)
        with Progress("Downloading", total, unit="B") as progress:
            progress.advance(have)
            while block := response.read(_BLOCK_BYTES):
                with writing(partial), open(partial, "ab") as file:
                    file.write(block)
                have += len(block)
                progress.advance(len(block))
    if total is not None and have != total:
        raise OSError(f"the connection ended after {have} of {total} bytes")


def unpack(archive: Path, folder: Path, wanted: Callable[[PurePosixPath], bool]) -> None:
    """Extract the `wanted` files of a zip. Links are never made, and no name may lead outside `folder`."""
    try:
        with zipfile.ZipFile(archive) as bundle:
            members = []
            for member in bundle.infolist():
                name = PurePosixPath(member.filename.replace("\\", "/"))
                if name.is_absolute() or ".." in name.parts or ":" in str(name).split("/")[0]:
                    raise DataError(f"{archive} holds {member.filename!r}, which would land outside its folder.")
                if not member.is_dir() and wanted(name):
                    members.append((member, folder.joinpath(*name.parts)))
            size, free = sum(member.file_size for member, _ in members), shutil.disk_usage(folder).free
            if size > free:
                raise StorageError(
                    f"{archive} unpacks to {format_bytes(size)}, and {folder} has {format_bytes(free)} free."
                )
            for member, path in members:
                with writing(path), bundle.open(member) as source:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with open(path, "wb") as file:
                        shutil.copyfileobj(source, file, _BLOCK_BYTES)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{archive} is not a readable zip file ({error}). Delete it and fetch it again.") from error
