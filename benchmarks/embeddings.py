"""Learned embeddings."""

from benchmarks.processes import GIB, WARM_ALLOCATOR, Measurement, in_turn, target, worker

# Those of synthetic:mag, 128 wide, with Adam's two moments.
_TABLE_BYTES = 3 * 1_203_354 * 128 * 4


def embeddings(scale: float, rounds: int) -> list[bool]:
    """Reading, differentiating and updating 200,000 of 1.2 million rows. Then synthetic:mag, also on a budget."""
    ours = Measurement("scalegnn", worker("embeddings", "rows", "ours", scale))
    theirs = Measurement("nn.Embedding and SparseAdam", worker("embeddings", "rows", "torch", scale), WARM_ALLOCATOR)
    in_turn([ours, theirs], rounds)
    free = Measurement("a step in memory", worker("embeddings", "mag", scale))
    mapped = Measurement("a step within 1.5 GiB", worker("embeddings", "mag", scale, "1.5GiB"))
    in_turn([free, mapped], rounds)
    return [
        target("private GiB beyond the tables and their state", (free.private - scale * _TABLE_BYTES) / GIB, most=1),
        target("private GiB under the budget", mapped.private / GIB, most=1.5),
        target("difference of the two losses", abs(free.printed["loss"] - mapped.printed["loss"]), most=1e-4),
    ]
