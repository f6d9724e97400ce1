"""Link prediction and recommendation."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.inputs import link_graph, real_data
from benchmarks.processes import DGL, GIB, Measurement, command, in_turn, target, worker
from scalegnn.cli.recipes import look_up
from scalegnn.files import spill_folder

_RECOMMENDED, _SEEDS_AT_ONCE = 10_000, 3


def link_step(scale: float, rounds: int) -> list[bool]:
    """The link step: 512 links with a negative each, sampled without those links, a dot product, backward, Adam."""
    graph = link_graph(scale)
    ours = Measurement("scalegnn", worker("links", "step", graph))
    peer = Measurement("DGL, allocator warm", worker("links_dgl", "step", graph, peer="dgl"), DGL)
    bolt = Measurement("DGL's GraphBolt, warm", worker("links_dgl", "step", graph, "GraphBolt", peer="dgl"), DGL)
    in_turn([ours, peer, bolt], rounds)
    return [
        target("times as fast as DGL", min(peer.median, bolt.median) / ours.median, least=2),
        target("private GiB", ours.private / GIB, most=1.5),
    ]


def recommend(scale: float, rounds: int) -> list[bool]:
    """The best 20 of all nodes for each of 10,000, with the link step's encoder, under memory=2GiB."""
    ours = Measurement("scalegnn", worker("links", "recommend", link_graph(scale), _RECOMMENDED, "2GiB"))
    in_turn([ours], rounds)
    return [
        target("private GiB", ours.private / GIB, most=2),
        target("recommendations", ours.printed["found"], least=20 * _RECOMMENDED),
    ]


def _length(recipe: str, scale: float) -> list[object]:
    """Below a scale of 1, only that share of the recipe's epochs is trained."""
    return [] if scale >= 1 else ["--epochs", max(1, round(scale * look_up(recipe).flags["epochs"]))]


def gowalla(scale: float, rounds: int) -> list[bool]:
    """LightGCN on Gowalla's published split. A fiftieth of its training visits pick the best epoch."""
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        table, graph = real_data() / "gowalla/visits.csv.gz", Path(scratch, "graph")
        flags = "--task", "link", "--bipartite", "--split", "split", "--holdout", "0.02"
        Measurement("the import", command("import", "--edges", table, *flags, "--to", graph)).run()
        train = command("train", graph, "--recipe", "gowalla", *_length("gowalla", scale), "--json")
        found = (ours := Measurement("scalegnn train, whole command", train).run()).printed
    print("\n| Epoch | Minutes | Validation Recall@20 |\n|---|---|---|")
    seconds = 0.0
    for epoch in found["epochs"]:
        seconds += epoch["seconds"] + epoch["valid_seconds"]
        if epoch["valid"] is not None:
            print(f"| {epoch['epoch']} | {seconds / 60:.1f} | {epoch['valid']:.4f} |")
    print(f"\n- test NDCG@20: {found['test_metrics']['ndcg@20']:.4f}")
    print(f"- popularity's test Recall@20: {found['baseline']['test']:.4f}")
    return [target("test Recall@20", found["test"], least=0.17), target("minutes", ours.median / 60, most=30)]


def _ddi_run(scale: float, seed: int) -> tuple[Measurement, float]:
    """A run on one thread, and its test score by ogb's Evaluator."""
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:
        flags = "--recipe", "ddi", *_length("ddi", scale), "--seed", seed, "--out", (run := Path(scratch, "run"))
        train = command("train", real_data() / "ogbl_ddi", *flags, "--json")
        ours = Measurement(f"seed {seed}", train, {"OMP_NUM_THREADS": "1"}).run()
        return ours, Measurement("ogb", worker("links", "by_ogb", run)).run().printed["hits@20"]


def ddi(scale: float, rounds: int) -> list[bool]:
    """The ddi recipe on ogbl-ddi, with a seed for each round. The seeds run side by side, and are not timed."""
    with ThreadPoolExecutor(_SEEDS_AT_ONCE) as pool:
        runs = [(ours.printed, theirs) for ours, theirs in pool.map(partial(_ddi_run, scale), range(rounds))]
    print("\n| Seed | Validation Hits@20 | Test Hits@20 | By ogb | Best epoch |\n|---|---|---|---|---|")
    for seed, (ours, theirs) in enumerate(runs):
        print(f"| {seed} | {ours['valid']:.4f} | {ours['test']:.4f} | {theirs:.4f} | {ours['best_epoch']} |")
    print(f"\n- common neighbours' test Hits@20: {runs[0][0]['baseline']['test']:.4f}")
    return [
        target("mean test Hits@20", statistics.mean(ours["test"] for ours, _ in runs), least=0.5),
        target("largest difference from ogb's", max(abs(ours["test"] - theirs) for ours, theirs in runs), most=0),
    ]
