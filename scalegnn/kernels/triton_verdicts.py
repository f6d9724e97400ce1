"""The files that remember whether a Triton kernel passed its check, so that only the first process pays for it."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from scalegnn.errors import DataError, StorageError
from scalegnn.files import atomic_file, cache_folder, read_document

_KIND, _VERSION = "scalegnn-kernel-verdict", 1


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def describe_setup(device: torch.device) -> str:
    """All that a verdict depends on, apart from the kernel's source."""
    if is_interpreted():
        hardware = "Triton's interpreter"
    else:
        major, minor = torch.cuda.get_device_capability(device)
        hardware = f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    return f"{hardware}, torch {torch.__version__}, Triton {import_module('triton').__version__}"


def file_of(name: str, device: torch.device, modules: Iterable[str]) -> Path:
    """Another GPU, another version, or a change to the source of any of the `modules` gives another file."""
    digest = hashlib.sha256(describe_setup(device).encode())
    for module in modules:
        spec = find_spec(module)
        assert spec is not None
        assert spec.origin is not None
        digest.update(Path(spec.origin).read_bytes())
    return cache_folder() / "kernels" / f"{name}-{digest.hexdigest()[:16]}.json"


def read(file: Path) -> str | None:
    """None for a kernel that passed, or why it failed. Raises LookupError if the file is missing or damaged."""
    try:
        return read_document(file, kind=_KIND, version=_VERSION)["failure"]
    except (DataError, StorageError) as error:
        raise LookupError(file) from error


def write(file: Path, failure: str | None) -> None:
    """Where the cache cannot be written, each process checks for itself."""
    with suppress(StorageError), atomic_file(file) as partial:
        partial.write_text(json.dumps({"format": _KIND, "version": _VERSION, "failure": failure}))
