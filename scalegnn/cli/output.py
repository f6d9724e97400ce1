"""What commands print, and where they may write."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from scalegnn.display import text_table
from scalegnn.errors import StorageError
from scalegnn.files import claimed_folder
from scalegnn.options import SourceOptions
from scalegnn.ranks import rank
from scalegnn.urls import is_url

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result at the destination.")]
Destination = Annotated[
    str, typer.Option("--to", help="The folder to write, or a URL: s3://, gs://, az:// or redis://.")
]
Processes = Annotated[int | None, typer.Option("--nprocs", help="Train in this many processes on this host.")]
Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A name (ogbn-products, cora, synthetic:products:0.1), a stored graph, an OGB folder or zip, "
        "a .npz file, or the URL of one: s3://, gs://, az://, https:// or redis://.",
    ),
]


def quiet_stdout() -> AbstractContextManager[object]:
    """Send whatever libraries print to standard error: standard output is for the result."""
    return redirect_stdout(sys.stderr)


def plain_warnings() -> None:
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"


def report(
    document: Mapping[str, object], lines: Mapping[str, object] | Sequence[tuple[str, object]], *, as_json: bool
) -> None:
    if rank() == 0:
        rows = lines.items() if isinstance(lines, Mapping) else lines
        print(json.dumps(document, allow_nan=False) if as_json else text_table(rows))


@contextmanager
def claimed_graph(place: str, loading: SourceOptions, *, overwrite: bool) -> Iterator[None]:
    """Around the whole command, so that no other process can store a graph at `place` after it was checked."""
    if is_url(place):
        from scalegnn.storage.lease import leased
        from scalegnn.storage.schemes import open_store
        from scalegnn.storage.upload import check_destination

        with leased(store := open_store(place, loading.retry_seconds)):
            check_destination(store, overwrite=overwrite)
            yield
    else:
        with claimed_path(Path(place).expanduser(), overwrite=overwrite):
            yield


@contextmanager
def claimed_path(path: Path, *, overwrite: bool) -> Iterator[None]:
    """Around a whole command that writes the file or folder `path`, so that it is still free when the work is done."""
    check_writable(path)
    with claimed_folder(path):
        check_free(path, overwrite=overwrite)
        yield


def check_free(path: Path, *, overwrite: bool) -> None:
    """Refuse now, and not after the work, a destination that is taken or cannot be written."""
    if path.exists() and not overwrite and (not path.is_dir() or any(path.iterdir())):
        raise StorageError(f"{path} already exists. Choose another name, or pass --overwrite.")
    check_writable(path)


def check_writable(path: Path) -> None:
    parent = next(folder for folder in path.resolve().parents or [path] if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise StorageError(f"Cannot write {path}: {parent} is not a folder that you can write to.")
