"""The results so far, as one JSON document and as Markdown."""

import json
from typing import Any

from benchmarks.gpu.run import Settings


def collect(settings: Settings) -> dict[str, Any]:
    by_kind: dict[str, list[dict[str, Any]]] = {"check": [], "timing": [], "machine": []}
    for record in settings.records():
        by_kind.setdefault(record.pop("kind"), []).append(record)

    def counts(kind: str) -> dict[str, int] | None:
        return next(({name: one[name] for name in ("launches", "host_waits")} for one in by_kind.get(kind, [])), None)

    return {
        "ok": all(check["ok"] for check in by_kind["check"]),
        "device": settings.device,
        "simulated": settings.simulated,
        "scale": settings.scale,
        "machine": next((one["description"] for one in by_kind["machine"]), None),
        "checks": by_kind["check"],
        "step": counts("step"),
        "captured_step": counts("captured step"),
        "timings": by_kind["timing"],
    }


def _table(timings: list[dict[str, Any]]) -> list[str]:
    lines = ["| Workload | Contender | Time | Against the fastest PyG | Device memory |", "|---|---|---|---|---|"]
    for workload in dict.fromkeys(one["workload"] for one in timings):
        rows = [one for one in timings if one["workload"] == workload]
        peer = min((one["seconds"] for one in rows if one.get("is_peer")), default=None)
        for row in rows:
            time = f"{row['seconds']:.3g} s"
            if row.get("from_steps"):
                time += f", worked out from {row['from_steps']} steps"
            ratio = "" if peer is None or row.get("is_peer") else f"{peer / row['seconds']:.3g} times as fast"
            memory = f"{row['device_bytes'] / 2**30:.2f} GiB" if row.get("device_bytes") else ""
            lines.append(f"| {workload} | {row['contender']} | {time} | {ratio} | {memory} |")
    return lines


def markdown(results: dict[str, Any]) -> str:
    """The figures come last, where the end of a long output still shows them."""
    checks, lines = results["checks"], []
    for check in checks:
        if not check["ok"]:
            lines += [f"FAILED: {check['name']}", *(f"    {line}" for line in check["error"].splitlines()), ""]
    where = "The stand-in for a GPU, so no times" if results["simulated"] else results["machine"] or results["device"]
    lines += [f"{where}; synthetic:products:{results['scale']:g}", ""]
    if results["timings"]:
        lines += [*_table(results["timings"]), ""]
    for title, step in [("An ordinary", results["step"]), ("A captured", results["captured_step"])]:
        if step:
            lines.append(
                f"- {title} reference step has {step['launches']} launches, and {step['host_waits']} waits by the host."
            )
    lines.append(f"- {sum(check['ok'] for check in checks)} of {len(checks)} checks passed.")
    return "\n".join(lines)


def write(settings: Settings) -> None:
    results = collect(settings)
    settings.file("report.json").write_text(json.dumps(results, indent=1) + "\n")
    settings.file("report.md").write_text(markdown(results) + "\n")
