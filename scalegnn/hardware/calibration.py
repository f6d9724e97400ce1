"""A short measurement of this machine's speed, cached."""

import json
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import xxhash

from scalegnn.errors import ScaleGNNError
from scalegnn.files import atomic_file, cache_folder
from scalegnn.hardware.detect import cpu_name
from scalegnn.hardware.devices import release_all, synchronize
from scalegnn.hardware.memory import release_idle
from scalegnn.hardware.precision import Precision, precisions_on
from scalegnn.kernels import activation, matmul, products
from scalegnn.kernels.simd_bf16 import HAS_FAST_BF16

# Part of the cache's key: raise it when a measurement changes.
_REVISION = 2
_ROUNDS, _SECONDS_EACH = 5, 0.04
# Larger than the last cache of most CPUs.
_TABLE_ROWS, _WIDTH = 1 << 17, 256
_Rates = TypeVar("_Rates")


@dataclass(frozen=True)
class HostRates:
    """What all threads together do in a second."""

    matmul: float  # FLOP, in our kernel where it runs
    library: dict[str, float]  # FLOP in torch's, by precision
    gather: float  # bytes of random rows, summed
    copy: float  # bytes
    fresh: float  # bytes written to newly allocated pages
    calls: float  # tiny torch operations, on one thread
    bf16_gain: float = 1.0  # how many times as fast our matmul is in bf16


@dataclass(frozen=True)
class DeviceRates:
    matmul: dict[str, float]  # FLOP a second, by precision
    gather: float  # bytes a second
    upload: float


def _rates(jobs: dict[str, tuple[float, Callable[[], object]]], device: torch.device) -> dict[str, float]:
    """Each job's work a second. They take turns, so that a slow moment does not fall on one."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(_ROUNDS):
        for name, (_, job) in jobs.items():
            job()
            synchronize(device)
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < _SECONDS_EACH:
                job()
                synchronize(device)
                count += 1
            seconds[name].append((time.perf_counter() - start) / count)
    return {name: work / statistics.median(seconds[name]) for name, (work, _) in jobs.items()}


def _products(device: torch.device, rows: int, width: int) -> dict[str, tuple[float, Callable[[], object]]]:
    x, weight = torch.ones(rows, width, device=device), torch.ones(width, width, device=device)

    def job(precision: Precision) -> Callable[[], object]:
        left, right = (one.to(precision.dtype) for one in (x, weight))

        def multiply() -> None:
            with precision.step():
                left @ right

        return multiply

    return {name: (2 * rows * width**2, job(Precision(name, device))) for name in precisions_on(device)}


def _measure_host() -> HostRates:
    cpu, rows = torch.device("cpu"), 4096
    table, out = np.ones((_TABLE_ROWS, _WIDTH), np.float32), np.ones((rows, _WIDTH), np.float32)
    indices = np.random.default_rng(0).integers(_TABLE_ROWS, size=16 * rows, dtype=np.int32)
    matrix = np.arange(rows + 1) * 16, indices, np.ones(len(indices), np.float32)
    half, tiny = torch.from_numpy(table).chunk(2), torch.ones(4)
    jobs = {
        "calls": (100, lambda: [tiny + tiny for _ in range(100)]),
        "gather": (4 * len(indices) * _WIDTH, lambda: products.spmm(*matrix, table, out)),
        "copy": (half[0].nbytes, lambda: half[0].copy_(half[1])),
        "fresh": (half[0].nbytes, lambda: half[0].clone()),
    }
    if matmul.suits(rows, _WIDTH, _WIDTH):
        layer = (
            table[:rows],
            table[None, :_WIDTH],
            matmul.Activation(table[0], True, activation.dropout_mask(0.5, 0)),
            out,
        )
        jobs["matmul"] = 2 * out.size * _WIDTH, lambda: matmul.linear(*layer)
        if HAS_FAST_BF16:
            jobs["bf16_gain"] = 2 * out.size * _WIDTH, lambda: matmul.linear(*layer, bf16=True)
    found = _rates(jobs | _products(cpu, rows, _WIDTH), cpu)
    library = {name: found.pop(name) for name in precisions_on(cpu)}
    if "bf16_gain" in found:
        found["bf16_gain"] /= found["matmul"]
    return HostRates(library=library, **{"matmul": library["fp32"]} | found)


def _measure_device(device: torch.device) -> DeviceRates:
    table = torch.ones(2 * _TABLE_ROWS, _WIDTH, device=device)
    ids = torch.randperm(len(table), generator=torch.Generator().manual_seed(0)).to(device)
    host = torch.ones(_TABLE_ROWS, _WIDTH, pin_memory=device.type == "cuda")
    jobs = {
        "gather": (2 * table.nbytes, lambda: table.index_select(0, ids)),  # read and written
        "upload": (host.nbytes, lambda: host.to(device)),
    }
    found = _rates(jobs | _products(device, 1 << 16, 1024), device)
    return DeviceRates({name: found.pop(name) for name in precisions_on(device)}, **found)


def _cached(kind: type[_Rates], identity: object, measure: Callable[[], _Rates], again: bool) -> _Rates:
    key = xxhash.xxh3_64_hexdigest(repr((_REVISION, torch.__version__, identity)).encode())
    path = cache_folder() / "calibration" / f"{key}.json"
    if not again:
        with suppress(OSError, TypeError, ValueError):  # absent or damaged
            return kind(**json.loads(path.read_text()))
    with torch.no_grad():
        rates = measure()
    with suppress(ScaleGNNError), atomic_file(path) as partial:
        partial.write_text(json.dumps(vars(rates)))
    return rates


def host_rates(*, again: bool = False) -> HostRates:
    rates = _cached(HostRates, (cpu_name(), torch.get_num_threads()), _measure_host, again)
    release_idle()
    return rates


def device_rates(device: torch.device, *, again: bool = False) -> DeviceRates:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else (device.type, cpu_name())
    rates = _cached(DeviceRates, name, lambda: _measure_device(device), again)
    release_all(device)
    return rates
