"""OGB's link data sets in miniature, and its Evaluator."""

import sys
import zipfile

import numpy as np
import torch

from tests.graphs import write_csv
from tests.links.graphs import communities

# Each one's folder in its zip, and its split.
NAMES = {
    "ddi": ("ddi", "target"),
    "collab": ("collab", "time"),
    "ppa": ("ppassoc", "throughput"),
    "citation2": ("citation-v2", "time"),
}


def by_ogb(own, theirs, names=("ddi", "collab", "ppa")):
    sys.modules["outdated"] = None  # or importing ogb would look for updates online
    from ogb.linkproppred import Evaluator

    found = {}
    for name in names:
        found |= Evaluator(f"ogbl-{name}").eval({"y_pred_pos": own, "y_pred_neg": theirs})
    return {
        name.removesuffix("_list"): float(torch.as_tensor(value, dtype=torch.float64).mean())
        for name, value in found.items()
    }


def miniature(name, folder):
    """Writes the zip. Returns it, and the training edges and held-out splits that are in it."""
    data, random, (inner, split) = communities(), np.random.default_rng(0), NAMES[name]
    edges = random.permutation(data.edge_index[:, data.edge_index[0] < data.edge_index[1]].T.numpy())
    train, held_out, root = edges[100:], {"valid": edges[:50], "test": edges[50:100]}, folder / inner
    if name == "collab":  # authors work together again
        held_out["test"][:5] = train[:5]
    tables = {"edge": train, "num-node-list": [data.num_nodes], "num-edge-list": [len(train)]}
    for stem, rows in (tables if name == "ddi" else tables | {"node-feat": data.x.numpy()}).items():
        write_csv(root / "raw" / f"{stem}.csv.gz", rows)
    (root / "RELEASE_v1.txt").write_text(f"# Release note for ogbl-{name}\n")
    (root / "split" / split).mkdir(parents=True)
    splits = {}
    for part, pairs in held_out.items():
        splits[part] = {"edge": pairs, "edge_neg": random.integers(200, size=(300, 2))}
        if name == "citation2":
            negatives = random.integers(200, size=(50, 30))
            splits[part] = {"source_node": pairs[:, 0], "target_node": pairs[:, 1], "target_node_neg": negatives}
        torch.save(splits[part], root / "split" / split / f"{part}.pt", _use_new_zipfile_serialization=name != "ddi")
    with zipfile.ZipFile(path := folder / f"{inner}.zip", "w") as archive:
        for file in root.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return path, train, splits
