"""Downloads that resume, and zip files that unpack only inside their folder."""

import http.client
import re
import shutil
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from scalegnn.errors import DataError, StorageError
from scalegnn.files import locked, writing
from scalegnn.progress import Progress, format_bytes, say
from scalegnn.urls import shown

_ATTEMPTS = 3  # in a row that bring no new bytes
_FAILURES = (OSError, ValueError, http.client.HTTPException)
_TIMEOUT_SECONDS, _PAUSE_SECONDS = 60, 0.5
_BLOCK_BYTES = 1 << 20


def download(url: str, path: Path) -> None:
    """Fetch `url` to `path`, unless it is there. A broken transfer resumes, in this call or a later one."""
    from tenacity import Retrying, retry_if_exception, wait_fixed  # slow to import, and seldom needed

    partial, validator = path.with_name(path.name + ".part"), path.with_name(path.name + ".version")
    sizes = [0]  # of the partial file, after each attempt

    def may_recover(error: BaseException) -> bool:
        sizes.append(partial.stat().st_size if partial.exists() else 0)
        is_refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
        is_stalled = max(sizes) in sizes[:-_ATTEMPTS]
        return isinstance(error, _FAILURES) and not is_refused and not is_stalled

    with locked(path):
        if path.exists():
            return
        say(f"Downloading {shown(url)} to {path}")
        retrying = Retrying(retry=retry_if_exception(may_recover), wait=wait_fixed(_PAUSE_SECONDS))
        try:
            retrying(_fetch, url, partial, validator)
        except _FAILURES as error:
            raise StorageError(
                f"Cannot download {shown(url)}: {getattr(error, 'reason', error)}. Run this again to "
                f"resume, or fetch the file some other way and put it at {path}."
            ) from error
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
            for member in bundle.infolist():
                member.filename = member.filename.replace("\\", "/")  # as some tools of Windows write it
                if (name := PureWindowsPath(member.filename)).anchor or ".." in name.parts:
                    raise DataError(f"{archive} holds {member.filename!r}, which would land outside its folder.")
            members = [member for member in bundle.infolist() if wanted(PurePosixPath(member.filename))]
            size, free = sum(member.file_size for member in members), shutil.disk_usage(folder).free
            if size > free:
                raise StorageError(
                    f"{archive} unpacks to {format_bytes(size)}, and {folder} has {format_bytes(free)} free."
                )
            with writing(folder):
                bundle.extractall(folder, members)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{archive} is not a readable zip file ({error}). Delete it and fetch it again.") from error
