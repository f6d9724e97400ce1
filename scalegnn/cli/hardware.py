"""`scalegnn hardware`."""

from scalegnn.cli.output import Json, quiet_stdout, report


def hardware(*, as_json: Json = False) -> None:
    """Describe the CPU, the memory and the optional packages."""
    from scalegnn.hardware.detect import describe_machine
    from scalegnn.progress import format_bytes

    with quiet_stdout():
        machine = describe_machine()
    lines = {
        "cpu": f"{machine['cpu']}, {machine['vector_instructions']}, {machine['threads']} threads",
        "memory": f"{format_bytes(machine['available_bytes'])} free of {format_bytes(machine['memory_bytes'])}",
    }
    report(machine, lines | machine["packages"], as_json=as_json)
