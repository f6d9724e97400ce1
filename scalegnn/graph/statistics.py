"""What `scalegnn info` says beyond a graph's counts."""

from collections.abc import Iterator

import numpy as np

from scalegnn.files import JsonObject
from scalegnn.graph.data import GraphData
from scalegnn.kernels import structure

_FEW_LABELS, _RARE = 20, 0.01


def statistics(graph: GraphData) -> JsonObject:
    """What needs the edges is None for a remote graph, which would have to be fetched."""
    topology, labels, is_local = graph.topology, graph.labels, graph.traffic is None
    if is_local:
        graph.verify()
    degrees = np.diff(topology.indptr) if graph.num_nodes else np.zeros(1, np.int64)
    found: JsonObject = dict.fromkeys(("components", "largest_component", "isolated", "self_loops", "homophily"))
    found["degrees"] = {"min": int(degrees.min()), "median": float(np.median(degrees))}
    found["degrees"] |= {"mean": float(degrees.mean()), "max": int(degrees.max())}
    classes = labels.read(np.arange(len(graph.nodes))) if labels and labels.has_classes else np.empty(0, np.int64)
    found["class_counts"] = None
    if len(classes):
        found["class_counts"] = np.bincount(classes[classes >= 0], minlength=graph.num_classes).tolist()
    found["labelled"] = len(labels.labelled(np.arange(len(graph.nodes)))) if labels else 0
    if is_local:
        sizes = np.bincount(structure.components(topology.indptr, topology.indices))
        others = graph.num_nodes - len(classes) if len(classes) else 0  # the nodes of other types have no class
        of_all = np.pad(classes.astype(np.int32), (0, others), constant_values=-1)
        loops, known, same = structure.tally(topology.indptr, topology.indices, of_all)
        found |= {"components": int((sizes > 0).sum()), "largest_component": int(sizes.max(initial=0))}
        found |= {"isolated": int((sizes == 1).sum()), "self_loops": loops}
        found["homophily"] = same / known if known else None
    return found | {"warnings": list(_warnings(graph, found, classes))}


def _warnings(graph: GraphData, found: JsonObject, classes: np.ndarray) -> Iterator[str]:
    if not (found["labelled"] or graph.links):
        yield "No node has a label, so there is nothing to train on."
    if not graph.links and not any(nodes.features.shape[1] for nodes in graph.node_sets.values()):
        yield "There are no features. " + (
            "Use `node_embeddings`." if graph.schema else "Only label propagation can run."
        )
    for relation in (relation for relation, count in graph.edges_by_relation().items() if not count):
        yield f"The relation {relation} has no edges."
    if graph.schema and not graph.schema.into(graph.target):
        yield f"No relation ends in the type {graph.target!r}, so its nodes get no messages. Add reverse relations."
    if (found["isolated"] or 0) > graph.num_nodes / 10:
        yield f"{found['isolated'] / graph.num_nodes:.0%} of the nodes have no neighbour: only their features can help."
    if not graph.splits or graph.labels is None:
        return
    split = {part: graph.labels.labelled(rows) for part, rows in graph.splits[0].items()}
    if len(split["valid"]) < _FEW_LABELS and graph.coarsening is None:
        yield f"There are {len(split['valid'])} labelled validation nodes, too few to pick the best epoch by."
    if found["class_counts"] is None:
        return
    counts, trained = np.array(found["class_counts"]), np.bincount(classes[split["train"]], minlength=graph.num_classes)
    if len(absent := np.flatnonzero((counts > 0) & (trained == 0))):
        example = graph.class_names[absent[0]] if graph.class_names else int(absent[0])
        yield f"{len(absent)} classes, such as {example!r}, have no training node, and will never be predicted."
    shares = counts[counts > 0] / max(1, counts.sum())
    if len(shares) and shares.min() < _RARE * shares.max() * (10 if len(shares) == 2 else 1):
        yield (
            f"The largest class has {shares.max() / shares.min():,.0f} times the nodes of the smallest. Consider "
            "`class_weights`."
        )
    if found["homophily"] is not None and found["homophily"] < 1.2 * (chance := float(shares @ shares)):
        yield (
            f"Neighbours share a class about as often as any two nodes, or less ({found['homophily']:.0%} against "
            f"{chance:.0%}). Prefer sage to gcn, and compare with mlp."
        )
