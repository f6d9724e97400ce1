"""Learned embeddings."""

from benchmarks.processes import WARM_ALLOCATOR, Measurement, in_turn, worker


def embeddings(scale: float, rounds: int) -> list[bool]:
    """Reading 200,000 of 1.2 million rows of 128 numbers, taking their gradient, and updating them."""
    ours = Measurement("scalegnn", worker("embeddings", "ours", scale))
    theirs = Measurement("nn.Embedding and SparseAdam", worker("embeddings", "torch", scale), WARM_ALLOCATOR)
    in_turn([ours, theirs], rounds)
    for one in (ours, theirs):
        print(f"- {one.name}: {1000 * one.printed['cpu_seconds']:.0f} ms of CPU time, over all threads")
    return []
