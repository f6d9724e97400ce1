"""What `scalegnn train` prints for people."""

from scalegnn.cli.coarsen import coarsening_lines
from scalegnn.files import JsonObject
from scalegnn.options import LINK, flag


def lines_of(document: JsonObject) -> dict[str, object]:
    from scalegnn.training.seeds import format_score, format_spread

    lines: dict[str, object] = {"graph": document["config"]["graph"]["name"]}
    lines |= coarsening_lines(document["coarsening"]) if document["coarsening"] else {}
    runs = document.get("runs", [document])
    if len(runs) == 1:
        lines |= _scores(document)
    else:
        for run in runs:
            lines[f"seed {run['seed']}"] = f"valid {format_score(run['valid'])}, test {format_score(run['test'])}"
        for split in ("valid", "test"):
            lines[f"{split} {document['metric']}"] = f"{format_spread(document, split)} over {len(runs)} seeds"
    for name, one in document.get("baselines", {}).items():
        lines[name] = one["note"] or f"valid {format_spread(one, 'valid')}, test {format_spread(one, 'test')}"
    whose = f" (seed {runs[0]['seed']})" if len(runs) > 1 else ""
    return lines | _references(document) | {name + whose: text for name, text in _costs(document).items()}


def _scores(run: JsonObject) -> dict[str, object]:
    lines: dict[str, object] = {}
    if run["valid"] is not None:
        epoch = f"epoch {run['best_epoch']}, " if run["epochs"] else ""
        lines[f"valid {run['metric']}"] = f"{run['valid']:.4f} ({epoch}after {run['seconds_to_best']:.1f} s)"
    if run["test"] is not None:
        lines[f"test {run['metric']}"] = f"{run['test']:.4f}" + (" (sampled)" if run["sampled_evaluation"] else "")
    return lines


def _references(run: JsonObject) -> dict[str, object]:
    lines: dict[str, object] = {}
    if baseline := run["baseline"]:
        scores = [f"{part} {baseline[part]:.4f}" for part in ("valid", "test") if baseline.get(part) is not None]
        lines["baseline"] = f"{', '.join(scores)} ({baseline['method']})"
    if recipe := run.get("recipe"):
        changes = f"; this run changed {', '.join(map(flag, recipe['changed']))}" if recipe["changed"] else ""
        lines["published test"] = f"{recipe['published']:.4f} ({recipe['method']} on {recipe['graph']}{changes})"
    return lines


def _costs(run: JsonObject) -> dict[str, object]:
    from scalegnn.progress import counted, format_bytes
    from scalegnn.training.result import format_peaks

    lines: dict[str, object] = {}
    if epochs := run["epochs"]:
        seconds = sum(epoch["seconds"] for epoch in epochs)
        seeds = sum(epoch["seconds"] * epoch["nodes_per_second"] for epoch in epochs)
        shares = ", ".join(
            f"{part} {sum(epoch[f'{part}_seconds'] for epoch in epochs) / seconds:.0%}"
            for part in ("sampling", "fetching", "compute")
        )
        length = f"{counted(len(epochs), 'epoch')}, {counted(run['steps'], 'step')}"
        lines["trained"] = f"{length}, last loss {run['loss']:.4f}, {seconds:.1f} s"
        items = "links" if run["config"]["graph"]["task"] == LINK else "nodes"
        lines["an epoch"] = f"{seconds / len(epochs):.2f} s ({shares}), {seeds / seconds:,.0f} {items}/s"
    if traffic := run["storage"]:
        lines["storage"] = (
            f"{format_bytes(traffic['fetched_bytes'])} fetched in {traffic['requests']:,} requests; hits: memory "
            f"{traffic['memory_hit_rate']:.0%}, disk {traffic['disk_hit_rate']:.0%}; "
            f"waited {traffic['waiting_seconds']:.1f} s"
        )
    peaks = format_peaks(run["peak_private_bytes"], run["peak_mapped_bytes"], run["peak_device_bytes"])
    return lines | {"peak memory": peaks}
