"""Models of the user's own, against PyG's stock classes and against PyG's plain loop."""

from benchmarks.inputs import stored_graph
from benchmarks.processes import GIB, WARM_ALLOCATOR, Measurement, in_turn, target, worker


def handwritten(scale: float, rounds: int) -> list[bool]:
    """The reference step for GraphSAGE, GCN and GAT written by hand, beside PyG's classes."""
    graph, met = stored_graph(scale), []
    for model in ("sage", "gcn", "gat"):
        stock, own = (
            Measurement(f"{model}, {name}", worker("ours", "step", graph, "Neighbor", "", kind))
            for name, kind in (("stock class", model), ("by hand", f"own {model}"))
        )
        in_turn([stock, own], rounds)
        met.append(target(f"{model}: time over the stock class's", own.median / stock.median, most=1.1))
        met.append(target(f"{model}: private memory over the stock class's", own.private / stock.private, most=1.1))
    return met


def own_layer(scale: float, rounds: int) -> list[bool]:
    """The reference step with a MessagePassing layer of the user's own, and then exact logits for every node."""
    graph = stored_graph(scale)
    ours = Measurement("scalegnn", worker("ours", "step", graph, "Neighbor", "", "own gated"))
    peer = Measurement(
        "PyG's NeighborLoader loop, warm", worker("peer_pyg", "step", graph, "gated", peer="pyg"), WARM_ALLOCATOR
    )
    in_turn([ours, peer], rounds)
    bounded = Measurement("scalegnn's predict, memory=2GiB", worker("ours", "inference", graph, "2GiB", "own gated"))
    in_turn([bounded], 1)
    return [
        target("times as fast as PyG", peer.median / ours.median, least=5),
        target("private GiB under the budget", bounded.private / GIB, most=2),
    ]
