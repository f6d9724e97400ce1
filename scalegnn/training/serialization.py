"""Nested state as the bytes of one safetensors file: tensors as they are, all else as JSON. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
import xxhash

from scalegnn.errors import DataError, OptionError

# Version 2 is written only for a state with this key, which describes large arrays in files of their own.
FORMAT, VERSION, ARRAYS = "scalegnn-checkpoint", 2, "arrays"
# Plain values, containers and tensors, to any depth.
State = dict[str, Any]


def _split(value: object, tensors: dict[str, torch.Tensor], where: str) -> object:
    """JSON has no tuples, and only text as keys, so each container says what it is."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return {"sparse": _split(value.to_dense(), tensors, where)}
        tensors[name := str(len(tensors))] = value.detach().cpu().clone().contiguous()
        return {"tensor": name}
    if isinstance(value, Mapping):
        pairs = [[_split(key, tensors, where), _split(item, tensors, f"{where}/{key}")] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_split(item, tensors, where) for item in value]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    raise OptionError(f"A checkpoint holds tensors and plain values, and {where} is a {type(value).__name__}.")


def _join(value: object, tensors: dict[str, torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("tensor", "sparse"):
        return tensors[content] if kind == "tensor" else _join(content, tensors).to_sparse()
    if kind in ("dict", "counter"):
        items = {_join(key, tensors): _join(item, tensors) for key, item in content}
        return Counter(items) if kind == "counter" else items
    return {"list": list, "tuple": tuple}[kind](_join(item, tensors) for item in content)


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name in sorted(tensors):
        digest.update(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}".encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def to_bytes(state: State) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    text = json.dumps(_split(state, tensors, "state"))
    version = VERSION if ARRAYS in state else 1
    metadata = {"format": FORMAT, "version": str(version), "state": text, "xxh3_128": _checksum(text, tensors)}
    return safetensors.torch.save(tensors, metadata)


def from_bytes(content: bytes, where: object) -> State | None:
    """None if the content is damaged."""
    try:
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        tensors, version = safetensors.torch.load(content), int(metadata["version"])
        if metadata["format"] == FORMAT and version <= VERSION:
            intact = metadata["xxh3_128"] == _checksum(metadata["state"], tensors)
            return _join(json.loads(metadata["state"]), tensors) if intact else None
    except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError):
        return None
    if metadata["format"] != FORMAT:
        return None
    raise DataError(f"{where} has format version {version}, and this scalegnn reads up to {VERSION}. Upgrade scalegnn.")
