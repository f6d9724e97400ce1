"""`scalegnn.coarsening.coarsen`."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from scalegnn.coarsening import structural
from scalegnn.coarsening.by_features import by_features
from scalegnn.coarsening.pooling import pooled_labels
from scalegnn.datasets.sources import load_data
from scalegnn.errors import DataError, OptionError, ScaleGNNError
from scalegnn.files import locked, long_hash, short_hash, spill_folder
from scalegnn.graph.arrays import checksums
from scalegnn.graph.coarse import Coarsening
from scalegnn.graph.data import GraphData
from scalegnn.graph.stored import graph_writer, open_stored
from scalegnn.kernels.random import derive_key
from scalegnn.options import CoarseningOptions
from scalegnn.progress import say, warn
from scalegnn.public_graph import Graph

_METHODS = {
    "features": by_features,
    "matching": structural.matching,
    "partition": structural.partition,
    "random": structural.random_nodes,
}
# Part of the cache's key: raise it when a method's result changes.
_REVISION = 1


def coarsen(graph: object, ratio: float, *, method: str = "features", seed: int = 0, quiet: bool = False) -> Graph:
    """Make a smaller graph by merging nodes. Its attribute `coarsening` ties it to the original.

    Only the labels of the training split are read. The time is linear in the edges, and private memory is linear in the
    nodes. The result is cached, and mapped from disk.

    Args:
        graph: anything that `scalegnn.load` takes.
        ratio: the share of the nodes to keep, above 0 and at most 1.
        method: "features" merges nodes of one class whose propagated features agree (after Gao et al. 2025). "matching"
            merges along heavy edges, as Graclus does. "partition" merges each part of a partition. "random" keeps
            random nodes, as a baseline.
        seed: the seed of the method's random choices.
        quiet: print no progress.
    """
    chosen = CoarseningOptions(ratio=ratio, method=method, seed=seed)
    return Graph(_coarsened(load_data(graph), chosen, quiet=quiet))


def _coarsened(graph: GraphData, chosen: CoarseningOptions, *, quiet: bool) -> GraphData:
    if chosen.ratio is None:
        raise OptionError("Give the share of the nodes to keep as `ratio`, such as 0.1.")
    if graph.coarsening is not None:
        raise OptionError(f"{graph.name} is coarse already. Coarsen its original to the ratio that you want.")
    graph.verify("Coarsening")
    labels, labelled = graph.labels, np.empty(0, np.int64)
    if labels is not None and graph.splits:
        labelled = np.sort(labels.labelled(graph.splits[0]["train"]))
    ids, count = graph.to_ids(np.arange(graph.num_nodes)), max(1, round(chosen.ratio * graph.num_nodes))
    identity = _REVISION, graph.name, graph.fingerprint(), checksums(ids), _labels_hash(graph), count, chosen
    with locked(path := spill_folder() / "coarse" / long_hash(identity + graph.extra_contents())):
        if (coarse := _cached(path)) is None:
            if not quiet:
                say(f"Coarsening {graph.num_nodes:,} nodes to {count:,} by the {chosen.method} method, once.")
            _write(graph, labelled, count, chosen, path)
            coarse = GraphData.from_stored(open_stored(path))
    coarse = coarse.with_nodes(coarsened_from=coarse.nodes.coarsened_from | {"origin": graph.origin})
    coarse.original = graph
    return coarse


def _cached(path: Path) -> GraphData | None:
    with suppress(ScaleGNNError):
        (graph := GraphData.from_stored(open_stored(path))).verify()
        return graph
    shutil.rmtree(path, ignore_errors=True)
    return None


def _write(graph: GraphData, labelled: np.ndarray, count: int, chosen: CoarseningOptions, path: Path) -> None:
    if graph.num_nodes == 0:
        raise DataError(f"{graph.name} has no nodes.")
    start, random = time.perf_counter(), np.random.default_rng(derive_key(chosen.seed, "coarsening"))
    groups = _METHODS[chosen.method](graph, labelled, count, random)
    labels, splits, purity = None, [], None
    counts, distribution = np.zeros(count, np.int64), np.empty((count, 0), np.float32)
    if graph.labels is not None and len(labelled):
        labels, counts, distribution = pooled_labels(graph.labels, labelled, groups)
        splits = [{"train": np.flatnonzero(counts), "valid": labelled[:0], "test": labelled[:0]}]
        if labels.has_classes:
            purity = float(np.nan_to_num(distribution.max(1)) @ counts / counts.sum())
    kept = graph.features.format  # a mean of sparse rows is less sparse, and one of codes needs finer steps
    with graph_writer(path, f"{graph.name}, coarsened", kept if kept in ("fp16", "bf16") else "fp32") as writer:
        writer.topology(groups.edges(graph.topology))
        writer.features(groups.means(graph.features))
        if (features := graph.edge_features) is not None:
            writer.edge_features(groups.edge_features(graph.topology, features, writer.written_topology()), features)
        if graph.integer_features is not None:  # the mean of codes would be another code
            writer.integers(graph.integer_features, groups.representatives(graph.topology))
        spread = groups.spread(graph.features, random)
        report = {
            **vars(chosen),
            "nodes": [graph.num_nodes, count],
            "edges": [graph.num_edges, writer.num_edges],
            "bytes": [
                graph.nbytes + graph.edge_feature_bytes,
                sum(file.stat().st_size for file in writer.folder.iterdir()),
            ],
            "nodes_mapped": len(groups.members),
            "label_purity": purity,
            "seconds": time.perf_counter() - start,
        }
        coarsening = Coarsening(
            mapping=groups.mapping[graph.to_rows(np.arange(graph.num_nodes))],
            sizes=groups.sizes,
            label_counts=counts,
            label_distribution=distribution,
            feature_spread=spread,
            report=report,
        )
        original = {"origin": None, "fingerprint": graph.fingerprint(), "taught": _labels_hash(graph)}
        if extra := graph.extra_fingerprint():
            original["extra_fingerprint"] = extra
        writer.coarsening(coarsening, original)
        writer.finish(labels, splits)


def _labels_hash(graph: GraphData) -> str:
    """A hash of the training split and its labels. Under others, a coarse graph's labels would be wrong, or leak."""
    labels, rows = graph.labels, np.sort(graph.splits[0]["train"]) if graph.splits else np.empty(0, np.int64)
    known = labels and (labels.task, labels.width, labels.class_names, checksums(labels.values[rows]))
    return short_hash((checksums(rows), known))


