"""A small HeteroData with a little of everything, and a comparison of two that does not depend on the edges' order."""

import torch
from torch_geometric.data import HeteroData

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
RATES, TAGS, OWNS = ("paper", "rated by", "author"), ("tag", "tags", "paper"), ("author", "owns", "nobody")


def with_everything(papers=90, seed=0):
    """The target is not the first type. One type is only a source, one has no nodes, and one relation no edges."""
    generator, data = torch.Generator().manual_seed(seed), HeteroData()
    data["author"].x = torch.arange(40 * 3.0).view(40, 3) + 1000
    data["author"].y = torch.arange(40.0) / 7
    data["paper"].x = torch.arange(papers * 8.0).view(papers, 8)
    data["paper"].y = torch.arange(papers) % 3
    for part, name in enumerate(("train_mask", "val_mask", "test_mask")):
        data["paper"][name] = torch.arange(papers) // 3 % 3 == part
    data["tag"].x = torch.tensor([16_777_216, 16_777_217, 5])
    data["venue é"].num_nodes = 6
    data["nobody"].num_nodes = 0
    for relation, count in {WRITES: 300, CITES: 200, RATES: 50, TAGS: 30, ("paper", "in", "venue é"): 90}.items():
        ends = [torch.randint(data[end].num_nodes, (count,), generator=generator) for end in relation[::2]]
        data[relation].edge_index = torch.stack(ends)
    data[OWNS].edge_index = torch.empty(2, 0, dtype=torch.long)
    data[CITES].edge_weight = torch.arange(200.0) + 2
    data[WRITES].edge_attr = torch.arange(600.0).view(300, 2)
    data[RATES].edge_attr = torch.arange(50) - 9
    return data


def edge_rows(store):
    """Each edge with its weight and features, sorted."""
    columns = [store[key].tolist() for key in ("edge_weight", "edge_attr") if key in store]
    return sorted(zip(*store.edge_index.tolist(), *columns, strict=True))


def assert_same(found, expected):
    assert found.metadata() == expected.metadata()
    for node_type, nodes in expected.node_items():
        assert found[node_type].num_nodes == nodes.num_nodes
        assert ("x" in found[node_type]) == ("x" in nodes)
        for key, value in nodes.items():
            torch.testing.assert_close(found[node_type][key], value, rtol=0, atol=0)
    for relation, edges in expected.edge_items():
        assert {key: one.dtype for key, one in found[relation].items()} == {k: one.dtype for k, one in edges.items()}
        assert edge_rows(found[relation]) == edge_rows(edges)
