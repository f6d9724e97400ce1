"""Warnings about columns of times. Nothing is sampled by time, so what came later can reach a prediction."""

from collections.abc import Iterator

from scalegnn.datasets.tables.column_names import words_of
from scalegnn.datasets.tables.sample import Sample


def doubts_about_edge_times(sample: Sample, used: list[int], *, predicts_links: bool) -> Iterator[str]:
    if times := [one for k, one in sample.columns.items() if k not in used and one.values and one.holds_times]:
        remedy = "split the links by it, with --time" if predicts_links else "import only the edges up to a date"
        yield (
            f"{sample.table.name}: column {times[0]} looks like a time, and is ignored, so later edges reach earlier "
            f"predictions. If that matters, {remedy}."
        )


def doubts_about_node_times(sample: Sample, used: list[int]) -> Iterator[str]:
    """A node's other dates, such as a date of birth, are ordinary features."""
    for k, column in sample.columns.items():
        if k not in used and words_of(column.name) in (["time"], ["timestamp"], ["time", "step"]):
            yield (
                f"{sample.table.name}: column {column} is at most a feature. Neighbours are not sampled by time, so "
                "later nodes reach earlier predictions."
            )