def coarse_graph_for(graph: GraphData, asked: object, seed: int, *, quiet: bool) -> GraphData:
    """What the checked option `coarsen` names."""
    if isinstance(asked, str) and (made := re.fullmatch(rf"({'|'.join(_METHODS)}):([\d.e-]+)", asked)):
        return _coarsened(graph, CoarseningOptions(ratio=float(made[2]), method=made[1], seed=seed), quiet=quiet)
    asked = load_data(asked)
    if asked.coarsening is None or not _is_original(graph, asked):
        raise OptionError(f"`coarsen` is {asked.name}, which was not made from {graph.name} and its training labels.")
    return asked


def _is_original(graph: GraphData, coarse: GraphData) -> bool:
    known = coarse.nodes.coarsened_from
    if "extra_fingerprint" in known and known["extra_fingerprint"] != graph.extra_fingerprint():
        return False
    return (graph.fingerprint(), _labels_hash(graph)) == (known.get("fingerprint"), known.get("taught"))


def original_of(coarse: GraphData) -> GraphData | None:
    """The graph that it was made from, if that can still be had."""
    origin, problem = coarse.nodes.coarsened_from.get("origin"), "was in memory"
    if coarse.original is None and origin:
        try:
            graph, problem = load_data(**origin), f"({origin['source']}) has changed, or had another split or labels"
            coarse.original = graph if _is_original(graph, coarse) else None
        except (ScaleGNNError, TypeError) as error:
            problem = f"cannot be loaded ({error})"
    if coarse.original is None:
        warn(
            f"Scores come from the original of {coarse.name}, which {problem}. To get them, train on the original "
            "with this graph as `coarsen`."
        )
    return coarse.original
