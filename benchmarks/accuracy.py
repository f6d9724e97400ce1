"""Scores of `scalegnn train` at its defaults, and proof that the synthetic graph needs a GNN."""

import statistics

import numpy as np
import scipy.sparse

from benchmarks.inputs import real_data, stored_graph
from benchmarks.processes import Measurement, command, target
from benchmarks.workers.workload import read_graph


def _mean_test_score(name: str, *arguments: object, seeds: int) -> float:
    runs = [
        Measurement(name, command("train", *arguments, "--seed", seed, "--json")).run().printed for seed in range(seeds)
    ]
    valid, test = (", ".join(f"{100 * run[part]:.2f}" for run in runs) for part in ("valid", "test"))
    print(f"- {name}: valid {valid}; test {test}; epochs {', '.join(str(len(run['epochs'])) for run in runs)}")
    return 100 * statistics.mean(run["test"] for run in runs)


def accuracy(scale: float, rounds: int) -> list[bool]:
    """Real graphs, with no flag but the seed: one seed a round."""
    amazon = real_data() / "amazon-computers"
    cora = _mean_test_score("Cora, GCN", "cora", "--root", real_data() / "planetoid", "--model", "gcn", seeds=rounds)
    computers = _mean_test_score(
        "Amazon Computers", amazon / "graph.npz", "--split", amazon / "split.npz", seeds=rounds
    )
    return [target("Cora, mean test %", cora, least=80.5), target("Computers, mean test %", computers, least=90.5)]


def difficulty(scale: float, rounds: int) -> list[bool]:
    """GraphSAGE after 150 steps, against features alone and against a vote of the neighbours' training labels."""
    from sklearn.neural_network import MLPClassifier

    path = stored_graph(scale)
    sage = _mean_test_score("GraphSAGE", path, "--max-steps", 150, seeds=1)
    graph = read_graph(str(path))
    x, y, train, test = (graph[key] for key in ("x", "y", "train", "test"))
    mlp = MLPClassifier((256, 256), early_stopping=True, n_iter_no_change=3, random_state=0).fit(x[train], y[train])
    edges = scipy.sparse.csr_array((np.ones(len(graph["indices"]), np.float32), graph["indices"], graph["indptr"]))
    known = scipy.sparse.csr_array((np.ones(len(train), np.float32), (train, y[train])), (len(y), graph["classes"]))
    votes = (edges @ known).toarray()[test].argmax(1)
    return [
        target("points over an MLP", sage - 100 * mlp.score(x[test], y[test]), least=5),
        target("points over the vote", sage - 100 * (votes == y[test]).mean(), least=5),
    ]
