"""Time and memory on the synthetic graph. Each benchmark returns whether its targets were met."""

import sys
import tempfile
from pathlib import Path

from benchmarks.inputs import ogb_folder, stored_graph
from benchmarks.processes import DGL, GIB, Measurement, command, in_turn, target, worker
from scalegnn.files import spill_folder


def step(scale: float, rounds: int) -> list[bool]:
    """The reference step: sample, gather, forward, backward, Adam."""
    graph = stored_graph(scale)
    ours = Measurement("scalegnn", worker("ours", "step", graph))
    peer = Measurement("DGL, allocator warm", worker("peer_dgl", "step", graph, peer="dgl"), DGL)
    bolt = Measurement("DGL's GraphBolt, warm", worker("peer_dgl", "step", graph, "GraphBolt", peer="dgl"), DGL)
    dense = Measurement("the dense products alone", worker("ours", "products", graph))
    in_turn([ours, peer, bolt, dense], rounds)
    print(f"- the step over its dense products: {ours.median / dense.median:.2f}")
    return [
        target("times as fast as DGL", min(peer.median, bolt.median) / ours.median, least=3),
        target("private GiB", ours.private / GIB, most=0.8),
    ]


def models(scale: float, rounds: int) -> list[bool]:
    """The same step with GCN, and with GAT at 4 heads of 64."""
    graph, met = stored_graph(scale), []
    for model, least in (("gcn", 1.5), ("gat", 3.5)):
        ours = Measurement(f"scalegnn, {model}", worker("ours", "step", graph, "Neighbor", "", model))
        peer = Measurement(f"DGL, {model}, warm", worker("peer_dgl", "step", graph, "Neighbor", model, peer="dgl"), DGL)
        in_turn([ours, peer], rounds)
        met.append(target(f"{model}: times as fast as DGL", peer.median / ours.median, least=least))
    return met


def inference(scale: float, rounds: int) -> list[bool]:
    """Exact logits for every node, from the reference model."""
    graph = stored_graph(scale)
    ours = Measurement("scalegnn", worker("ours", "inference", graph))
    bounded = Measurement("scalegnn, memory=2GiB", worker("ours", "inference", graph, "2GiB"))
    # One pass reuses little, and a warm allocator made PyG slower and nearly doubled its memory.
    peers = [
        Measurement(f"PyG, {layout} CSR", worker("peer_pyg", "inference", graph, layout, peer="pyg"))
        for layout in ("torch", "torch-sparse")
    ]
    in_turn([ours, bounded, *peers], rounds)
    return [
        target("times as fast as the fastest PyG", min(peer.median for peer in peers) / ours.median, least=3),
        target("private GiB under the budget", bounded.private / GIB, most=2),
    ]


def loading(scale: float, rounds: int) -> list[bool]:
    """Importing an OGB CSV folder, reopening the result, and --help."""
    folder = ogb_folder(scale)
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        stored = Path(scratch, "graph")
        timed = (
            "import json, sys, time; from scalegnn import load; start = time.perf_counter(); load(sys.argv[1]); "
            "print(json.dumps({'seconds': [time.perf_counter() - start]}))"
        )
        # A cache of its own, so that the import cannot be served from an earlier one.
        ours = Measurement(
            "scalegnn import, whole command",
            command("import", folder, "--to", stored, "--overwrite"),
            {"SCALEGNN_HOME": scratch},
        )
        peer = Measurement("ogb's reader", worker("peer_ogb", "read", folder))
        reopening = Measurement("sg.load of the result", [sys.executable, "-c", timed, str(stored)])
        helping = Measurement("scalegnn --help", command("--help"))
        in_turn([ours, peer, reopening, helping], rounds)
    return [
        target("times as fast as ogb", peer.median / ours.median, least=1),
        target("private GiB", ours.private / GIB, most=1.25),
        target("seconds to reopen", reopening.median, most=0.2),
        target("seconds for --help", helping.median, most=0.5),
    ]
