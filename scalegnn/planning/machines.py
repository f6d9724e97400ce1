"""This machine, or one known by its GPU's data sheet."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from scalegnn.errors import OptionError
from scalegnn.hardware.calibration import DeviceRates, HostRates, device_rates, host_rates
from scalegnn.hardware.detect import free_disk
from scalegnn.hardware.devices import free_device_bytes
from scalegnn.hardware.memory import available_bytes, resident_bytes
from scalegnn.hardware.precision import precisions_of, precisions_on

GIB = 2**30
# Data sheets give peaks. Tall, narrow products and random rows are assumed to reach these shares of them.
_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 0.5, 0.7
# The driver's context, and what the card keeps for itself.
_UNUSABLE_BYTES = GIB
# One server core, in round figures.
_CORE = HostRates(matmul=6e10, library={"fp32": 5e10}, gather=6e9, copy=5e9, fresh=1.5e9, calls=7e5)


@dataclass(frozen=True)
class _Card:
    gigabytes: int
    capability: tuple[int, int]
    teraflops: tuple[float, float, float]  # fp32, TF32 and 16 bits, without structured sparsity
    bandwidth: int  # GB/s
    link: int  # GB/s one way, over PCIe
    cores: int  # these two are assumed of the host, for each card
    host_gib: int


CARDS = {
    "T4": _Card(16, (7, 5), (8.1, 8.1, 65), 300, 16, 4, 16),
    "L4": _Card(24, (8, 9), (30.3, 60, 121), 300, 32, 8, 32),
    "A10": _Card(24, (8, 6), (31.2, 62.5, 125), 600, 32, 8, 32),
    "A100": _Card(40, (8, 0), (19.5, 156, 312), 1555, 32, 12, 85),
    "A100-80GB": _Card(80, (8, 0), (19.5, 156, 312), 2039, 32, 12, 170),
    "H100": _Card(80, (9, 0), (67, 494, 989), 3350, 64, 16, 170),
}


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What one process gets, of `processes` alike."""

    name: str
    kind: str  # cpu, cuda or mps
    precisions: tuple[str, ...]
    threads: int
    host_bytes: int  # private memory, with what is already held
    cache_bytes: int  # all processes' private memory, and the pages of mapped files
    device_bytes: int
    disk_bytes: int | None
    processes: int = 1
    neighbours: int = 1  # those of them on one host, which share its memory and the budget
    is_here: bool
    host_rates: Callable[[], HostRates]
    device_rates: Callable[[], DeviceRates]


def this_machine(device: torch.device, processes: int = 1, neighbours: int = 1) -> Machine:
    free, held = available_bytes(), resident_bytes()[0]
    return Machine(
        name="this machine",
        kind=device.type,
        precisions=precisions_on(device),
        threads=torch.get_num_threads(),
        host_bytes=free // neighbours + held,
        cache_bytes=free + neighbours * held,
        device_bytes=free_device_bytes(device),
        disk_bytes=free_disk()[1],
        processes=processes,
        neighbours=neighbours,
        is_here=True,
        host_rates=cache(host_rates),
        device_rates=cache(partial(device_rates, device)),
    )


def shared(machine: Machine, processes: int) -> Machine:
    """This machine, as each of so many processes would see it. On the CPU they share its cores."""
    if processes == 1:
        return machine
    if machine.kind != "cpu" and processes > (gpus := max(1, torch.cuda.device_count())):
        raise OptionError(f"{processes} processes need a GPU each, and this machine has {gpus}.")

    def slower() -> HostRates:
        rates = machine.host_rates()
        parts = {name: getattr(rates, name) / processes for name in ("matmul", "gather", "copy", "fresh")}
        return replace(rates, library={name: rate / processes for name, rate in rates.library.items()}, **parts)

    return replace(
        machine,
        threads=max(1, machine.threads // processes),
        host_bytes=machine.host_bytes // processes,
        processes=processes,
        neighbours=processes,
        host_rates=slower,
    )


def named_machine(text: str) -> Machine:
    """A name such as A100, 4xA100 or A100x4."""
    match = re.fullmatch(r"(?:([1-9]\d*) ?[X*] ?)?(.+?)(?: ?[X*] ?([1-9]\d*))?", str(text).strip().upper())
    if not match or match[2] not in CARDS or (match[1] and match[3]):
        raise OptionError(f"Unknown hardware {text!r}. Choose from {', '.join(CARDS)}, or several as in 4xA100.")
    card, count = CARDS[match[2]], int(match[1] or match[3] or 1)
    flops = [1e12 * _OF_PEAK_FLOPS * peak for peak in card.teraflops]
    rates = DeviceRates(
        dict(zip(("fp32", "tf32", "fp16", "bf16"), (*flops, flops[2]), strict=True)),
        gather=1e9 * _OF_PEAK_BANDWIDTH * card.bandwidth,
        upload=1e9 * _OF_PEAK_BANDWIDTH * card.link,
    )
    on_bus = card.cores**0.7  # cores share the memory bus
    host = HostRates(
        matmul=_CORE.matmul * card.cores,
        library={"fp32": _CORE.library["fp32"] * card.cores},
        gather=_CORE.gather * on_bus,
        copy=_CORE.copy * on_bus,
        fresh=_CORE.fresh * on_bus,
        calls=_CORE.calls,
    )
    return Machine(
        name=f"{count}x{match[2]}" if count > 1 else match[2],
        kind="cuda",
        precisions=precisions_of("cuda", card.capability),
        threads=card.cores,
        host_bytes=card.host_gib * GIB,
        cache_bytes=count * card.host_gib * GIB,
        device_bytes=card.gigabytes * 10**9 - _UNUSABLE_BYTES,
        disk_bytes=None,
        processes=count,
        neighbours=count,
        is_here=False,
        host_rates=lambda: host,
        device_rates=lambda: rates,
    )
