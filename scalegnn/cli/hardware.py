"""`scalegnn hardware`."""

from typing import Annotated

import typer

from scalegnn.cli.output import Json, quiet_stdout, report


def hardware(
    *,
    again: Annotated[
        bool, typer.Option("--recalibrate", help="Measure the rates again, and not from the cache.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Describe the CPU, memory, disk, GPUs and optional packages, and measure their speed."""
    from scalegnn.hardware.calibration import device_rates, host_rates
    from scalegnn.hardware.detect import describe_machine
    from scalegnn.hardware.devices import choose_device
    from scalegnn.hardware.limits import limit_threads
    from scalegnn.progress import format_bytes

    with quiet_stdout():
        limit_threads()
        machine, host, device = describe_machine(), host_rates(again=again), choose_device("auto")
        card = None if device.type == "cpu" else device_rates(device, again=again)

    def speeds(flops: dict[str, float], **rates: float) -> str:
        products = [f"{rate / 1e9:,.0f} GFLOP/s {name}" for name, rate in flops.items()]
        return ", ".join(products + [f"{name} {rate / 1e9:,.1f} GB/s" for name, rate in rates.items()])

    lines = {
        "cpu": f"{machine['cpu']}, {machine['vector_instructions']}",
        "cores": f"{machine['cores']}, with {machine['threads']} threads",
        "cpu speed": speeds({"fused": host.matmul} | host.library, gather=host.gather, copy=host.copy),
        "memory": f"{format_bytes(machine['available_bytes'])} free of {format_bytes(machine['memory_bytes'])}",
        "disk": f"{format_bytes(machine['disk']['free_bytes'])} free in {machine['disk']['path']}",
    }
    for gpu in machine["gpus"]:
        lines[gpu["device"]] = f"{gpu['name']}, {format_bytes(gpu['memory_bytes'])}, {', '.join(gpu['precisions'])}"
    lines |= {"gpu speed": speeds(card.matmul, gather=card.gather, upload=card.upload)} if card else {"gpu": "none"}
    calibration = {"cpu": vars(host), "gpu": card and vars(card)}
    report(machine | {"calibration": calibration}, lines | machine["packages"], as_json=as_json)
