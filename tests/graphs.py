"""Small graphs for tests, in memory and as files."""

import gzip

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import scalegnn as sg


def with_split(data):
    part = torch.arange(data.num_nodes) % 5
    data.train_mask, data.val_mask, data.test_mask = part < 3, part == 3, part == 4
    return data


def awkward(nodes=120, edges=700, features=20, classes=4, weighted=False, seed=0):
    """Directed, with repeated edges, repeated self-loops, a hub and isolated nodes."""
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(nodes - 5, (2, edges), generator=generator)
    edge_index[1, : edges // 10] = 0
    loops = torch.tensor([[1, 1, 2, 6, nodes - 1]] * 2)
    edge_index = torch.cat([edge_index, edge_index[:, -20:], loops], dim=1)
    data = Data(
        x=torch.randn(nodes, features, generator=generator),
        edge_index=edge_index,
        y=torch.randint(classes, (nodes,), generator=generator),
    )
    if weighted:
        data.edge_weight = 0.1 + torch.rand(edge_index.shape[1], generator=generator)
    return with_split(data)


def numbered(data):
    """Give each edge the features (source, target, its own number), so that a row names its edge."""
    data.edge_attr = torch.cat([data.edge_index.T, torch.arange(data.num_edges)[:, None]], dim=1).float()
    return data


def assert_features_name_the_edges(graph, block, data):
    """For a block of the GraphData `graph`, which was loaded from `numbered(data)`."""
    rows = graph.edge_features.read(block.edge_ids)
    sources = block.indices if block.sources is None else block.sources[block.indices]
    targets = np.repeat(block.targets, np.diff(block.indptr))
    assert np.array_equal(rows[:, :2].T, graph.to_ids(np.stack([sources, targets])))
    assert np.array_equal(rows, data.edge_attr[rows[:, 2].astype(int)])


def learnable(nodes=400, classes=4, seed=0):
    """Edges stay within a class, and features are a noisy view of it."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(nodes) // (nodes // classes)
    sources = torch.arange(nodes).repeat(5)
    targets = y[sources] * (nodes // classes) + torch.randint(nodes // classes, sources.shape, generator=generator)
    x = torch.randn(nodes, 8, generator=generator)
    x[torch.arange(nodes), y] += 1.5
    edge_index = torch.stack([torch.cat([sources, targets]), torch.cat([targets, sources])])
    return with_split(Data(x=x, edge_index=edge_index, y=y))


def sage_trainer(data, outputs=None, *, batch_size=64, dropout=0.0, **options):
    graph = sg.load(data)
    torch.manual_seed(0)
    model = GraphSAGE(graph.num_features, 16, 2, outputs or graph.num_classes, dropout=dropout)
    options.setdefault("sampler", sg.sampling.Neighbor([4, 4], batch_size=batch_size))
    return sg.Trainer(model, graph, **{"quiet": True} | options)


def edge_list(data):
    """Sorted (source, target) or (source, target, weight), repeats kept."""
    weights = [] if data.edge_weight is None else [data.edge_weight.tolist()]
    return sorted(zip(*data.edge_index.tolist(), *weights, strict=True))


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = rows if isinstance(rows, str) else "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows)
    path.write_bytes(gzip.compress(text.encode()))


def ogb_folder(folder, data, *, binary=False, split="sales_ranking"):
    raw, edges = folder / "raw", data.edge_index.numpy()
    raw.mkdir(parents=True)
    if binary:
        counts = {"num_nodes_list": [data.num_nodes], "num_edges_list": [data.num_edges]}
        np.savez_compressed(raw / "data.npz", edge_index=edges, node_feat=data.x.numpy(), **counts)
        np.savez(raw / "node-label.npz", node_label=data.y.float().numpy()[:, None])
    else:
        tables = {"edge": edges.T, "node-feat": data.x.numpy(), "node-label": data.y.numpy()}
        tables |= {"num-node-list": [data.num_nodes], "num-edge-list": [data.num_edges]}
        for name, rows in tables.items():
            write_csv(raw / f"{name}.csv.gz", rows)
    for part, mask in {"train": data.train_mask, "valid": data.val_mask, "test": data.test_mask}.items():
        write_csv(folder / "split" / split / f"{part}.csv.gz", np.flatnonzero(mask))
    return folder


def npz_file(path, data):
    np.savez(path, **{key: value.numpy() for key, value in data.items()})
    return path
